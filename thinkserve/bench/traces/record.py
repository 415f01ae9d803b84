"""Record full runs from a server, with the probes, drafts and cuts that `bench replay` scores.

A draft is the answer that the model writes with no thinking. A cut is its answer if the thinking
is closed at that position, as a fixed budget would close it. Writes traces.jsonl. Run the same
command again to resume.
"""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.methods import METHODS, method_for
from deployments.adaptive.reading.task import Task, task_of
from thinkserve.bench.common.journal import Journal
from thinkserve.bench.common.problems import Problem
from thinkserve.bench.common.publishing import Result, publish
from thinkserve.bench.common.running import for_each, progress_bar
from thinkserve.bench.common.workload import (
    Sample,
    Workload,
    add_sample_arguments,
    add_workload_arguments,
)
from thinkserve.bench.traces.format import Trace
from thinkserve.bench.traces.recorder import Recorder
from thinkserve.bench.traces.settings import settings_from_flags
from thinkserve.client.openai_client import Client, connect
from thinkserve.errors import UserError, writing_to
from thinkserve.flag_types import count, flag_adder

_SETTINGS = ("method", "token_interval", "prompt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, "record")
    add_sample_arguments(parser)
    add = flag_adder(parser)
    add(
        "--method",
        f"The stop rule whose probes to send: {', '.join(METHODS)} or package.module:Class. "
        "Traces of logprob can be replayed with answer and agreement too.",
        default="logprob",
    )
    add("--token-interval", "The fewest tokens between probes.", count, 64)
    add("--prompt", "The text that a probe appends to the thinking.", unset="the method's own")
    add("--cut-interval", "Record a cut every N tokens.", count, 64)
    add("--no-cuts", "Record no cuts: quicker, but replay cannot score a fixed budget.", bool)
    add("--no-drafts", "Record no drafts: quicker, but replay cannot score them.", bool)
    add("--end-marker", "The text that ends the thinking.", default="</think>")
    add("--start-marker", "The text that opens it.", unset="the end marker without its slash")


def run(args: argparse.Namespace) -> int:
    if not args.end_marker:
        raise UserError("--end-marker cannot be empty")
    settings = settings_from_flags({name: getattr(args, name) for name in _SETTINGS})
    workload = Workload(args)
    publish(args, asyncio.run(_record(args, workload, settings)), _as_text, _draw)
    return 0


async def _record(
    args: argparse.Namespace, workload: Workload, settings: AdaptiveSettings
) -> Result:
    path = args.output / "traces.jsonl"
    async with connect(args) as client:
        own = ("samples", *_SETTINGS, "cut_interval", "no_cuts", "end_marker", "start_marker")
        # An unset flag is None, as it is in a journal from before there were drafts.
        options = workload.options(client.model, *own) | {"no_drafts": args.no_drafts or None}
        with Journal(args.output, "record", options) as journal:
            try:
                await _record_missing(client, args, settings, workload, journal)
            finally:  # Even a stopped recording leaves traces that can be replayed.
                traces = _write_traces(journal, path)
    return {
        "model": client.model.name,
        "dataset": workload.name,
        "problems": len(workload.problems),
        "options": journal.options,
        "traces": str(path),
        **_figures(traces),
    }


def _recorder_for(
    client: Client,
    args: argparse.Namespace,
    settings: AdaptiveSettings,
    problem: Problem,
    request: dict[str, Any],
) -> Recorder:
    if settings.method in ("logprob", "agreement"):
        # For a short answer these send the same probes as `answer`, which also reads the others.
        settings = settings.model_copy(update={"method": "answer"})
    task = task_of(request)
    if problem.kind_to_state:
        task = Task(problem.kind_to_state, tool_defaults=task.tool_defaults)
    options = options_for(settings, client.model.source, task=task)
    if options.asks_for_kind:  # Only a server can ask the model for the kind of answer.
        options = options_for(settings, client.model.source, task=Task("open"))
    method = method_for(options)
    cut_interval = 0 if args.no_cuts else args.cut_interval
    return Recorder(
        client,
        method,
        args.end_marker,
        cut_interval,
        request,
        not args.no_drafts,
        args.start_marker,
    )


async def _record_missing(
    client: Client,
    args: argparse.Namespace,
    settings: AdaptiveSettings,
    workload: Workload,
    journal: Journal,
) -> None:
    async def record(sample: Sample) -> None:
        fields = {"adaptive_compute": False, "return_token_ids": True}
        problem, request = sample.problem, workload.request(sample)
        recorder = _recorder_for(client, args, settings, problem, request)
        reply = await client.chat(request | fields, bar.listen)
        examined = await recorder.examine(reply)
        if examined["answer_tokens"] == examined["tokens"] and not reply.content:
            reply.content = reply.thinking  # Some parsers take a reply with no markers for thought.
        answer = problem.answer_in(reply)
        if answer and recorder.method.options.kind == "tool_call":
            answer = await recorder.calls_as_written(reply)
        trace = Trace(
            id=f"{workload.name}/{problem.id}",
            seed=sample.seed,
            dataset=workload.name,
            model=client.model.source,
            problem=problem.text,
            grader=problem.grader,
            gold=problem.gold,
            final_answer=answer,
            correct=problem.is_solved_by(reply),
            defaults=task_of(request).tool_defaults,
            **examined,
        )
        journal.add(trace.model_dump(exclude_none=True))

    samples = workload.samples(args.samples * len(workload.problems))
    done = {row["seed"] for row in journal.rows}
    missing = [sample for sample in samples if sample.seed not in done]
    with progress_bar("recording", len(samples), len(done)) as bar:
        await for_each(missing, record, args.concurrency, bar)


def _write_traces(journal: Journal, path: Path) -> list[Trace]:
    traces = [Trace.model_validate(row) for row in sorted(journal.rows, key=lambda r: r["seed"])]
    if traces:
        with writing_to(path):
            path.write_text("".join(trace.as_line() for trace in traces), "utf-8")
    return traces


def _figures(traces: Sequence[Trace]) -> Result:
    is_graded = traces[0].gold is not None
    graded_lengths = {
        "right": [trace.tokens for trace in traces if trace.correct],
        "wrong": [trace.tokens for trace in traces if not trace.correct],
    }
    return {
        "runs": len(traces),
        **({"accuracy": fmean(trace.correct for trace in traces)} if is_graded else {}),
        "tokens": sum(trace.tokens for trace in traces),
        "truncated": sum(trace.is_truncated for trace in traces),
        "open": sum(trace.kind == "open" for trace in traces),
        "probes": sum(len(trace.probes) for trace in traces),
        "thinking": sum(trace.thinks for trace in traces),
        "drafts": sum(trace.draft is not None for trace in traces),
        "cuts": sum(len(trace.cuts) for trace in traces),
        "lengths": graded_lengths if is_graded else {"all": [trace.tokens for trace in traces]},
    }


def _as_text(result: Result) -> str:
    lines = [
        "Recorded {runs:,} runs of {model} on {problems:,} problems"
        + (", {accuracy:.1%} right: " if "accuracy" in result else ": ")
        + "{tokens:,} tokens, {probes:,} probes, {drafts:,} drafts and {cuts:,} cuts.",
        "Score them with: thinkserve bench replay {traces}",
    ]
    if result["open"]:
        lines.insert(
            1,
            "{open:,} of them count as open, and were not probed. To have one probed, give it an "
            "answer, ask for a \\boxed{{}}, or state its kind in adaptive_compute.",
        )
    if result["thinking"] < result["runs"]:
        lines.insert(1, "The model thought in {thinking:,} of them.")
    if result["truncated"]:
        lines.insert(1, "{truncated:,} of them ran out of tokens.")
    return "\n".join(lines).format_map(result)


def _draw(axes: Any, result: Result) -> None:
    lengths = result["lengths"]
    longest = max(length for group in lengths.values() for length in group)
    axes.hist(
        list(lengths.values()), bins=24, range=(0, longest), stacked=True, label=list(lengths)
    )
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(
        title=f"{result['model']}, {result['runs']:,} full runs on {result['dataset']}",
        xlabel="Tokens",
        ylabel="Runs",
    )
    axes.legend()
