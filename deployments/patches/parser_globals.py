"""Give each model its own value of what vLLM's parsers keep once for a process.

Otherwise the model that was built last would decide whether every gpt-oss model parses tool calls,
and would be the `model_name` in every count of tool parser calls. There is no hook for either.
"""

from contextvars import ContextVar
from typing import Any

from vllm.parser import HarmonyParser, ParserManager, metrics

_compose_parser = ParserManager._compose_parser
_HARMONYS_SETTINGS = "reasoning_parser_cls", "tool_parser_cls", "tool_strict_level"

requested_model: ContextVar[str] = ContextVar("requested_model", default="")


def keep_harmony_parsers_apart() -> None:
    ParserManager._compose_parser = staticmethod(_compose_a_class_of_its_own)


def count_by_requested_model() -> None:
    """Call this after `init_app_state`, which sets the label."""
    metrics._model_name = _RequestedModel()


def _compose_a_class_of_its_own(**options: Any) -> Any:
    if (parser := _compose_parser(**options)) is not HarmonyParser:
        return parser
    settings = {name: getattr(parser, name) for name in _HARMONYS_SETTINGS}
    return type(parser.__name__, (parser,), settings)


class _RequestedModel:
    """Prometheus calls `str` on a label's value at each count."""

    def __str__(self) -> str:
        return requested_model.get()
