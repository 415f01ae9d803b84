import pytest

from ubatch.config import Microbatching

GROUP = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"ubatch_size": 1, "dbo_decode_token_threshold": 0}, 1),
        ({"ubatch_size": None, "model": "any other option is ignored"}, 1),
        (GROUP | {"enable_dbo": True}, 2),
        (GROUP | {"enable_dbo": True, "ubatch_size": 2}, 2),
        (GROUP | {"ubatch_size": "8", "dbo_decode_token_threshold": 8}, 8),
        (GROUP | {"ubatch_size": 3, "max_num_batched_tokens": 256, "max_num_seqs": 32}, 3),
        (GROUP | {"ubatch_size": 3, "max_num_batched_tokens": 512, "max_num_seqs": 1}, 3),
        ({"enable_dbo": True, "tensor_parallel_size": 2}, 2),
    ],
)
def test_the_count_follows_vllms_options(options, count):
    assert Microbatching.from_options(options).count == count


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (GROUP | {"enable_dbo": True, "ubatch_size": 3}, "enable_dbo.*ubatch_size=3"),
        (GROUP | {"enable_dbo": True, "ubatch_size": 1}, "enable_dbo.*ubatch_size=1"),
        (GROUP | {"ubatch_size": -1}, "ubatch_size=-1"),
        (GROUP | {"ubatch_size": "many"}, "ubatch_size='many'"),
        (GROUP | {"ubatch_size": 4, "dbo_decode_token_threshold": 3}, "decode_token_threshold=3"),
        (GROUP | {"enable_dbo": True, "dbo_prefill_token_threshold": 1}, "prefill_token_threshold"),
        ({"ubatch_size": 2}, "never split.*data_parallel_size"),
        ({"ubatch_size": 2, "data_parallel_size": 2}, "never split.*enable_expert_parallel"),
        (GROUP | {"ubatch_size": 2, "max_num_batched_tokens": 31}, "max_num_batched_tokens=31"),
        (
            GROUP | {"ubatch_size": 2, "max_num_batched_tokens": 511, "max_num_seqs": 31},
            "never split.*max_num_seqs=31",
        ),
    ],
)
def test_an_impossible_combination_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        Microbatching.from_options(options)


def test_the_defaults_are_vllms():
    from vllm.config import ParallelConfig

    for name, default in Microbatching():
        assert getattr(ParallelConfig(), name) == default
