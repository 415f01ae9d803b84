"""The reply of `/admin/adaptive-compute` in plain words."""

import json
import math
import textwrap
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from deployments.adaptive.audit.ledger import FIRST_AUDITS
from deployments.adaptive.config import SUGGESTED_LIMIT, USUAL_AUDIT_SHARE
from thinkserve.client.admin import lagging_replicas
from thinkserve.commands.audit_findings import about_drafts, about_written

State = Mapping[str, Any]

KIND_NAMES = {"short": "Short answers", "tool_call": "Tool calls", "json": "JSON"}
_REASONS = {
    "settled": "the answer was settled",
    "draft": "a draft was kept, with no thinking",
    "load": "the autopilot cut it while requests queued",
    "deadline": "deadline_ms was near",
    "loop": "the thinking repeated itself",
    "max_tokens": "the reply ran out of tokens",
    "unclosed": "the model stopped inside its thinking",
}
_SET = "thinkserve adaptive set"
_WIDTH = 100
_FOR_ONE_TENANT = (
    f"`{_SET}` changes the server's settings. For this tenant alone, put the values under its "
    "adaptive_compute in the tenants file."
)
_COSTS_MORE = (
    "raise max_changed, lower audit_share, or turn early exit off. Probes and audits cost more "
    "than the exits save."
)


def as_text(state: State) -> str:
    audit = state["audit"]
    advice, *choices = _next_step(state)
    blocks = [
        *overview(state),
        *map(wrapped, _findings(audit)),
        *map(wrapped, _warming_up(audit)),
        "\n".join([wrapped(f"Next: {advice}"), *choices]),
    ]
    if "tenant" in state:
        blocks = [wrapped(" ".join([f"The tenant {state['tenant']}.", *state["notes"]])), *blocks]
        if choices:
            blocks.append(wrapped(_FOR_ONE_TENANT))
    return "\n\n".join(blocks)


def overview(state: State) -> list[str]:
    """The paragraphs on the settings, the saving and the exits."""
    return [
        wrapped(f"{_mode(state['config'])} {_version(state)}"),
        wrapped(in_words(state["config"])),
        *map(wrapped, _headline(state["audit"])),
        *_exits(state["audit"]),
    ]


def in_words(config: State) -> str:
    return " ".join(f"{name}={json.dumps(value)}" for name, value in config.items())


def wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH)


def _mode(config: State) -> str:
    if not config["enabled"]:
        return "Early exit is off, unless a request asks for it."
    if config["audit_share"] == 1:
        return (
            "Shadow mode: every request is audited, and no reply is cut short unless it asks to be."
        )
    audits = f"{100 * config['audit_share']:g}% of requests are audited"
    if config["max_changed"] is None:
        return f"Early exit is on with a fixed threshold, and {audits}."
    limit = f"{100 * config['max_changed']:g}%"
    return f"Early exit is on, exits may change {limit} of answers, and {audits}."


def _version(state: State) -> str:
    behind = ", ".join(row["id"] for row in lagging_replicas(state))
    where = f"has yet to reach {behind}" if behind else "is on every Gateway"
    return f"Version {state['version']} {where}."


def _headline(audit: State) -> Iterator[str]:
    """The saving that the audits show at the thresholds in force."""
    if not audit["audited"] + audit["uncomparable"]:
        return
    if audit["is_preview"]:
        effect, costs = _saving(audit, "would save", "would add"), "probes"
    else:
        effect, costs = _saving(audit, "saves", "adds"), "probes and audits"
    yield (
        f"At the present thresholds, early exit {effect}. That is net of {costs}, prefill "
        f"included. In generated tokens alone, exits save {audit['tokens_saved']:.0%}."
    )


def _saving(figures: State, saves: str = "saves", adds: str = "adds") -> str:
    share, interval = figures["compute_saved"], figures["compute_saved_95"]
    if share < 0:
        return f"{adds} {-share:.1%} to the tokens computed"
    spread = " (95%: {:.0%} to {:.0%})".format(*interval) if interval else ""
    return f"{saves} {share:.0%} of the tokens computed{spread}"


