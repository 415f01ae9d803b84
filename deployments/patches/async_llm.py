"""Give `AsyncLLM` our core client, stat logger, renderer, output collector and processed inputs.

It builds the first four itself, and processes a rendered prompt on the event loop. vLLM has no
hook for any of them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from vllm.v1.engine import EngineCoreRequest, async_llm
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import RequestOutputCollector

_PROCESSED = "engine_request"


def building_with(core_client: Any, stat_logger: Any, renderer: Any) -> AbstractContextManager[Any]:
    """An `AsyncLLM` that is constructed in this block gets these in place of its own."""
    return patch.multiple(
        async_llm,
        EngineCoreClient=SimpleNamespace(make_async_mp_client=lambda **_: core_client),
        StatLoggerManager=lambda **_: stat_logger,
        renderer_from_config=lambda _: renderer,
    )


def collect_outputs_with(collector: type[RequestOutputCollector]) -> None:
    async_llm.RequestOutputCollector = collector


def take_over_processing(processor: InputProcessor) -> Callable[..., EngineCoreRequest]:
    """Return vLLM's `process_inputs`. From now on, each prompt must come from `processed`."""
    process_inputs = processor.process_inputs
    processor.process_inputs = lambda _, prompt, *__, **___: prompt[_PROCESSED]
    return process_inputs


def processed(prompt: dict[str, Any], request: EngineCoreRequest) -> dict[str, Any]:
    """`prompt`, carrying the `request` that was made of it."""
    return {**prompt, _PROCESSED: request}
