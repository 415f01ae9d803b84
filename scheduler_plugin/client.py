"""Read and change the schedulers of a running engine, from the process that owns it.

vLLM's utility calls have no timeout, and a core answers only between steps. Where a stalled core
must not stall the caller, wrap the call in `asyncio.timeout`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scheduler_plugin.config import (
    LiveConfig,
    ReconfigureError,
    SchedulerReconfigure,
    SchedulerStatus,
)
from scheduler_plugin.step_log import Pause, Step

UTILITY_METHOD = "live_scheduler_call"
STEPS_METHOD = "live_scheduler_steps"
RELEASE_METHOD = "live_scheduler_release_media"
RELEASE_PREFILL_METHOD = "live_scheduler_release_prefill"
ADD_ADAPTER_METHOD = "add_lora_on_all_workers_or_none"
NOT_INSTALLED = (
    "This engine does not run the live scheduler. "
    "Start it with scheduler_cls='scheduler_plugin.LiveScheduler'."
)

Change = SchedulerReconfigure | LiveConfig


def reconfigure(engine: Any, change: Change, version: int | None = None) -> Any:
    """Apply `change` to every core of an offline `LLM` or an `AsyncLLM`, between two steps.

    Returns one `SchedulerStatus` per core; for an `AsyncLLM` or its core client, await the result.
    An invalid change raises `ReconfigureError` and changes nothing.

    Without `version`, each core counts its version up by one. With it, a core that holds a higher
    version ignores the change, and any other applies it and takes that version.
    """
    return _call(engine, *_encode(change, version))


def read_status(engine: Any) -> Any:
    """One `SchedulerStatus` for each core of an `LLM`; for an `AsyncLLM`, await the result."""
    return _call(engine)


async def take_steps(
    client: Any, max_age_s: float, background_slots: int | None = None
) -> tuple[list[Step], list[Pause], list[str]]:
    """One core's steps that no call has taken yet, its paused streams, and its queue's ids.

    For the next few seconds, the core then runs at most `background_slots` background requests.
    """
    call = client.call_utility_async(STEPS_METHOD, max_age_s, background_slots)
    steps, pauses, queued = await call
    return [Step(*step) for step in steps], [Pause(*pause) for pause in pauses], queued


async def release_media(client: Any, key: bytes) -> None:
    """Tell one core that no later request will ask for the media that it holds under `key`."""
    await client.call_utility_async(RELEASE_METHOD, key)


async def release_prefill(client: Any, request_id: str) -> None:
    """Tell one core that nobody is going to read the blocks that it holds for a request."""
    await client.call_utility_async(RELEASE_PREFILL_METHOD, request_id)


async def add_adapter(client: Any, request: Any) -> None:
    """As `client.add_lora_async(request)`, but a failure leaves the core as it was."""
    if failure := await client.call_utility_async(ADD_ADAPTER_METHOD, request):
        raise RuntimeError(failure)


def _call(engine: Any, *args: Any) -> Any:
    if not hasattr(engine, "llm_engine"):
        return _call_async(engine, *args)
    client = engine.llm_engine.engine_core
    with _explaining_missing_plugin():
        if hasattr(client, "call_utility"):
            return [_decode(client.call_utility(UTILITY_METHOD, *args))]
        # With VLLM_ENABLE_V1_MULTIPROCESSING=0 the core lives in this process.
        return [_decode(getattr(client.engine_core, UTILITY_METHOD)(*args))]


async def _call_async(engine: Any, *args: Any) -> list[SchedulerStatus]:
    client = getattr(engine, "engine_core", engine)
    if not hasattr(client, "call_utility_all_async"):
        raise TypeError(f"Expected an AsyncLLM or its engine client, not {type(engine).__name__}")
    with _explaining_missing_plugin():
        replies = await client.call_utility_all_async(UTILITY_METHOD, *args)
    return [_decode(reply) for reply in replies]


def _encode(change: Change, version: int | None) -> tuple[dict[str, Any], int | None]:
    if not isinstance(change, SchedulerReconfigure | LiveConfig):
        raise TypeError(f"change must be a SchedulerReconfigure, not {type(change).__name__}")
    if version is not None and (type(version) is not int or version < 0):
        raise ValueError(f"version must be an integer of 0 or more, not {version!r}")
    return change.model_dump(exclude_none=True), version


def _decode(reply: dict[str, Any]) -> SchedulerStatus:
    if "refused" in reply:
        raise ReconfigureError(*reply["refused"])
    return SchedulerStatus.model_validate(reply["status"])


@contextmanager
def _explaining_missing_plugin() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # vLLM turns every failure in the core into a bare Exception.
        if f"no attribute '{UTILITY_METHOD}'" in str(error):
            raise RuntimeError(NOT_INSTALLED) from error
        raise
