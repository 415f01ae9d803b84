"""vLLM caches tokenizers by name for the life of its process, which serves one model.

A Gateway outlives its models. It would keep hundreds of megabytes for each one that it has served,
and give an old tokenizer to a new checkpoint at the same path.
"""

from vllm.tokenizers.registry import cached_get_tokenizer
from vllm.transformers_utils.processor import cached_get_processor
from vllm.utils.func_utils import _supports_kw


def forget_tokenizers() -> None:
    """The models that are being served hold their own."""
    cached_get_tokenizer.cache_clear()
    cached_get_processor.cache_clear()
    _supports_kw.cache_clear()  # Its keys are closures over each model's pool of tokenizers.
