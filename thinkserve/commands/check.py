"""Test a running server from outside: does splitting steps into microbatches change answers?

It sends the same prompts one at a time ("alone") and all at once ("together"), reads from the
metrics how the steps split, and compares the logprobs. It also makes and undoes one scheduler
change. Run it while the server is otherwise idle.
Exit codes: 0, pass; 1, fail, or the server cannot be used; 3, inconclusive.
"""

import argparse
import asyncio
import math
import uuid
from statistics import fmean
from typing import Any

from rich.table import Table
from rich.text import Text

from thinkserve import reporting
from thinkserve.client.admin import AdminClient, takes_requests
from thinkserve.client.connection import add_api_key_argument, add_model_argument, add_url_argument
from thinkserve.client.live_settings import apply_everywhere, describe, harmless_change, restoring
from thinkserve.client.openai_client import Client, connect_to_thinkserve, find_model
from thinkserve.commands import agreement, findings
from thinkserve.commands.agreement import Differences, GreedyReply
from thinkserve.commands.findings import Finding, Status, Steps
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder, positive
from thinkserve.reporting import Result, console

PROMPTS = [
    "A train leaves at 9:40 and covers 210 km at 84 km an hour. When does it arrive? First,",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if",
    "The keeper of the lighthouse had not seen a ship for eleven days when, just before dawn,",
    "Water expands as it freezes, which is why ice floats and pipes burst. The reason is that",
    "Pour faire du pain, il faut de la farine, de l'eau, du sel et de la patience. D'abord,",
    "The primes below fifty are 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43 and 47. Their",
]
ANSWER_TOKENS = 24
REQUESTS_PER_RANK = 48
"""Enough to pass vLLM's default thresholds for splitting: 32 decodes, and 512 prefill tokens."""

_EXIT_CODES = {Status.PASS: 0, Status.FAIL: 1, Status.INCONCLUSIVE: 3}
_STYLES = {Status.PASS: "green", Status.FAIL: "red", Status.INCONCLUSIVE: "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    usual = f"{REQUESTS_PER_RANK}, or max_num_seqs if that is lower"
    add("--requests-per-rank", "Send N prompts at once for each rank.", count, unset=usual)
    add(
        "--dtype",
        "The model's dtype, which sets the tolerance.",
        unset="inferred from the logprobs",
        choices=list(agreement.TOLERANCES),
    )
    add("--tolerance", "The most that logprobs may differ on average, in nats.", positive)
    add_url_argument(parser)
    add_model_argument(parser)
    add_api_key_argument(parser)
    reporting.add_output_arguments(parser, default=None)


def run(args: argparse.Namespace) -> int:
    reporting.make_folder(args.output)
    with AdminClient(args.url, model=args.model) as admin:
        ranks = findings.ranks(admin.metric("thinkserve_engine_up"))
        copies = _copies(admin, args.requests_per_rank)
        model = asyncio.run(find_model(connect_to_thinkserve(args)))
        at_start = Steps.read(admin)
        alone = asyncio.run(_ask_alone(args))
        midway = Steps.read(admin)
        together = asyncio.run(_ask_together(args, copies))
        at_end = Steps.read(admin)
        reconfiguration = _reconfigure_and_undo(admin)

    dtype = args.dtype or agreement.infer_dtype(alone)
    tolerance = args.tolerance or agreement.TOLERANCES[dtype]
    differences = [d for copy in together for d in map(Differences.between, alone, copy)]
    means = agreement.summarise(differences)
    found = {
        "ranks": ranks,
        "microbatches": findings.splitting(midway - at_start, at_end - midway),
        "logprobs": findings.logprobs(means, dtype, tolerance),
        "reconfiguration": reconfiguration,
    }
    verdict = findings.verdict(found.values())
    result = {
        "model": model.name,
        "verdict": verdict,
        "findings": {name: finding._asdict() for name, finding in found.items()},
        "dtype": dtype,
        "tolerance": tolerance,
        "difference": means,
        "steps": {"alone": (midway - at_start).counts, "together": (at_end - midway).counts},
        "requests": [
            {"prompt": fmean(d.prompt), "generated": fmean(d.generated)} for d in differences
        ],
    }
    reporting.publish("check", result, args, _show, _plot)
    return _EXIT_CODES[verdict]


def _copies(admin: AdminClient, requests_per_rank: int | None) -> int:
    """How many copies of `PROMPTS` it takes to fill every rank."""
    limits = admin.metric("thinkserve_scheduler_max_num_seqs")
    slots = [value for labels, value in limits if takes_requests(labels)]
    if not slots:
        raise UserError(f"No thinkserve engine reports to {admin.url}/metrics.")
    wanted = sum(requests_per_rank or min(limit, REQUESTS_PER_RANK) for limit in slots)
    return math.ceil(wanted / len(PROMPTS))


async def _ask(client: Client, prompts: list[str]) -> list[GreedyReply]:
    # With its own cache salt, a request cannot reuse KV blocks that another has computed.
    fields = agreement.REQUEST_FIELDS | {"cache_salt": uuid.uuid4().hex}
    return list(map(GreedyReply.of, await client.greedy(prompts, ANSWER_TOKENS, **fields)))


async def _ask_alone(args: argparse.Namespace) -> list[GreedyReply]:
    async with connect_to_thinkserve(args) as client:
        return [(await _ask(client, [prompt]))[0] for prompt in reporting.track(PROMPTS, "alone")]


async def _ask_together(args: argparse.Namespace, copies: int) -> list[list[GreedyReply]]:
    async with connect_to_thinkserve(args) as client:
        asks = [asyncio.create_task(_ask(client, PROMPTS)) for _ in range(copies)]
        for ask in reporting.track(asks, "together"):
            await asyncio.wait([ask])
        return await asyncio.gather(*asks)


def _reconfigure_and_undo(admin: AdminClient) -> Finding:
    try:
        admin.get_scheduler()
    except UserError as error:
        return Finding(Status.INCONCLUSIVE, f"Not tried. {error}")
    try:
        with restoring(admin) as original:
            change = harmless_change(original)
            changed = apply_everywhere(admin, change)["replicas"]
        restored = admin.get_scheduler()["replicas"]
    except UserError as error:
        return Finding(Status.FAIL, str(error))
    for rows, expected in ((changed, original | change), (restored, original)):
        if wrong := [row["id"] for row in rows if row["config"] != expected]:
            return Finding(Status.FAIL, f"Expected {describe(expected)} on {', '.join(wrong)}.")
    return Finding(Status.PASS, f"{describe(change)} reached every rank, and was undone.")


def _show(result: Result) -> None:
    rows = Table.grid(padding=(0, 2))
    for name, finding in result["findings"].items():
        status = Text(finding["status"], _STYLES.get(finding["status"], "dim"))
        rows.add_row(status, name, Text(finding["detail"]))
    console.print(rows)
    verdict = result["verdict"]
    console.print(f"\n{result['model']}: {verdict.upper()}", style=f"bold {_STYLES[verdict]}")


def _plot(result: Result, figure: Any) -> None:
    axes = figure.subplots()
    for part in ("prompt", "generated"):
        axes.plot([request[part] for request in result["requests"]], ".", label=f"{part} tokens")
    axes.axhline(result["tolerance"], color="grey", linestyle="--", label="tolerance")
    axes.set_yscale("symlog", linthresh=1e-7)
    axes.set(title=f"{result['model']}: {result['verdict']}", xlabel="Request sent together")
    axes.set(ylabel="Mean logprob difference from alone (nats)", ylim=(0, 100))
    axes.legend()
