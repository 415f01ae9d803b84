"""Get the vLLM config from which a model's app is built."""

import asyncio

from ray.exceptions import RayActorError
from vllm.config import VllmConfig

from cluster.services import ControllerService
from cluster.transport.handle import Handle
from deployments.engine.kept_config import restored
from deployments.gateway.catalog import Model

_RETRY_S = 1


async def config_of(model: Model, controller: Handle[ControllerService]) -> VllmConfig:
    """From an engine, or for a model that is asleep, as the Controller has kept it."""
    pool = model.ranks.decode
    while model.spec.may_sleep and not pool.can_generate:
        try:
            kept = await controller.call(
                ControllerService.kept_config, model.name, pool.config_hash
            )
        except RayActorError:
            await asyncio.sleep(_RETRY_S)
            continue
        if kept:
            return restored(kept.pickled, kept.hf_token)
        break
    model.lacks_config.set()
    return await pool.vllm_config()