def _exits(audit: State) -> Iterator[str]:
    """Describe the exits that were taken or, in shadow mode, that would have been."""
    served = audit["served"]
    if served["requests"]:
        yield wrapped(_really_saved(served))
    if audit["is_preview"] and (audited := audit["audited"] + audit["uncomparable"]):
        yield f"Outside shadow mode, {audited:,} audited requests would have taken these exits:"
    elif audit["is_preview"] or not served["requests"]:
        return
    rows = [f"  {'reason':<12}{'exits':>9}{'changed':>10}"]
    for reason, meaning in _REASONS.items():
        if reason not in audit["reasons"]:
            continue
        exits, changed = audit["reasons"][reason]["exits"], audit["reasons"][reason]["changed"]
        estimate = "unknown" if changed is None else f"{math.ceil(changed):,}"
        if audit["is_preview"] and reason == "load":
            meaning = "at most, under the autopilot's deepest cut"
        rows.append(f"  {reason:<12}{exits:>9,}{estimate:>10}   {meaning}")
    yield "\n".join(rows)


def _really_saved(served: State) -> str:
    since = f"{datetime.fromtimestamp(served['since']):%b %d %H:%M}"
    unknown = served["unestimated_exits"]
    if served["compute_avoided"] is None:
        return (
            f"Since {since}, {served['exits']:,} of {served['requests']:,} requests have exited "
            f"early. What that saved is unknown, as no audit is like {unknown:,} of the exits."
        )
    verb = "saved" if served["compute_avoided"] >= 0 else "cost"
    text = (
        f"Since {since}, early exit has {verb} about {abs(served['compute_avoided']):,} tokens on "
        f"{served['requests']:,} requests, with {served['exits']:,} exits: "
        f"{abs(served['compute_saved']):.0%}, net of probes and audits, prefill included. "
        "The savings and the changed answers are estimated from the audits."
    )
    if unknown:
        text += f" No audit is like {unknown:,} of the exits, so their savings are left out."
    return text


def _findings(audit: State) -> Iterator[str]:
    yield from _evidence(audit)
    for kind, figures in audit["kinds"].items():
        if figures["sweep"]:
            yield _of_one_kind(KIND_NAMES[kind], figures)
        if "written" in figures:
            yield " ".join(about_written(figures["written"]))
        if "drafts" in figures:
            yield about_drafts(KIND_NAMES[kind], figures["drafts"], audit["is_preview"])


def _evidence(audit: State) -> Iterator[str]:
    if not (total := audit["audited"] + audit["uncomparable"]):
        yield "Nothing has been audited under this rule yet."
        return
    summary = f"The evidence is {total:,} audited requests, which thought in full."
    if audit["uncomparable"]:
        summary += f" {audit['uncomparable']:,} had no answer to compare."
    if audit["open_ended"]:
        summary += f" Of those, {audit['open_ended']:,} were open-ended, and never settle."
    yield summary


def _of_one_kind(name: str, figures: State) -> str:
    threshold, recent = figures["threshold"], figures["recent"]
    if draft_threshold_of(figures) is not None:
        rule = "trying drafts" + (f", and then the threshold of {threshold}," if threshold else "")
    elif threshold is not None:
        rule = f"the threshold of {threshold}"
    else:
        return f"{name}: {figures['audited']:,} compared. None exits as settled now."
    text = f"{name}: {rule} {_effect(figures)}."
    if recent["audited"] < figures["could_exit"]:
        text += " Of the last {audited:,}, it changes {changed:,}.".format_map(recent)
    return text


def draft_threshold_of(figures: State) -> float | None:
    return figures["drafts"]["threshold"] if "drafts" in figures else None


def _effect(figures: State) -> str:
    text = _saving(figures)
    if not (compared := figures["could_exit"]):
        return text
    return (
        f"{text}, and changes {figures['changed']:,} of the {compared:,} answers that could exit: "
        f"{figures['changed'] / compared:.1%}, and at most {figures['changed_at_most']:.1%} with "
        "90% confidence"
    )


def kinds_in_use(audit: State) -> dict[str, State]:
    """The kinds of answer that have been audited. Before the first audit, only short answers."""
    used = {kind: figures for kind, figures in audit["kinds"].items() if figures["sweep"]}
    return used or {"short": audit["kinds"]["short"]}


