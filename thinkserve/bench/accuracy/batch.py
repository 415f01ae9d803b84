"""Run the same problems with early exit off, at each effort, and under a thinking budget.

Reports tokens, wall time, exits and accuracy. Run the same command again to resume.
"""

import argparse
import asyncio
import time
from dataclasses import asdict
from typing import get_args

from deployments.adaptive.votes.rule import VoteRule
from thinkserve.bench.accuracy import batch_output
from thinkserve.bench.accuracy.arms import (
    EFFORTS,
    OFF,
    Arm,
    add_arm_arguments,
    equal_budget,
    parse_arms,
    try_out,
)
from thinkserve.bench.accuracy.batch_figures import ArmRun, compare
from thinkserve.bench.accuracy.batch_samples import write_samples
from thinkserve.bench.common.journal import Journal
from thinkserve.bench.common.publishing import Result, publish
from thinkserve.bench.common.running import for_each, progress_bar
from thinkserve.bench.common.workload import (
    Sample,
    Workload,
    add_sample_arguments,
    add_workload_arguments,
)
from thinkserve.client.openai_api import Reply
from thinkserve.client.openai_client import Client, connect
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder

_USUAL_ARMS = "off,light,medium,heavy,budget:medium"
_ARMS_WITH_VOTES = "off,medium"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, "batch")
    add_sample_arguments(parser)
    add_arm_arguments(
        parser,
        default=None,
        unset=f"{_USUAL_ARMS}, or {_ARMS_WITH_VOTES} with --votes",
        budgets="budget:TOKENS, budget:EFFORT (a budget that spends as many tokens as that "
        "effort), or budget (one such arm for each effort)",
    )
    add = flag_adder(parser)
    add("--votes", "In the effort arms, let up to N samples vote on each reply.", count)
    add("--vote-rule", "When a vote ends.", unset="the server's", choices=get_args(VoteRule))
    meaning = "With --samples: save the runs of each arm that does not vote, for `bench votes`."
    add("--record-samples", meaning, bool)


def run(args: argparse.Namespace) -> int:
    arms = _arms(args)
    result = asyncio.run(_measure(args, Workload(args), arms))
    publish(args, result, batch_output.as_text, batch_output.draw)
    return 0


def _arms(args: argparse.Namespace) -> list[Arm]:
    flags = {"votes": args.votes, "vote_rule": args.vote_rule}
    fields = args.adaptive_compute | {name: value for name, value in flags.items() if value}
    if args.vote_rule and "votes" not in fields:
        raise UserError("--vote-rule needs --votes")
    usual = _ARMS_WITH_VOTES if args.votes else _USUAL_ARMS
    arms = parse_arms(usual if args.arms is None else args.arms, fields)
    if args.votes and not any(arm.name in EFFORTS for arm in arms):
        raise UserError(f"--votes applies to the arms {', '.join(EFFORTS)}: add one to --arms")
    if args.record_samples and args.samples == 1:
        raise UserError("--record-samples needs several runs of each problem: give --samples N")
    if args.record_samples and all(arm.votes != 1 for arm in arms):
        raise UserError("--record-samples needs an arm that does not vote: add off to --arms")
    return arms


async def _measure(args: argparse.Namespace, workload: Workload, arms: list[Arm]) -> Result:
    samples = workload.samples(args.samples * len(workload.problems))
    runs: dict[str, ArmRun] = {}
    async with connect(args) as client:
        own = ("samples", "concurrency", "adaptive_compute", "votes", "vote_rule")
        options = workload.options(client.model, *own)
        with Journal(args.output, "batch", options) as journal:
            await try_out(client, arms, workload.request(samples[0]))
            for arm in arms:
                if arm.matches:
                    tokens = sum(reply.tokens_spent for reply in runs[arm.matches].replies)
                    arm = arm.with_budget(equal_budget(runs[OFF].replies, tokens, args.max_tokens))
                runs[arm.name] = await _run_arm(client, journal, workload, samples, arm)
    problems = [sample.problem for sample in samples]
    figures = compare(list(runs.values()), problems)
    for each, run in zip(figures, runs.values(), strict=True):
        # The server or the tenant may vote by default, and a vote's winner is no fair sample.
        if args.record_samples and "vote" not in each:
            path = write_samples(args.output, run, problems, client.model.name, workload.name)
            each["samples_file"] = str(path)
    return {
        "model": client.model.name,
        "dataset": workload.name,
        "problems": len(workload.problems),
        "options": options,
        "arms": figures,
    }


async def _run_arm(
    client: Client, journal: Journal, workload: Workload, samples: list[Sample], arm: Arm
) -> ArmRun:
    """Run the samples that the journal lacks. A resumed arm continues from its saved wall time."""
    rows = {row["seed"]: row for row in journal.rows if row["arm"] == arm.name}
    missing = [sample for sample in samples if sample.seed not in rows]
    resumed_at = max((row["finished_s"] for row in rows.values()), default=0.0)
    origin = time.monotonic() - resumed_at
    fields = arm.cold_fields()

    async def ask(sample: Sample) -> None:
        started = time.monotonic()
        own = arm.stating(sample.problem.kind_to_state).fields
        reply = await client.chat({**workload.request(sample), **fields, **own}, bar.listen)
        await client.count_thinking(reply)
        rows[sample.seed] = {
            "arm": arm.name,
            "problem": sample.problem.id,
            "seed": sample.seed,
            "resumed": resumed_at > 0,
            "started_s": started - origin,
            "finished_s": time.monotonic() - origin,
            "reply": asdict(reply),
        }
        journal.add(rows[sample.seed])

    with progress_bar(arm.name, len(samples), done=len(rows)) as bar:
        await for_each(missing, ask, journal.options["concurrency"], bar)
    return ArmRun(
        arm,
        replies=[Reply(**rows[sample.seed]["reply"]) for sample in samples],
        wall_s=max(row["finished_s"] for row in rows.values()),
        was_resumed=any(row["resumed"] for row in rows.values()),
    )
