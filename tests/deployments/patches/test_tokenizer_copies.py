import copy

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, processors

from deployments.patches import tokenizer_copies
from tests.support.models import tiny_dense


@pytest.fixture(params=["plain", "with every option"])
def original(request):
    tokenizer_copies.share_vocabularies()
    tokenizer = Tokenizer.from_file(f"{tiny_dense()}/tokenizer.json")
    if request.param != "plain":
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
        tokenizer.add_tokens([AddedToken("<late>", lstrip=True, normalized=False), "word"])
        tokenizer.add_special_tokens(["<special>"])
        tokenizer.enable_truncation(9, direction="left")
        tokenizer.enable_padding(length=12)
        tokenizer.encode_special_tokens = True
    return tokenizer


def test_a_copy_has_all_that_the_original_has(original):
    copied, text = copy.deepcopy(original), "A word <late><special> <think>é"
    assert copied.to_str() == original.to_str()
    assert copied.encode(text).ids == original.encode(text).ids


def test_a_copy_shares_the_vocabulary_but_not_what_a_call_changes(original):
    before, copied = original.to_str(), copy.deepcopy(original)
    copied.enable_truncation(2)
    copied.no_padding()
    copied.add_tokens(["<its own>"])
    assert original.to_str() == before
    original.model.dropout = 0.5
    assert copied.model.dropout == 0.5
