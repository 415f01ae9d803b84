"""A model's weights, and the part of them that vLLM puts on each GPU.

transformers builds the model on torch's meta device, which gives every tensor's name and shape
and allocates nothing.
"""

import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import torch
import transformers
from vllm.config import ModelConfig, ParallelConfig
from vllm.distributed.utils import get_pp_indices

from deployments.settings.model_shape import ModelShape
from deployments.settings.sizing.quantization import Quantization

_LAYER = re.compile(r"\b(?:layers|h|blocks)\.(\d+)\.")
_ROUTER = re.compile(r"\b(gate|router|shared_expert_gate)\.")
_LATENT_INPUT = re.compile(r"\b(q_a_proj|kv_a_proj_with_mqa|indexer)\.")
_ENCODER = re.compile(r"visual|vision|audio")


class Split(Enum):
    """How the GPUs of a group share a tensor."""

    NONE = auto()
    TENSOR = auto()
    KV_HEADS = auto()
    SHARED_EXPERT = auto()
    EXPERT = auto()


@dataclass(frozen=True)
class Weights:
    parameters: int
    stored: dict[tuple[int, Split], float]
    """The checkpoint's bytes, by layer and by how they are split."""
    derived: dict[tuple[int, Split], float]
    """The same for what vLLM computes from the checkpoint and keeps beside it."""
    is_rough: bool = False
    """Whether this is only `ModelShape`'s lower bound, as transformers cannot build the model."""

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Raises a `ValueError` if the size of a quantized weight is unknown."""
        quantization = _quantization(model)
        if (tensors := _tensors(model.hf_config)) is None:
            return cls._roughly(model, quantization)
        last = model.get_total_num_hidden_layers() - 1
        stored: Any = Counter()
        derived: Any = Counter()
        for name, tensor in tensors.items():
            found = None if _ENCODER.search(name) else _LAYER.search(name)
            layer = min(int(found[1]), last) if found else last if "lm_head" in name else 0
            is_linear = found and tensor.dim() > 1 and not re.search("conv|bias", name)
            size: float = model.dtype.itemsize
            if quantization and is_linear and quantization.covers(name):
                size = size if _ROUTER.search(name) else quantization.bits / 8
            stored[layer, _split_of(name, tensor.dim())] += tensor.numel() * size
            if "kv_b_proj" in name and model.use_mla and size < model.dtype.itemsize:
                # Latent attention decodes with an unquantized copy of this matrix.
                derived[layer, Split.TENSOR] += tensor.numel() * model.dtype.itemsize
        return cls(sum(each.numel() for each in tensors.values()), dict(stored), dict(derived))

    @classmethod
    def _roughly(cls, model: ModelConfig, quantization: Quantization | None) -> Self:
        shape, layers = ModelShape.of(model.hf_text_config), model.get_total_num_hidden_layers()
        size = quantization.bits / 8 if quantization else model.dtype.itemsize
        counts = {Split.TENSOR: shape.replicated_parameters, Split.EXPERT: shape.expert_parameters}
        stored = {(i, how): counts[how] * size / layers for i in range(layers) for how in counts}
        return cls(sum(counts.values()), stored, {}, is_rough=True)

    @property
    def checkpoint_bytes(self) -> float:
        return sum(self.stored.values())

    def on_a_gpu(
        self, model: ModelConfig, parallel: ParallelConfig, stage: int = 0, spare_experts: int = 0
    ) -> float:
        """The bytes on the fullest GPU of a pipeline stage. Load balancing adds `spare_experts`."""
        tensor, experts = parallel.tensor_parallel_size, model.get_num_experts()
        gpus = tensor * parallel.data_parallel_size * parallel.prefill_context_parallel_size
        by_expert = parallel.enable_expert_parallel and experts
        # Such ranks divide their tokens among their GPUs, so each GPU needs the shared experts.
        divides_tokens = by_expert and parallel.data_parallel_size > 1
        shares = {
            Split.NONE: 1,
            Split.TENSOR: 1 / tensor,
            Split.KV_HEADS: 1 / min(tensor, max(1, model.get_total_num_kv_heads())),
            Split.SHARED_EXPERT: 1 if divides_tokens else 1 / tensor,
            # Without expert parallelism, vLLM still slices each expert across the whole group.
            Split.EXPERT: -(-(experts + spare_experts) // gpus) / experts
            if by_expert
            else 1 / gpus,
        }
        layers = layers_of_stage(model, parallel, stage)
        held = [*self.stored.items(), *self.derived.items()]
        total = sum(size * shares[how] for (layer, how), size in held if layer in layers)
        is_tied = getattr(model.hf_config, "tie_word_embeddings", False)
        if is_tied and 0 < stage == parallel.pipeline_parallel_size - 1:  # It needs its own copy.
            total += (
                model.get_vocab_size() * model.get_hidden_size() * model.dtype.itemsize / tensor
            )
        return total


def layers_of_stage(model: ModelConfig, parallel: ParallelConfig, stage: int) -> range:
    layers = model.get_total_num_hidden_layers()
    return range(*get_pp_indices(layers, stage, parallel.pipeline_parallel_size))


def _quantization(model: ModelConfig) -> Quantization | None:
    stated = model.model_arch_config.quantization_config
    if not (stated or model.quantization):
        return None
    return Quantization.of(stated or {"quant_method": model.quantization})


def _tensors(config: Any) -> dict[str, torch.Tensor] | None:
    """Only transformers' own classes are used, so no code of the model's repository runs here."""
    try:
        model_class = getattr(transformers, config.architectures[0])
        values = {k: v for k, v in config.to_dict().items() if k != "quantization_config"}
        with torch.device("meta"):
            return dict(model_class(model_class.config_class.from_dict(values)).named_parameters())
    except Exception:  # It lacks the architecture, or reads this config in another way than vLLM.
        return None


def _split_of(name: str, dimensions: int) -> Split:
    if dimensions < 2 or _ROUTER.search(name) or _LATENT_INPUT.search(name):
        return Split.NONE
    if "shared_expert" in name or "shared_mlp" in name:
        return Split.SHARED_EXPERT
    if "experts." in name or "block_sparse_moe." in name:
        return Split.EXPERT
    return Split.KV_HEADS if re.search(r"\b[kv]_proj\.", name) else Split.TENSOR
