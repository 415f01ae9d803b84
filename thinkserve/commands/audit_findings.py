"""What the audit has found of one kind's drafts and written answers, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

_WHY_OFF = {
    "settings": "the settings rule them out",
    "no_limit": "only max_changed lets the audit turn them on",
    "too_few_audits": "too few audits have tried one so far",
    "changes_answers": "they are not shown to keep within the limit on changed answers",
    "thrown_away": "too many have lately been thrown away",
    "saves_nothing": "they are not shown to save compute",
}


def about_drafts(name: str, drafts: Mapping[str, Any], is_preview: bool) -> str:
    sweep, threshold, served = drafts["sweep"], drafts["threshold"], drafts["served"]
    verb = "would be" if is_preview else "are"
    if threshold is not None:
        sentences = [f"{name}: drafts {verb} on, and kept above {threshold}."]
    else:
        why = _WHY_OFF.get(drafts["off_because"])
        sentences = [f"{name}: drafts {verb} off{f', as {why}' if why else ''}."]
    if point := _point_to_show(sweep, threshold):
        where = "" if threshold is not None else f" at {point['threshold']}"
        share = point["compute_saved"]
        effect = f"save {share:.0%} of" if share > 0 else f"add {-share:.1%} to"
        sentences.append(
            f"Of {drafts['audited']:,} in audits, {point['kept']:,} would be kept{where}, and "
            f"{point['changed']:,} of those change the answer. With no other exit, that would "
            f"{effect} the tokens computed."
        )
    if served["tried"]:
        unbegun = served["tried"] - served["kept"] - served["thrown_away"]
        sentences.append(
            f"Outside audits, {served['kept']:,} were kept and {served['thrown_away']:,} thrown "
            + (f"away, and {unbegun:,} ended at an unsure guess." if unbegun else "away.")
        )
    return " ".join(sentences)


def _point_to_show(sweep: list[Any], threshold: float | None) -> Mapping[str, Any] | None:
    """The point for the threshold in force. With none, the one that would save most."""
    if threshold is None:
        return max(sweep, key=lambda point: point["compute_saved"], default=None)
    return next((p for p in sweep if p["threshold"] <= threshold), sweep[-1] if sweep else None)


def about_written(written: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on the short answers that audits wrote after a cut."""
    if answers := written["answers"]:
        extra = round(written["extra_tokens"])
        length = f"{abs(extra):,} token{'' if abs(extra) == 1 else 's'}"
        yield (
            f"{answers:,} audits also wrote the answer that a client would get after the cut. "
            f"{written['changed']:,} of them changed an answer that the probe had right, and "
            f"{written['mended']:,} mended one that it had wrong. On average they were "
            f"{length} {'shorter' if extra < 0 else 'longer'} than after full "
            "thinking. The figures above count the changes and the length."
        )
    if unfinished := written["unfinished"]:
        yield (
            f"{unfinished:,} {'more' if answers else 'answers after a cut'} could not be written "
            "in time, as they wait for spare capacity."
        )
    if not answers:
        yield "So the figures above rest on the probes' answers alone."
