"""Refuses what this platform cannot do: settings fail at start-up, and requests get a 400."""

from collections.abc import Iterator

from vllm import SamplingParams
from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.cpu import logits_processors as sampler_limits

from cpu_platform.patches.latent_attention import ARCHITECTURES

# vLLM resolves `auto` to `allgather_reducescatter`. With either, we use our own gloo all-to-all.
_ALL_TO_ALL_DEFAULTS = ("auto", "allgather_reducescatter")


def refusal(*features: str) -> ValueError:
    return ValueError(f"Without a GPU, thinkserve does not support: {'; '.join(features)}.")


def refuse_unsupported_settings(config: VllmConfig) -> None:
    """vLLM adds its own refusals, such as speculative decoding and prompt embeddings."""
    features = [*_unsupported_engine_settings(config), *_unsupported_sharding(config)]
    if config.model_config is not None:
        features += _unsupported_model_features(config.model_config)
    if features:
        raise refusal(*features)


def _unsupported_engine_settings(config: VllmConfig) -> Iterator[str]:
    parallel, offload = config.parallel_config, config.offload_config
    transfer = config.kv_transfer_config
    is_moe = config.model_config is not None and config.model_config.is_moe
    for name, value, supported in [
        ("all2all_backend", parallel.all2all_backend, _ALL_TO_ALL_DEFAULTS),
        ("enable_elastic_ep", parallel.enable_elastic_ep, [False]),
        ("enable_fault_tolerance", parallel.enable_fault_tolerance, [False]),
        ("kv_connector", transfer and transfer.kv_connector, [None, "NixlConnector"]),
        ("kv_cache_dtype", config.cache_config.cache_dtype, ["auto"]),
        ("attention_backend", config.attention_config.backend, [None]),
        ("moe_backend", config.kernel_config.moe_backend, ["auto"]),
        ("cpu_offload_gb", offload.uva.cpu_offload_gb, [0]),
        ("offload_group_size", offload.prefetch.offload_group_size, [0]),
        ("compilation_config.mode", config.compilation_config.mode, [None, CompilationMode.NONE]),
    ]:
        if value not in supported:
            yield f"{name}={getattr(value, 'name', value)}"
    for name, value in [
        ("enable_lora on an MoE model", config.lora_config if is_moe else None),
        ("kv_offloading_size", config.cache_config.kv_offloading_size),
        ("weight_transfer_config", config.weight_transfer_config),
    ]:
        if value is not None:
            yield name


def _unsupported_sharding(config: VllmConfig) -> Iterator[str]:
    """A rank of several workers must be alone in its group: our all-to-all cannot join shards."""
    parallel = config.parallel_config
    sizes = ("tensor_parallel_size", "pipeline_parallel_size")
    if not (size := next((name for name in sizes if getattr(parallel, name) > 1), None)):
        return
    executor = parallel.distributed_executor_backend
    for setting, present in [
        (f"data_parallel_size={parallel.data_parallel_size}", parallel.data_parallel_size > 1),
        ("enable_expert_parallel", parallel.enable_expert_parallel),
        ("enable_dbo", parallel.enable_dbo),
        (f"ubatch_size={parallel.ubatch_size}", parallel.ubatch_size > 1),
        (f"distributed_executor_backend={executor}", executor != "mp"),
    ]:
        if present:
            yield f"{size}={getattr(parallel, size)} with {setting}"


def _unsupported_model_features(model: ModelConfig) -> Iterator[str]:
    if model.quantization:
        yield f"quantization={model.quantization}"
    if model.runner_type != "generate":
        yield f"runner={model.runner_type}"
    if model.enable_sleep_mode:
        yield "enable_sleep_mode"
    other_latent_attention = model.use_mla and model.architecture not in ARCHITECTURES
    for feature, present in [
        ("latent attention other than DeepSeek-V2's or V3's", other_latent_attention),
        ("sparse attention", hasattr(model.hf_text_config, "index_topk")),
        ("state-space or linear attention layers", model.is_hybrid or model.is_attention_free),
        ("an encoder", model.is_encoder_decoder),
        ("multimodal positions", model.uses_mrope),
        ("image or audio inputs (try language_model_only)", model.supports_multimodal_inputs),
    ]:
        if present:
            yield f"model={model.model}, which has {feature}"


def refuse_unsupported_request(params: SamplingParams) -> None:
    """The sampler's tables have fixed widths; overflowing one would kill the engine."""
    # The model's own end tokens join the request's later, so leave room for them.
    max_stop_tokens = sampler_limits.MAX_NUM_STOP_TOKEN_IDS // 2
    for name, entries, limit in [
        ("logit_bias", params.logit_bias, sampler_limits.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("allowed_token_ids", params.allowed_token_ids, sampler_limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("stop_token_ids", params.min_tokens and params.stop_token_ids, max_stop_tokens),
    ]:
        if entries and len(entries) > limit:
            raise VLLMValidationError(
                f"{name} has {len(entries)} entries; without a GPU the limit is {limit}.",
                parameter=name,
            )
