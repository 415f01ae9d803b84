"""Start-up checks on the GPU host. They run before any weights load."""

import importlib

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.utils import compute_skip_topk_layers
from vllm.platforms import current_platform

from ubatch.config import Microbatching
from ubatch.gpu.config import LOW_LATENCY_BUDGET, check_options, prefills_never_split

logger = init_logger(f"vllm.{__name__}")  # vLLM prints only the loggers under its own name.

HOPPER = (9, 0)


def check(vllm_config: VllmConfig) -> None:
    """Raise a ValueError that gives the fix if this host cannot run this configuration."""
    parallel = vllm_config.parallel_config
    if parallel.use_ubatching:
        _check_settings(vllm_config)
        _check_model(vllm_config)
        if current_platform.is_rocm() and not parallel.enable_dbo:
            raise ValueError("vLLM's ROCm workarounds need --enable-dbo in place of --ubatch-size.")
    has_all_to_all = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    if has_all_to_all and parallel.all2all_backend.startswith("deepep"):
        _check_gpu()  # First, as installing DeepEP would not help on an old one.
        _check_deep_ep()


def _check_settings(vllm_config: VllmConfig) -> None:
    parallel = vllm_config.parallel_config
    budget = vllm_config.scheduler_config.max_num_batched_tokens
    threshold = Microbatching.from_vllm_config(vllm_config).dbo_prefill_token_threshold
    # vLLM's own choice for low latency is not a mistake to refuse: decode steps still split.
    # It grows to hold every slot where some are added for probes.
    default = max(LOW_LATENCY_BUDGET, vllm_config.scheduler_config.max_num_seqs)
    is_default = parallel.use_batched_dp_moe and budget == default
    check_options(
        {
            **vars(parallel),
            "moe_backend": vllm_config.kernel_config.moe_backend,
            "max_num_batched_tokens": None if is_default else budget,
        }
    )
    if budget < threshold:
        logger.warning_once(prefills_never_split(budget, threshold))


def _check_model(vllm_config: VllmConfig) -> None:
    model = vllm_config.model_config
    overlaps_layers = vllm_config.parallel_config.data_parallel_size > 1
    if overlaps_layers and compute_skip_topk_layers(model.hf_text_config):
        raise ValueError(
            f"{model.model} passes sparse-attention indices from layer to layer in one buffer, "
            "which microbatches would overwrite. Drop --ubatch-size and --enable-dbo."
        )


def _check_gpu() -> None:
    capability = current_platform.get_device_capability()
    if capability is not None and tuple(capability) < HOPPER:
        raise ValueError(
            f"DeepEP needs a Hopper GPU or later (compute capability 9.0), and "
            f"{current_platform.get_device_name()} has {capability.as_version_str()}. On this GPU, "
            "drop --all2all-backend, --ubatch-size and --enable-dbo."
        )


def _check_deep_ep() -> None:
    try:
        importlib.import_module("deep_ep")
    except Exception as error:  # A broken build raises more than ImportError.
        raise ValueError(
            f"The DeepEP backends need deep_ep, which does not import: {error}. Use the "
            "vllm/vllm-openai image, which has it, or build it with "
            "tools/ep_kernels/install_python_libraries.sh from vLLM's repository. "
            "Do not install deep-ep from PyPI: it is not known to be DeepSeek's."
        ) from error
