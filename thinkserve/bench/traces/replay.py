"""Score early exit on traces: tokens saved, answers changed and accuracy. Needs no server."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from deployments.adaptive.config import AdaptiveSettings, can_judge_drafts, options_for
from deployments.adaptive.drafts import DRAFT_THRESHOLDS
from deployments.adaptive.methods import METHODS, Logprob, Prompting, load_method
from deployments.adaptive.presets import DRAFT_THRESHOLD, Effort
from thinkserve.bench.traces import replay_output
from thinkserve.bench.traces.calibrated import calibrated, scored_under
from thinkserve.bench.traces.changes import changes_in
from thinkserve.bench.traces.figures import baseline_of, by_kind, figures_of
from thinkserve.bench.traces.format import Trace, read_traces
from thinkserve.bench.traces.scoring import (
    ALL,
    RunOutcome,
    Runs,
    Score,
    budget_for,
    cross_validate,
    fixed_budget,
    score,
)
from thinkserve.bench.traces.settings import settings_from_flags
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import add_output_arguments, track

_THRESHOLDS = (
    *(0.99999, 0.9999, 0.9998, 0.9997, 0.9995, 0.9993, 0.999, 0.9985, 0.998, 0.997, 0.996),
    *(0.995, 0.993, 0.99, 0.985, 0.98, 0.97, 0.96, 0.95, 0.93, 0.9),
)
_BUDGET_SHARES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5)
_WINDOWS = (8, 7, 6, 5, 4, 3, 2, 1)
_SETTINGS = (
    "method",
    "effort",
    "threshold",
    "window",
    "token_interval",
    "answer_reserve",
    "max_changed",
    "audit_share",
    "draft_first",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("file", "A trace file, as `bench record` writes. It may be gzipped.", Path)
    meaning = f"The stop rule: {', '.join(METHODS)} or package.module:Class."
    add("--method", meaning, unset="answer, or prompting if the probes have no logprobs")
    add("--effort", "How hard to cut the thinking.", unset="medium", choices=get_args(Effort))
    add("--threshold", "Stop when the confidence is above this.", float, unset="set by --effort")
    meaning = "For prompting: stop after this many equal answers in a row."
    add("--window", meaning, int, unset="set by --effort")
    add("--token-interval", "The fewest tokens between probes.", int, unset="64")
    meaning = "Replay under this token limit, against runs that are cut off at it."
    add("--max-tokens", meaning, count, unset="no limit")
    add("--answer-reserve", "With --max-tokens: the tokens kept for the answer.", int, unset="800")
    add("--every-probe", "Use every recorded probe, even those that a server would skip.", bool)
    meaning = (
        "Try each recorded draft before the thinking. Default: no, except that under "
        "--max-changed the audit decides."
    )
    parser.add_argument("--draft-first", action=argparse.BooleanOptionalAction, help=meaning)
    meaning = "Keep a draft whose confidence is above this. It implies --draft-first."
    add("--draft-threshold", meaning, float, unset=str(DRAFT_THRESHOLD))
    add("--no-probes", "Send no probes, so that drafts are scored alone.", bool)
    meaning = "Print this many changed answers, or all. The JSON always has all."
    add("--show-changed", meaning, _count_or_all, 5, metavar="N|all")
    meaning = "Recommend the setting that saves most while losing at most this much accuracy."
    add("--max-loss", meaning, float, metavar="POINTS")
    meaning = (
        "Also let the audit choose the threshold, so that at most this share of answers change."
    )
    add("--max-changed", meaning, float, metavar="SHARE")
    add("--audit-share", "With --max-changed: the share that is audited.", float, unset="0.05")
    add("--seed", "With --max-changed: the seed of the requests that are drawn.", int, 0)
    add_output_arguments(parser, None, "Write replay.json and replay.png to this folder.")


def _count_or_all(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number or all, not {text!r}")
    return None if text == "all" else int(text)


def run(args: argparse.Namespace) -> int:
    if args.max_loss is not None and not 0 <= args.max_loss <= 100:
        raise UserError(f"--max-loss must be between 0 and 100 points, not {args.max_loss}")
    traces = read_traces(args.file)
    settings = _settings(args, traces)
    options = options_for(settings, traces[0].model)
    if args.draft_threshold is not None:
        options = replace(options, draft_threshold=args.draft_threshold)
    if args.no_probes:
        traces = [trace.model_copy(update={"probes": []}) for trace in traces]
    if args.max_loss is not None and not _is_graded(traces):
        raise UserError(
            f"--max-loss needs gold answers, and {args.file} lacks some: use --max-changed"
        )
    method = load_method(options.method)
    setting, values = (
        ("window", _WINDOWS) if issubclass(method, Prompting) else ("threshold", _THRESHOLDS)
    )

    max_tokens = args.max_tokens
    if max_tokens and options.answer_reserve and not _has_cuts(traces):
        raise UserError(
            f"--max-tokens needs cuts, and {args.file} has none, or not only short answers"
        )

    def score_with(**changes: Any) -> Score:
        return score(traces, method(replace(options, **changes)), args.every_probe, max_tokens)

    chosen = score_with()
    result = {
        "source": "replayed",
        "model": traces[0].model,
        "runs": len(traces),
        "problems": len({trace.id for trace in traces}),
        "truncated": sum(trace.is_truncated for trace in traces),
        "truncated_and_exited": sum(
            trace.is_truncated and outcome.exited and not _is_written_in_full(trace, outcome)
            for trace, outcome in zip(traces, chosen.outcomes, strict=True)
        ),
        "method": options.method,
        setting: getattr(options, setting),
        "uncomparable": int((~chosen.comparable).sum()),
        **baseline_of(chosen),
        **figures_of(chosen),
        "exit_rate": chosen.exit_rate,
        "overhead_without_exit": chosen.overhead,
        "fixed_budget": None if max_tokens else _fixed_budget(traces, chosen.tokens.sum()),
        "by_kind": by_kind(chosen),
        "changes": changes_in(chosen),
    }
    if settings.draft_first:
        result["draft_threshold"] = options.draft_threshold
        result["without_draft"] = sum(
            trace.thinks and trace.kind != "open" and not (trace.draft or trace.guess)
            for trace in traces
        )
    elif args.draft_first is None and not args.max_changed and any(t.draft for t in traces):
        result["unscored_drafts"] = sum(trace.draft is not None for trace in traces)
    if args.no_probes:
        result["no_probes"] = True
    if settings.max_changed is not None:
        runs = scored_under(settings, traces, options)
        result["calibrated"] = calibrated(runs, settings, args.seed)
    if max_tokens:
        result["max_tokens"] = max_tokens
        result["answers_over_limit"] = sum(o.reply_tokens > max_tokens for o in chosen.outcomes)

    if args.max_loss is not None or args.output:
        sweep = {
            value: score_with(**{setting: value})
            for value in track(values, f"Sweeping the {setting}")
        }
        result["sweep"] = [{setting: value, **figures_of(each)} for value, each in sweep.items()]
        if args.max_loss is not None:
            result["recommended"] = _recommend(sweep, setting, args.max_loss)
    if args.output:
        shares = track(() if max_tokens else _BUDGET_SHARES, "Grading fixed budgets")
        budgets = (_fixed_budget(traces, share * chosen.full_tokens.sum()) for share in shares)
        result["fixed_budget_sweep"] = [each for each in budgets if each]
        if settings.draft_first:
            result["draft_sweep"] = [
                {"draft_threshold": each, **figures_of(score_with(draft_threshold=each))}
                for each in track(DRAFT_THRESHOLDS, "Sweeping the draft threshold")
            ]
        replay_output.save(result, args.output)

    print(json.dumps(result) if args.json else replay_output.as_text(result, args.show_changed))
    return 0


def _settings(args: argparse.Namespace, traces: Sequence[Trace]) -> AdaptiveSettings:
    """The settings of a server for the recorded model that was given these flags."""
    models = sorted({trace.model for trace in traces})
    if not models:
        raise UserError(f"{args.file} holds no runs")
    if len(models) > 1:
        raise UserError(f"{args.file} mixes runs of {' and '.join(models)}: replay one at a time")

    has_logprobs = all(probe.logprobs is not None for trace in traces for probe in trace.probes)
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    usual = "answer" if has_logprobs else "prompting"
    defaults: dict[str, Any] = {"method": usual, "prompt": traces[0].prompt}
    if args.draft_threshold is not None:
        defaults["draft_first"] = True
    settings = settings_from_flags(defaults | given)

    method = load_method(settings.method)
    if settings.prompt == method.default_prompt:  # A server with a prompt set tries no drafts.
        settings = settings.model_copy(update={"prompt": None})
    _check_drafts(args, settings, traces)
    if issubclass(method, Logprob) and not has_logprobs:
        raise UserError(f"{args.file} has probes without logprobs, which {settings.method} needs")
    unused = "threshold" if issubclass(method, Prompting) else "window"
    if unused in given and settings.method in METHODS:
        raise UserError(f"--{unused} does not apply to the method {settings.method}")
    if "audit_share" in given and "max_changed" not in given:
        raise UserError("--audit-share needs --max-changed")
    if "max_changed" in given and (args.max_tokens or args.every_probe):
        raise UserError("--max-changed cannot be combined with --max-tokens or --every-probe")
    return settings


def _check_drafts(
    args: argparse.Namespace, settings: AdaptiveSettings, traces: Sequence[Trace]
) -> None:
    if args.draft_threshold is not None and not 0 <= args.draft_threshold <= 1:
        raise UserError(f"--draft-threshold must be between 0 and 1, not {args.draft_threshold}")
    if args.draft_threshold is not None and args.draft_first is False:
        raise UserError("--draft-threshold cannot be combined with --no-draft-first")
    if args.no_probes and not settings.draft_first:
        raise UserError("--no-probes needs --draft-first, or nothing is left to score")
    if args.no_probes and args.max_loss is not None:
        raise UserError("--max-loss chooses the probes' threshold, so it cannot take --no-probes")
    if settings.draft_first and not any(trace.draft for trace in traces):
        raise UserError(
            f"{args.file} has no drafts: record it again without --no-drafts. "
            "A run has one only if the model thinks, and its kind is not open."
        )
    if settings.draft_first and not can_judge_drafts(settings):
        raise UserError("--draft-first needs the method answer, and traces with its own prompt")


def _is_written_in_full(trace: Trace, outcome: RunOutcome) -> bool:
    """Whether the answer that an exit delivers is in the trace, so that its length is known."""
    return outcome.reason == "draft" or trace.kind != "short"


def _has_cuts(traces: Sequence[Trace]) -> bool:
    return any(trace.cuts for trace in traces) and all(trace.kind == "short" for trace in traces)


def _is_graded(traces: Sequence[Trace]) -> bool:
    return all(trace.gold is not None for trace in traces)


def _fixed_budget(traces: Sequence[Trace], tokens: float) -> dict[str, Any] | None:
    budget = budget_for(traces, tokens) if _has_cuts(traces) else None
    if budget is None:
        return None
    outcomes = [fixed_budget(trace, budget) for trace in traces]
    return {"thinking_token_budget": budget, **figures_of(Score(traces, outcomes))}


def _recommend(sweep: dict[Any, Score], setting: str, max_loss: float) -> dict[str, Any] | None:
    """The best setting, and the cross-validated score of choosing a setting in this way."""

    def best(runs: Runs) -> Score | None:
        allowed = [s for s in sweep.values() if s.points(runs) >= -max_loss and s.saved(runs) > 0]
        return max(allowed, key=lambda each: each.saved(runs), default=None)

    winner = best(ALL)
    if winner is None:
        return None
    value = next(value for value, each in sweep.items() if each is winner)
    return {
        setting: value,
        **figures_of(winner),
        "held_out": figures_of(cross_validate(winner, best)),
    }