def _warming_up(audit: State) -> Iterator[str]:
    for kind, figures in kinds_in_use(audit).items():
        if not (warming := figures["warming_up"]):
            continue
        if left := warming["audits_left"]:
            seconds = warming["seconds_left"]
            time = f", or {math.ceil(seconds / 60):,} min at the rate so far" if seconds else ""
            wait = f"for about {left:,} more audits{time}"
        elif warming["first_audits_running"]:
            wait = "until the longest of the first audits has ended"
        else:
            wait = "until a threshold is shown to be safe"
        yield f"{KIND_NAMES[kind]}: still warming up, {wait}. Until then all of them think in full."


def _next_step(state: State) -> list[str]:
    """Advice, and the lines that offer commands to follow it."""
    config, audit = state["config"], state["audit"]
    if not state["model_thinks"]:
        return ["restart with a reasoning parser, as no thinking markers were found."]
    if not config["enabled"] or not config["audit_share"]:
        advice = "audit your traffic in shadow mode, in which no reply is cut short."
        return [advice, f"    {_SET} enabled=true audit_share=1"]
    kinds, limit = kinds_in_use(audit), config["max_changed"] or SUGGESTED_LIMIT
    warm = {kind: figures for kind, figures in kinds.items() if not figures["warming_up"]}
    is_calibrating = config["max_changed"] is not None and config["audit_share"] < 1
    if reasons := " and ".join(audit["over_the_limit"]):
        return [f"look at the exits for {reasons}. Lately they have changed too many answers."]
    if reasons := " and ".join(audit["unchecked"]):
        return [f"look at the exits for {reasons}. No audit shows how many answers they change."]
    if is_calibrating and any(
        each["threshold"] or draft_threshold_of(each) for each in warm.values()
    ):
        if audit["compute_saved"] < 0:
            return [_COSTS_MORE]
        return ["nothing. The threshold follows your traffic."]
    if not is_calibrating and any(each["best"] for each in warm.values()):
        return ["say what share of answers may change.", *_choices(warm)]
    if audit["open_ended"] >= FIRST_AUDITS and not any(each["sweep"] for each in kinds.values()):
        return ["have clients ask for a box, or state their `kind`. So far no request may settle."]
    if any(_needs_only_time(each["warming_up"]) for each in kinds.values()):
        return ["wait for the warm-up to end, and look again."]
    points = (point for figures in kinds.values() for point in figures["sweep"])
    savings = [each["compute_saved"] for each in points if each["changed_at_most"] <= limit]
    if savings and max(savings) > 0:
        return ["wait. In the latest audits, exits changed too many answers or saved nothing."]
    if savings and is_calibrating and audit["compute_saved"] < 0:
        return [_COSTS_MORE]
    advice = f"no threshold is shown to save compute and change at most {limit:.1%} of answers."
    return [f"{advice} Allow more with max_changed, or leave settled exits off."]


def _needs_only_time(warming: State | None) -> bool:
    return warming is not None and bool(warming["audits_left"] or warming["first_audits_running"])


def _rule_in(offer: State) -> str:
    steps = ("keep a draft above", offer.get("draft_threshold")), ("exit at", offer["threshold"])
    return " or ".join(f"{step} {threshold}" for step, threshold in steps if threshold is not None)


def _choices(kinds: Mapping[str, State]) -> Iterator[str]:
    """Offer a cautious and a best `max_changed`. All kinds share it, so the lowest is used."""
    for name, title in (("cautious", "Cautious"), ("best", "Best")):
        offers = {kind: figures[name] for kind, figures in kinds.items() if figures[name]}
        if not offers:
            yield f"\n  {title}: a lower limit needs more audits before it can be shown."
            continue
        limit = min(offer["max_changed"] for offer in offers.values())
        gains = (
            f"{KIND_NAMES[kind].lower()} {_rule_in(offer)}, which {_effect(offer)}"
            for kind, offer in offers.items()
            if offer["max_changed"] == limit
        )
        text = textwrap.fill(f"{title}: {'; '.join(gains)}.", _WIDTH - 2)
        yield "\n" + textwrap.indent(text, "  ")
        yield f"    {_SET} max_changed={limit:g} audit_share={USUAL_AUDIT_SHARE}"
