"""Have the copies of a tokenizer share its vocabulary and merges, which never change.

vLLM gives each thread a deep copy, as truncation is state. That writes the tokenizer as JSON and
parses it again, which takes some 100 MB and holds the GIL, and so every stream, for about a second.
"""

from typing import Any

from tokenizers import Tokenizer


def share_vocabularies() -> None:
    Tokenizer.__deepcopy__ = _copy_with_the_same_model  # type: ignore[attr-defined]


def _copy_with_the_same_model(original: Tokenizer, _memo: dict[int, Any]) -> Tokenizer:
    copy = Tokenizer(original.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, part, getattr(original, part))
    # In the order of their ids, as when a tokenizer is read from its file.
    copy.add_tokens([token for _, token in sorted(original.get_added_tokens_decoder().items())])
    copy.encode_special_tokens = original.encode_special_tokens
    if original.truncation:
        copy.enable_truncation(**original.truncation)
    if original.padding:
        copy.enable_padding(**original.padding)
    return copy
