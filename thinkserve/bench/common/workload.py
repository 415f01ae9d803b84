"""What the live benchmarks ask of a server, and the flags that say so."""

import argparse
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinkserve.bench.common.problems import Problem, load_problems
from thinkserve.client.openai_api import Model
from thinkserve.client.openai_client import add_server_arguments
from thinkserve.flag_types import count, non_negative, positive

INSTRUCTION = "Reason step by step, and put your final answer in \\boxed{}."
_SAMPLING = ("max_tokens", "temperature", "top_p")


def add_workload_arguments(parser: argparse.ArgumentParser, benchmark: str) -> None:
    add = parser.add_argument
    add("problems", help="a JSON Lines file, or a Hugging Face data set's name or folder")
    add("--split", default="test", help="of a data set (default: test)")
    add("--subset", help="of a data set that has several, as `main` of openai/gsm8k")
    add("--limit", type=count, metavar="N", help="take the first N problems")
    add("--max-tokens", type=count, help="for each reply (default: up to the context length)")
    add("--temperature", type=non_negative, default=0.6, help="default: 0.6")
    add("--top-p", type=positive, default=0.95, help="default: 0.95")
    add("--seed", type=int, default=0, help="of the first request; the rest count up (default: 0)")
    add("--system", help="a system message (default: none)")
    add(
        "--instruction",
        default=INSTRUCTION,
        help="what follows each problem that has an answer (default: %(default)s)",
    )
    add(
        "--output",
        type=Path,
        default=Path("results") / benchmark,
        metavar="FOLDER",
        help="for the results; a run found there is resumed (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add_server_arguments(parser)


def add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--samples", type=count, default=1, help="runs of each problem (default: 1)")
    add("--concurrency", type=count, default=16, help="runs at a time (default: 16)")


@dataclass(frozen=True, slots=True)
class Sample:
    """One run of one problem. It has the same seed in every arm."""

    problem: Problem
    seed: int

    def __str__(self) -> str:
        return f"problem {self.problem.id}"


class Workload:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.problems = load_problems(args.problems, args.split, args.subset)[: args.limit]
        self.is_graded = self.problems[0].gold is not None
        self.name = "/".join(Path(args.problems).parts[-2:])

    def samples(self, total: int) -> list[Sample]:
        """`total` runs, going round the problems."""
        problems, seed = self.problems, self._args.seed
        return [Sample(problems[i % len(problems)], seed + i) for i in range(total)]

    def request(self, sample: Sample) -> dict[str, Any]:
        """The body of its chat request."""
        args, text = self._args, sample.problem.text
        if self.is_graded and args.instruction:
            text += f"\n\n{args.instruction}"
        system = [{"role": "system", "content": args.system}] if args.system else []
        messages = [*system, {"role": "user", "content": text}]
        return {"messages": messages, "seed": sample.seed, **self._values(_SAMPLING)}

    def options(self, model: Model, *own: str) -> dict[str, Any]:
        """All that must be the same for two runs to be one. `own` names a benchmark's flags."""
        content = repr([(problem.text, problem.gold) for problem in self.problems])
        return {
            "model": model.name,
            **self._values(("limit", *_SAMPLING, "seed", "system", "instruction", *own)),
            "problems": f"sha256:{hashlib.sha256(content.encode()).hexdigest()[:16]}",
        }

    def _values(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self._args, name) for name in names}
