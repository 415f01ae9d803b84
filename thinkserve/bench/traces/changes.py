"""The answers that a replay changed, each beside the full run's."""

from collections.abc import Sequence
from itertools import zip_longest

from deployments.adaptive.reading.final import NO_CALL
from thinkserve.bench.traces.scoring import Score
from thinkserve.reporting import Result

_PROMPT_CHARACTERS = 400
"""How much of a prompt the result keeps."""
_SHOWN_CHARACTERS = 84
_CONTEXT_CHARACTERS = 32
"""How much of two long answers is shown before the place where they part."""
_CUT = "..."


def changes_in(score: Score) -> list[Result]:
    """One entry for each run that counts as changed, with both answers whole."""
    changes = []
    for run, (trace, outcome) in enumerate(zip(score.traces, score.outcomes, strict=True)):
        if not (outcome.changed and trace.is_comparable):
            continue
        change: Result = {
            "id": trace.id,
            "seed": trace.seed,
            "problem": trace.problem and trace.problem[:_PROMPT_CHARACTERS],
            "kind": trace.kind,
            "reason": outcome.reason,
            "position": outcome.position,
            "thinking_tokens": trace.thinking_tokens,
            "confidence": outcome.confidence,
            "early": trace.without_defaults(outcome.answer),
            "full": trace.without_defaults(trace.final_answer),
        }
        if trace.gold is not None:
            grades = bool(outcome.correct), bool(score.full_correct[run])
            change |= {"gold": trace.gold, "early_correct": grades[0], "full_correct": grades[1]}
        changes.append(change)
    return changes


def changes_as_text(changes: Sequence[Result], most: int | None) -> str:
    """The first `most` of `changes`, or all for None."""
    shown = changes[:most]
    heading = "1 answer changed" if len(changes) == 1 else f"{len(changes):,} answers changed"
    if len(shown) < len(changes):
        heading += f". These are the first {len(shown):,}, and --show-changed all shows the rest"
    return "\n\n".join([f"{heading}:", *map(_change_as_text, shown)])


def printable(text: str) -> str:
    """`text` on one line, with escapes for whatever a terminal would act on or hide."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _change_as_text(change: Result) -> str:
    seed = "" if change["seed"] is None else f", seed {change['seed']}"
    sure = "" if change["confidence"] is None else f", confidence {change['confidence']:.5g}"
    lines = [
        f"{_excerpt(printable(change['id']))}{seed}: {change['reason']} at token "
        f"{change['position']:,} of {change['thinking_tokens']:,}{sure}"
    ]
    if change["problem"]:
        lines.append(_line("prompt", _excerpt(printable(" ".join(change["problem"].split())))))
    answers = {name: _in_words(change[name], change["kind"]) for name in ("early", "full")}
    longest = max(map(len, answers.values()))
    pairs = enumerate(zip_longest(*answers.values()))
    parting = next((at for at, (early, full) in pairs if early != full), 0)
    start = max(0, min(parting - _CONTEXT_CHARACTERS, longest - _SHOWN_CHARACTERS))
    for name, answer in answers.items():
        grade = {True: ", right", False: ", wrong", None: ""}[change.get(f"{name}_correct")]
        lines.append(_line(name + grade, _excerpt(answer, start)))
    return "\n".join(lines)


def _in_words(answer: str, kind: str) -> str:
    if kind == "tool_call" and answer == NO_CALL:
        return "(no call)"
    return printable(answer) or "(no answer)"


def _excerpt(text: str, start: int = 0) -> str:
    end = start + _SHOWN_CHARACTERS
    return (_CUT if start else "") + text[start:end] + (_CUT if end < len(text) else "")


def _line(label: str, text: str) -> str:
    return f"  {label:<13} {text}"
