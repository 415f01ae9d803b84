"""Start-up checks on the GPU host. They run before any weights load."""

import importlib
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.utils import compute_skip_topk_layers
from vllm.platforms import current_platform

from ubatch.config import NEVER, refuse
from ubatch.gpu import deepep_limits
from ubatch.gpu.config import (
    LOW_LATENCY_BUDGET,
    expert_parallel_gpus,
    option_problems,
    prefills_never_split,
    uses_deep_ep,
)
from ubatch.gpu.deepep_limits import HOPPER

logger = init_logger(f"vllm.{__name__}")  # vLLM prints only the loggers under its own name.


def check(vllm_config: VllmConfig) -> None:
    """Raise a ValueError that gives the fixes if this host cannot run this configuration."""
    refuse(config_problems(vllm_config))


def config_problems(vllm_config: VllmConfig) -> Iterator[str]:
    parallel, sizes = vllm_config.parallel_config, vllm_config.scheduler_config
    # The scheduler plugin has added these tokens to the budget that the user asked for.
    for_probes = sizes.probe_room.tokens if hasattr(sizes, "probe_room") else 0
    yield from _settings_problems(vllm_config, sizes.max_num_batched_tokens - for_probes)
    if parallel.use_ubatching:
        yield from _microbatch_problems(vllm_config)
    if parallel.enable_expert_parallel and parallel.data_parallel_size > 1:
        yield from host_problems(parallel.all2all_backend)
    if uses_deep_ep(parallel) and parallel.all2all_backend == deepep_limits.LOW_LATENCY:
        gpus = expert_parallel_gpus(parallel)
        yield from deepep_limits.budget_problems(gpus, sizes.max_num_batched_tokens, for_probes)


def host_problems(backend: str) -> Iterator[str]:
    """Why this host cannot run the all-to-all `backend`, if that is one of DeepEP's."""
    if not backend.startswith("deepep"):
        return
    capability = current_platform.get_device_capability()
    if capability is not None and tuple(capability) < HOPPER:
        yield from deepep_limits.gpu_problems(current_platform.get_device_name(), tuple(capability))
        return  # Installing DeepEP would not help.
    try:
        importlib.import_module("deep_ep")
    except Exception as error:  # A broken build raises more than ImportError.
        yield (
            f"The DeepEP backends need deep_ep, which does not import: {error}. Use the "
            "vllm/vllm-openai image, which has it, or build it with "
            "tools/ep_kernels/install_python_libraries.sh from vLLM's repository. "
            "Do not install deep-ep from PyPI: it is not known to be DeepSeek's."
        )


def _settings_problems(vllm_config: VllmConfig, budget: int) -> Iterator[str]:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    # vLLM's default budget on the low-latency backend is below the prefill threshold. That gets a
    # warning and not an error, because decode steps still split.
    default = max(LOW_LATENCY_BUDGET, vllm_config.scheduler_config.max_num_seqs)
    is_default = parallel.use_batched_dp_moe and LOW_LATENCY_BUDGET <= budget <= default
    options = vars(parallel) | {
        "moe_backend": vllm_config.kernel_config.moe_backend,
        "max_num_batched_tokens": None if is_default else budget,
    }
    redundant = parallel.eplb_config.num_redundant_experts
    yield from option_problems(options, model.get_num_experts() + redundant)
    threshold = parallel.dbo_prefill_token_threshold
    if parallel.use_ubatching and is_default and budget < threshold < NEVER:
        logger.warning_once(prefills_never_split(budget, threshold, parallel.all2all_backend))


def _microbatch_problems(vllm_config: VllmConfig) -> Iterator[str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if parallel.data_parallel_size > 1 and compute_skip_topk_layers(model.hf_text_config):
        yield (
            f"{model.model} passes sparse-attention indices from layer to layer in one buffer, "
            "which microbatches would overwrite. Drop --ubatch-size and --enable-dbo."
        )
    if current_platform.is_rocm() and not parallel.enable_dbo:
        yield "vLLM's ROCm workarounds need --enable-dbo in place of --ubatch-size."
