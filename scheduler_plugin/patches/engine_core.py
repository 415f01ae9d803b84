"""Add the methods to `EngineCore` through which clients reach the scheduler.

vLLM runs any `EngineCore` method that a client names, between steps, but has no hook to add one.
"""

from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from scheduler_plugin.client import (
    ADD_ADAPTER_METHOD,
    NOT_INSTALLED,
    RELEASE_METHOD,
    RELEASE_PREFILL_METHOD,
    STEPS_METHOD,
    UTILITY_METHOD,
)
from scheduler_plugin.config import ReconfigureError, SchedulerReconfigure
from ubatch import pins


def add_utility_methods() -> None:
    pins.require_vllm()
    setattr(EngineCore, UTILITY_METHOD, _answer_client)
    setattr(EngineCore, STEPS_METHOD, _take_steps)
    setattr(EngineCore, RELEASE_METHOD, _release_media)
    setattr(EngineCore, RELEASE_PREFILL_METHOD, _release_prefill)
    setattr(EngineCore, ADD_ADAPTER_METHOD, _add_adapter)


def _answer_client(
    core: EngineCore, change: dict[str, Any] | None = None, version: int | None = None
) -> dict[str, Any]:
    """Apply `change`, if there is one, and return the scheduler's status.

    A refusal is returned and not raised, because vLLM would keep only an exception's text.
    """
    scheduler = core.scheduler
    if not hasattr(scheduler, "live_status"):
        raise RuntimeError(NOT_INSTALLED)
    if change is not None:
        try:
            scheduler.reconfigure(SchedulerReconfigure.model_validate(change), version)
        except ReconfigureError as refusal:
            return {"refused": refusal.args}
    return {"status": scheduler.live_status().model_dump(mode="json")}


def _release_media(core: EngineCore, key: bytes) -> None:
    core.scheduler.held_media.release(key)


def _release_prefill(core: EngineCore, request_id: str) -> None:
    core.scheduler.release_prefill(request_id)


def _add_adapter(core: EngineCore, request: LoRARequest) -> str:
    """Returns why it failed, if it did.

    No worker may raise: the executor would leave the other workers' replies unread, and take them
    for those of later calls. A worker also keeps an adapter that it failed to put on its GPU.
    """
    failure = next(filter(None, core.model_executor.collective_rpc(_try_add, args=(request,))), "")
    if failure:
        core.model_executor.remove_lora(request.lora_int_id)
    return failure


def _try_add(worker: Any, request: LoRARequest) -> str:
    try:
        worker.add_lora(request)
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


def _take_steps(
    core: EngineCore, max_age_s: float, background_slots: int | None
) -> tuple[list[Any], list[Any], list[str]]:
    scheduler = core.scheduler
    scheduler.limit_background(background_slots)
    queued = [id_ for id_, each in scheduler.requests.items() if not each.num_computed_tokens]
    log = scheduler.step_log
    return list(map(tuple, log.take(max_age_s))), list(map(tuple, log.pauses())), queued
