"""How long a step takes on a pretended GPU. docs/internals/rehearsal.md gives the sources."""

from collections import Counter
from typing import NamedTuple

from vllm.config import CUDAGraphMode
from vllm.v1.kv_cache_interface import MambaSpec

from deployments.settings.model_shape import ModelShape
from tests.rehearsal import memory
from thinkserve.bench.common.step_times import step_seconds


class Peaks(NamedTuple):
    bytes_per_s: float
    flops: float
    """For dense 16-bit products."""


PUBLISHED = {
    "A100": Peaks(2.039e12, 312e12),
    "H100": Peaks(3.35e12, 989e12),
    "H200": Peaks(4.8e12, 989e12),
}


class Assumptions(NamedTuple):
    """Costs that we have not measured."""

    bandwidth_share: float
    """How much of the published memory bandwidth the kernels reach."""
    flops_share: float
    step_s: float
    """Sampling, and whatever else every step pays."""
    piecewise_layer_s: float
    """The CPU's time to launch one layer on piecewise graphs."""
    eager_layer_s: float
    """The same with no graph, for each microbatch."""
    link_bytes_per_s: float
    """What a GPU can send in the experts' all-to-all."""
    kv_bytes_per_s: float
    """What a GPU can read of another's KV cache."""


ASSUMED = {
    "low": Assumptions(0.85, 0.6, 0.001, 0.0001, 0.0003, 150e9, 40e9),
    "high": Assumptions(0.6, 0.35, 0.003, 0.0003, 0.001, 40e9, 10e9),
}

_ALL_TO_ALL_BYTES = 3
"""For each value of a token's hidden state: it goes to an expert in 8 bits, and returns in 16."""


def step_timer(config, kind, timing, long_prompts=False):
    """The function from a rank's batch and its agreed descriptor to the step's seconds.

    With `long_prompts` it counts the arithmetic of their attention, which short ones lack.
    """
    if timing == "fitted":
        return _fitted
    if kind not in PUBLISHED:
        raise ValueError(f"timing={timing} needs one of {', '.join(PUBLISHED)}, not {kind}.")
    roofline = LongPromptRoofline if long_prompts else Roofline
    return roofline(config, PUBLISHED[kind], ASSUMED[timing]).seconds


def kv_bytes_per_s(timing):
    return ASSUMED["low" if timing == "fitted" else timing].kv_bytes_per_s


def _fitted(batch, descriptor):
    return step_seconds(len(batch.sizes) - len(batch.prefills), sum(batch.prefills.values()))


class Roofline:
    """A step takes as long as the slower of the GPU's work and the CPU's launching of it."""

    def __init__(self, config, peaks, assumed):
        model, parallel = config.model_config, config.parallel_config
        shape = ModelShape.of(model.hf_text_config)
        self._assumed = assumed
        self._shape, self._ranks = shape, parallel.data_parallel_size
        self._layers = model.get_num_layers(parallel)
        self._bytes_per_s = peaks.bytes_per_s * assumed.bandwidth_share
        weight_bytes = (shape.quantized_bits or 8 * model.dtype.itemsize) / 8
        self._read_weight_s = weight_bytes / parallel.world_size / self._bytes_per_s
        self._use_weight_s = 2 / parallel.world_size / (peaks.flops * assumed.flops_share)

        chosen = model.hf_text_config.num_experts_per_tok if shape.experts else 0
        self._chosen_share = chosen / (shape.experts or 1)
        sent = self._layers * chosen * model.get_hidden_size() * _ALL_TO_ALL_BYTES
        self._send_token_s = sent / assumed.link_bytes_per_s if self._ranks > 1 else 0

        self._state_bytes, self._token_bytes_by_window = 0, Counter()
        for layer in memory.kv_cache_layers(config).values():
            if isinstance(layer.spec, MambaSpec):
                self._state_bytes += 2 * layer.spec.page_size_bytes  # It is read, and written.
            else:
                window = memory.window_of(layer)
                token_bytes = layer.spec.page_size_bytes // layer.spec.block_size
                self._token_bytes_by_window[window] += token_bytes

    def seconds(self, batch, descriptor):
        parts, tokens = descriptor.num_ubatches, descriptor.num_tokens
        work = parts * self._products_s(tokens / parts) + self._attention_s(batch)
        sending = tokens * self._send_token_s
        on_gpu = max(work, sending) if parts > 1 else work + sending
        return self._assumed.step_s + max(on_gpu, self._launch_s(descriptor))

    def _products_s(self, tokens):
        """One microbatch reads each weight that any of its tokens needs, on any rank."""
        shape = self._shape
        touched = 1 - (1 - self._chosen_share) ** (tokens * self._ranks)
        read = shape.replicated_parameters + touched * shape.expert_parameters / self._ranks
        used = shape.replicated_parameters + self._chosen_share * shape.expert_parameters
        return max(read * self._read_weight_s, tokens * used * self._use_weight_s)

    def _attention_s(self, batch):
        return self._kv_bytes(batch) / self._bytes_per_s

    def _kv_bytes(self, batch):
        total = self._state_bytes * len(batch.contexts)
        for window, token_bytes in self._token_bytes_by_window.items():
            reach = (min(each, window) for each in batch.contexts) if window else batch.contexts
            total += token_bytes * sum(reach)
        return total

    def _launch_s(self, descriptor):
        layer_s = {
            CUDAGraphMode.FULL: 0,
            CUDAGraphMode.PIECEWISE: self._assumed.piecewise_layer_s,
            CUDAGraphMode.NONE: self._assumed.eager_layer_s,
        }[descriptor.cg_mode]
        return layer_s * self._layers * descriptor.num_ubatches


class LongPromptRoofline(Roofline):
    """Each prompt token is multiplied by all keys and values before it, whatever the window."""

    def __init__(self, config, peaks, assumed):
        super().__init__(config, peaks, assumed)
        model, text = config.model_config, config.model_config.hf_text_config
        width = 2 * model.get_head_size()
        if model.use_mla:
            width = text.qk_nope_head_dim + text.qk_rope_head_dim + text.v_head_dim
        heads = self._layers * model.get_num_attention_heads(config.parallel_config)
        self._pair_s = 2 * heads * width / (peaks.flops * assumed.flops_share)

    def _attention_s(self, batch):
        chunks = zip(batch.sizes, batch.contexts, strict=True) if batch.prefills else ()
        pairs = sum(size * (context - size / 2) for size, context in chunks if size > 1)
        return super()._attention_s(batch) + pairs * self._pair_s
