import pytest

from tests.support.models import tiny_dense
from tests.support.ranks import Ranks

BUDGET, CACHE_TOKENS, CONTEXT = 320, 1280, 1024


@pytest.fixture(scope="package")
def engine():
    """A dense model whose token budget forces chunks, and whose small cache forces preemption."""
    with Ranks(
        tiny_dense(),
        max_model_len=CONTEXT,
        max_num_batched_tokens=BUDGET,
        num_gpu_blocks_override=CACHE_TOKENS // 16,
        reasoning_parser="deepseek_r1",
    ) as ranks:
        yield ranks
