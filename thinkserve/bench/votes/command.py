"""Replay votes on recorded samples or traces, beside plain majorities. Needs no server."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from deployments.adaptive.presets import Effort
from deployments.adaptive.votes.rule import VoteRule
from thinkserve.bench.common.publishing import single_plot
from thinkserve.bench.votes import output
from thinkserve.bench.votes.figures import VOTES_A_FILE, file_figures, means_over_files
from thinkserve.bench.votes.recordings import NO_EXIT, Recording, read_recording
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import Result, add_output_arguments, make_folder, publish, track

_USUAL_VOTES = 16
_SMALLER_VOTES = (1, 3, 5, 8, 16, 32, 64)
"""The plot shows those of these sizes that are below --votes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    meaning = "Files from `bench batch --record-samples` or `bench record`. They may be gzipped."
    add("files", meaning, Path, nargs="+", metavar="FILE")
    unset = f"{_USUAL_VOTES}, or as many as every problem has"
    add("--votes", "The most samples in a vote.", count, unset=unset)
    add("--vote-rule", "When a vote ends.", default="lead", choices=get_args(VoteRule))
    meaning = "For traces: how each sample of a vote exits early. The majority's run in full."
    add("--effort", meaning, unset="medium", choices=(NO_EXIT, *get_args(Effort)))
    unset = f"enough for {VOTES_A_FILE:,} votes a file"
    add("--shuffles", "Vote on each problem N times, in random orders.", count, unset=unset)
    add("--seed", "The seed of the shuffles.", int, 0)
    add_output_arguments(parser, None, "Write votes.json and votes.png to this folder.")


def run(args: argparse.Namespace) -> int:
    make_folder(args.output)
    effort = args.effort or "medium"
    recordings = [read_recording(path, effort) for path in track(args.files, "Grading")]
    if args.effort and not any(recording.effort for recording in recordings):
        raise UserError("--effort needs traces, as samples files hold no probes")
    _check_grading(recordings)
    votes = _votes(recordings, args.votes)

    def replay(size: int) -> list[Result]:
        return [
            file_figures(recording, size, args.vote_rule, args.shuffles, args.seed)
            for recording in track(recordings, f"Votes of {size}")
        ]

    files = replay(votes)
    result = means_over_files(files) | {
        "benchmark": "votes",
        "source": "replayed",
        "votes": votes,
        "vote_rule": args.vote_rule,
        "seed": args.seed,
        "files": files,
    }
    if args.output:
        sizes = {size: replay(size) for size in _SMALLER_VOTES if size < votes} | {votes: files}
        result["sweep"] = [{"votes": size} | means_over_files(each) for size, each in sizes.items()]
    publish("votes", result, args, output.show, single_plot(output.draw))
    return 0


def _check_grading(recordings: Sequence[Recording]) -> None:
    problems = [problem for recording in recordings for problem in recording.problems]
    if len(examples := {each.is_graded: each.name for each in reversed(problems)}) > 1:
        raise UserError(f"{examples[False]} has no `gold` answer, but {examples[True]} has one")


def _votes(recordings: Sequence[Recording], asked_for: int | None) -> int:
    """Drawing a sample twice would make it agree with itself, so each problem must have enough."""
    problems = (problem for recording in recordings for problem in recording.problems)
    smallest = min(problems, key=lambda problem: len(problem.runs))
    fewest = len(smallest.runs)
    if fewest == 1 and not asked_for:
        raise UserError(f"{smallest.name} has only one sample: record with --samples")
    if asked_for and asked_for > fewest:
        raise UserError(
            f"--votes {asked_for} needs that many samples of each problem, but {smallest.name} "
            f"has {fewest}: give --votes {fewest}, or record more with --samples"
        )
    return asked_for or min(_USUAL_VOTES, fewest)
