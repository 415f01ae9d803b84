"""Tell from a request's body what kind of answer it asks for.

Only a request's form counts: its tools, its schema, a box or a list of options. Wording does not,
since no patterns cover every language. Where the form is in doubt, the model is asked instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from cluster.messages import AnswerKind, ToolDefaults
from deployments.adaptive.reading.tool_defaults import defaults_of

_EDGE_CHARACTERS = 2000
"""A long message is read at both ends, where its instructions are."""
_MOST_PARTS = 64
_MOST_WORDS_IN_AN_OPTION = 2

# No pattern may look far ahead from many places: a small body is read on the event loop.
# A box with a digit in it quotes an answer, and does not ask for one.
_BOX_TO_FILL = re.compile(r"\\boxed(?!\{[^}\d]{0,40}\d)")
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_ITEM_LABEL = re.compile(
    r"""^[ \t*#]{0,8} (?:\w{1,12}[ ]?)?? ([12ABab]) [.):\u3001\uff09\uff0e\uff1a] (?!\d)
    | (?<![\w^_\\$]) [(\uff08] ([12ABab]) [)\uff09]
    | (?<=[.:;?][ ]) ([12ABab]) [.)][ ]""",
    re.MULTILINE | re.VERBOSE,
)
_BULLET = re.compile(r"^[ \t]{0,8}[-*\u2022] ", re.MULTILINE)
_OPTION = re.compile(r"^[ \t]{0,8}[(\uff08]?([A-Z])[.)\u3001\uff09\uff0e](.*)", re.MULTILINE)
# In scripts that have no spaces, two characters count as a word.
_WORD = re.compile(r"[\u0e00-\uffff]{1,2}|[^\s\u0e00-\uffff]+")
_SUM_OR_SENTENCE = re.compile(r"[+*=^\u00d7\u00f7?\uff1f\u3002]|\D[.!]\s*$")


@dataclass(frozen=True, slots=True)
class Task:
    kind: AnswerKind = "short"
    is_known: bool = True
    """If not, `kind` holds only once the model has confirmed it."""
    tool_defaults: ToolDefaults | None = None


UNKNOWN = Task(is_known=False)


def task_of(body: Mapping[str, Any]) -> Task:
    """What a request asks for. `body` is its JSON, on any route, and may yet be invalid."""
    choice = body.get("tool_choice")
    if body.get("tools") and "none" not in (choice, _at(choice, "type")):
        return Task("tool_call", tool_defaults=defaults_of(body["tools"]) or None)
    if _asks_for_json(body):
        return Task("json")
    if _at(body, "structured_outputs", "choice"):
        return Task("short")
    has_standing_box = any(_asks_for_box(body.get(name)) for name in ("system", "instructions"))
    # The prompts of a batch share their options, so each must give the evidence itself.
    is_short = all(_wants_one_value(each, has_standing_box) for each in _conversations_in(body))
    return Task("short") if is_short else UNKNOWN


def _asks_for_json(body: Mapping[str, Any]) -> bool:
    formats = (
        body.get("response_format"),
        _at(body, "text", "format"),
        _at(body, "output_config", "format"),
    )
    return any(_at(each, "type") in ("json_schema", "json_object") for each in formats) or any(
        _at(body, "structured_outputs", name) for name in ("json", "json_object")
    )


def _conversations_in(body: Mapping[str, Any]) -> list[Any]:
    """At least one. Each is a list of messages or a text, unless it is token ids or invalid."""
    given = body.get("messages") or body.get("input") or body.get("prompt")
    is_batch = isinstance(given, list) and given and isinstance(given[0], list | str)
    return list(given or ()) if is_batch else [given]


def _wants_one_value(conversation: Any, has_standing_box: bool) -> bool:
    if not isinstance(conversation, list):
        conversation = [{"role": "user", "content": conversation}]
    elif not (conversation and isinstance(conversation[0], Mapping)):
        return False
    asked = next((each for each in reversed(conversation) if _at(each, "role") == "user"), None)
    text = _text_of(_at(asked, "content"))
    boxes, questions = len(_BOX_TO_FILL.findall(text)), len(_QUESTION_MARK.findall(text))
    if boxes > 1 or questions > 1:
        return False
    if questions and _has_options(text):
        return not _has_list(_OPTION.sub("", text))
    system = (each for each in conversation if _at(each, "role") in ("system", "developer"))
    has_box = boxes or has_standing_box or any(_asks_for_box(m.get("content")) for m in system)
    return bool(has_box) and not _has_list(text)


def _asks_for_box(content: Any) -> bool:
    return bool(_BOX_TO_FILL.search(_text_of(content)))


def _has_options(text: str) -> bool:
    """Whether it holds one lettered list, of items that are too short to be tasks."""
    items = _OPTION.findall(text)
    letters = "".join(letter for letter, _ in items)
    return (
        len(items) > 1
        and ascii_uppercase.startswith(letters)
        and all(0 < len(_WORD.findall(item)) <= _MOST_WORDS_IN_AN_OPTION for _, item in items)
        and not any(_SUM_OR_SENTENCE.search(item) for _, item in items)
    )


def _has_list(text: str) -> bool:
    """Each item of a list may want an answer of its own."""
    labels = {"".join(groups).lower() for groups in _ITEM_LABEL.findall(text)}
    return labels >= {"1", "2"} or labels >= {"a", "b"} or len(_BULLET.findall(text)) > 1


def _text_of(content: Any) -> str:
    parts = (
        [_at(part, "text") for part in content[-_MOST_PARTS:]]
        if isinstance(content, list)
        else [content]
    )
    text = "\n".join(part for part in parts if isinstance(part, str))
    if len(text) > 2 * _EDGE_CHARACTERS:
        return f"{text[:_EDGE_CHARACTERS]}\n{text[-_EDGE_CHARACTERS:]}"
    return text


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
