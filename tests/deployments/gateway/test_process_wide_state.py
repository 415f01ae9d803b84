"""What vLLM keeps once for a process must be right for each of a Gateway's models."""

import sys

from vllm import envs

from tests.deployments.gateway.several import several_models


async def test_a_model_that_starts_after_its_gateway_processes_steps_whole(monkeypatch):
    monkeypatch.delenv("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", raising=False)
    async with several_models() as rig:
        envs.enable_envs_cache()  # As a Gateway does once it is up.
        try:
            rig.deploy(late={})
            await rig.start_engine("late")
            assert sys.maxsize == envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
        finally:
            envs.disable_envs_cache()
