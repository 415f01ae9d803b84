"""A model whose layers are split over two stages gives what transformers gives."""

import pytest

from tests.support.models import tiny_deepseek_v3, tiny_dense
from tests.support.ranks import Ranks, greedy, new_prompt
from tests.support.reference import assert_greedy_matches

pytestmark = pytest.mark.wide


@pytest.mark.parametrize("model", [lambda: tiny_dense(3), tiny_deepseek_v3], ids=["dense", "moe"])
def test_requests_that_prefill_decode_and_end_in_one_batch_match(model):
    sizes = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
    options = {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"} | sizes
    lengths = [(1, 20), (15, 1), (17, 2), (90, 20), (200, 3), (5, 30), (64, 1), (30, 9)]
    with Ranks(model(), **options) as engine:
        outputs = engine.generate([(new_prompt(length), greedy(n)) for length, n in lengths])
    assert_greedy_matches(model(), outputs)
