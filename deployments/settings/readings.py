"""Remember in the cluster what the builder read of each model under `models`.

A redeploy plans every model again. If one can no longer be read, leaving it out would stop its
engines, and a guess could restart them. What was read for the same options gives the same plan.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import ray
from pydantic import TypeAdapter

from deployments.adaptive.startup.thinking import Thinking
from deployments.gateway.spec import SERVER_OPTIONS
from deployments.patches.kv_store import BlockingKvStore
from deployments.settings.model_shape import ModelShape
from deployments.versions import version_of

_TIMEOUT_S = 10


class Reading(NamedTuple):
    """All that a plan takes from a model's files."""

    shape: ModelShape | None
    thinking: Thinking


_READING = TypeAdapter(Reading)


def key_of(options: dict[str, Any], wants_early_exit: bool) -> str | None:
    """None before this process has joined a cluster, as there is then nowhere to keep it."""
    own = {name: value for name, value in options.items() if name not in SERVER_OPTIONS}
    return version_of(own, wants_early_exit) if ray.is_initialized() else None


def recall(key: str) -> Reading | None:
    with suppress(ConnectionError):
        if stored := _store().get(key):
            return _READING.validate_json(stored)
    return None


def remember(key: str, reading: Reading) -> None:
    with suppress(ConnectionError):  # It is only a fallback, and no reason to refuse a deploy.
        _store().put(key, _READING.dump_json(reading))


def _store() -> BlockingKvStore:
    return BlockingKvStore("reading/", _TIMEOUT_S)
