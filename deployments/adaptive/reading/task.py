"""Tell from a request's body what kind of answer it asks for.

Tools and schemas say so themselves. Otherwise the wording of the last user message decides, in
English only. Mistaking a short question for an open one costs only its early exit.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cluster.messages import AnswerKind
from deployments.adaptive.reading.short import BOX

_EDGE_CHARACTERS = 2000
"""A long message is read at both ends, where its instructions are."""
_MOST_PARTS = 64

# No pattern may look far ahead from many places: a small body is read on the event loop.
_QUOTED = re.compile(r"```.*?(?:```|\Z)|\[asy\].*?(?:\[/asy\]|\Z)|`[^`\n]{0,200}`", re.DOTALL)
_CLAUSE = r"(?:^|[.?!:;,]\s|\n|\b(?:and|then|also|please|first|now|you|you\sto|me)\s)[-*\s]{0,4}"
_ASKS_FOR_TEXT = re.compile(
    _CLAUSE
    + r"""(?:
    (?:write|implement|create|generate|draft|compose|design|build|code|refactor|rewrite|fix|debug
      |translate|summari[sz]e|describe|explain|prove|justify|discuss|outline|plan|suggest|recommend
      |review)\**\s
      (?!(?:your|the|each)\s(?:final\s)?(?:answer|reasoning|steps)|(?:it|the\sresult)\s(?:as|in)\s
        |\$|\\|[\d,.]+\s(?:as|in)\s|down\b)
    | (?:give|show|provide|return|make|i\sneed|i\swant)\s(?:me\s)?(?:an?\s|the\s)?(?:\w{1,20}\s)?
      (?:code|function|program|script|query|proof|example)s?\b
    | show\sthat | why\s | how\s(?:do|can|should|would)\s(?:i|we|you)\b | should\s(?:i|we)\b
    | what\s(?:can|should)\s(?:i|we)\b)""",
    re.IGNORECASE | re.VERBOSE,
)
_PART = r"\s(?:Find|Compute|Calculate|Determine|Give|State|Solve|What|How|Which)\b"
_SEVERAL_QUESTIONS = re.compile(
    rf"""\?[^?]*\w\? | (?:\(b\)|\sb\)|(?:^|\s)2[.)]){_PART}
    | \sand\s(?:how\s(?:many|much|long|far)|what\s(?:is|are|does)|say|tell\sme)\b
    | ,\sand\s(?:how|what|which|when|where|who)\b | \b(?:Also|Then),?\s(?:what|how|say)\b
    """,
    re.VERBOSE,
)
_CHOICES = re.compile(r"\n\(?A[).] [^\n]*\n\(?B[).] |\bOptions:\n")
_ASKS_WHAT_CODE_DOES = re.compile(r"\b(?:returns?|prints?|output|result|value)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Task:
    kind: AnswerKind = "short"
    asks_for_value: bool = False
    """Whether it plainly asks for one value. Code in the thinking is then no part of the answer."""


def task_of(body: Mapping[str, Any]) -> Task:
    """`body` is the JSON of a chat, responses or Anthropic request, and may yet be invalid."""
    choice = body.get("tool_choice")
    if body.get("tools") and "none" not in (choice, _at(choice, "type")):
        return Task("tool_call")
    if _asks_for_json(body):
        return Task("json")
    if _at(body, "structured_outputs", "choice"):
        return Task(asks_for_value=True)
    return task_in(_last_user_text(body.get("messages") or body.get("input")))


def task_in(text: str) -> Task:
    if len(text) > 2 * _EDGE_CHARACTERS:
        text = f"{text[:_EDGE_CHARACTERS]}\n{text[-_EDGE_CHARACTERS:]}"
    prose = _QUOTED.sub("it", text).strip()
    has_choices = bool(_CHOICES.search(prose))
    if _SEVERAL_QUESTIONS.search(prose) or (_ASKS_FOR_TEXT.search(prose) and not has_choices):
        return Task("open")
    quotes_code = "`" in text or "def " in text
    asks_about_code = quotes_code and bool(_ASKS_WHAT_CODE_DOES.search(prose))
    return Task(asks_for_value=has_choices or asks_about_code or BOX in prose)


def _asks_for_json(body: Mapping[str, Any]) -> bool:
    formats = (
        body.get("response_format"),
        _at(body, "text", "format"),
        _at(body, "output_config", "format"),
    )
    return any(_at(each, "type") in ("json_schema", "json_object") for each in formats) or any(
        _at(body, "structured_outputs", name) for name in ("json", "json_object")
    )


def _last_user_text(messages: Any) -> str:
    if not isinstance(messages, list):
        return messages if isinstance(messages, str) else ""
    asked = next((each for each in reversed(messages) if _at(each, "role") == "user"), None)
    content = _at(asked, "content")
    texts = (
        [_at(part, "text") for part in content[-_MOST_PARTS:]]
        if isinstance(content, list)
        else [content]
    )
    return "\n".join(text for text in texts if isinstance(text, str))


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
