"""What a request's body says about early exit, and about how much the model should think."""

from collections.abc import Mapping
from typing import Any, Literal

from cluster.messages import Effort

EFFORT_FOR: Mapping[str, Effort] = {"minimal": "heavy", "low": "heavy", "high": "light"}
"""By `reasoning_effort`, which says how much to think, where ours says how hard to cut."""
NEVER_SETTLES = ("xhigh", "max")
_NOT_A_RULE = ("answer_reserve", "kind")
_ABOUT_VOTES = frozenset(("votes", "vote_rule"))


def asks_for_early_exit(field: Any) -> bool:
    """A vote or a declined draft does not ask for it, nor does a `kind` beside either."""
    if isinstance(field, dict) and (about_exits := _about_exits(field)) != field:
        return bool(about_exits.keys() - {"kind"})
    return field is not None


def overrides_the_server(body: Mapping[str, Any]) -> bool:
    """Whether a request has options of its own for early exit. Its `kind` is not one."""
    field = body.get("adaptive_compute")
    only_informs = isinstance(field, dict) and field and _about_exits(field).keys() <= {"kind"}
    return (field is not None and not only_informs) or body.get("dynasor") is not None


def _about_exits(field: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that ask something of early exit. Votes do not, nor does declining a draft."""
    return {
        name: value
        for name, value in field.items()
        if name not in _ABOUT_VOTES and (name, value) != ("draft_first", False)
    }


def sets_own_rule(body: Mapping[str, Any]) -> bool:
    """Whether a valid request says anything about when its answer is settled."""
    field = body.get("adaptive_compute")
    given = _about_exits(field).items() if isinstance(field, dict) else ()
    has_rule = any(name not in _NOT_A_RULE and value is not None for name, value in given)
    return has_rule or body.get("dynasor") is not None


def asks_only_for_a_draft(body: Mapping[str, Any]) -> bool:
    """Such a request has agreed to a draft, and leaves its other exits to the server."""
    field = body.get("adaptive_compute")
    given = _about_exits(field) if isinstance(field, dict) and not body.get("dynasor") else {}
    return given.keys() - set(_NOT_A_RULE) == {"draft_first"} and bool(given["draft_first"])


def allows_draft(body: Mapping[str, Any]) -> bool:
    """Whether a valid request may be answered with no thinking.

    One that asks for thought may not. One with a rule of its own must ask for the draft too.
    """
    budgets, efforts = _budgets_and_efforts(body)
    if budgets or any(EFFORT_FOR.get(str(effort)) != "heavy" for effort in efforts):
        return False
    field = body.get("adaptive_compute")
    asked = field.get("draft_first") if isinstance(field, dict) else None
    return not sets_own_rule(body) if asked is None else bool(asked)


def says_how_long_to_think(body: Mapping[str, Any]) -> bool:
    return any(_budgets_and_efforts(body))


def _budgets_and_efforts(body: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Those that a request has, in a field or for its template. The usual effort does not count."""
    template = body.get("chat_template_kwargs") or {}
    cohere = template.get("thinking")
    budgets = [body.get("thinking_token_budget"), template.get("thinking_budget")]
    budgets.append(cohere.get("token_budget") if isinstance(cohere, dict) else None)
    efforts = body.get("reasoning_effort"), template.get("reasoning_effort")
    return (
        [budget for budget in budgets if budget is not None],
        [effort for effort in efforts if effort not in (None, "medium")],
    )


def steering_of(body: Mapping[str, Any]) -> Literal["less", "more"] | None:
    """Whether its `reasoning_effort` asks for less or more thought than the server's settings."""
    effort = str(body.get("reasoning_effort"))
    if overrides_the_server(body) or effort not in (*EFFORT_FOR, *NEVER_SETTLES):
        return None
    return "less" if EFFORT_FOR.get(effort) == "heavy" else "more"
