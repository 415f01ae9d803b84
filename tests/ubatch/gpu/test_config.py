import subprocess
import sys

import pytest

from ubatch.gpu.config import check_options

PRODUCTION = {
    "data_parallel_size": 8,
    "enable_expert_parallel": True,
    "all2all_backend": "deepep_low_latency",
    "ubatch_size": 3,
}
TENSOR_PARALLEL = {
    "data_parallel_size": 1,
    "tensor_parallel_size": 4,
    "enable_expert_parallel": False,
    "all2all_backend": None,
}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"all2all_backend": "deepep_high_throughput", "ubatch_size": 4},
        {"max_num_batched_tokens": 512},
        {"max_num_batched_tokens": "256", "dbo_prefill_token_threshold": "256"},
        {"dbo_decode_token_threshold": 3},
        {"ubatch_size": 2, "all2all_backend": "nixl_ep", "enable_elastic_ep": True},
        {"ubatch_size": 2} | TENSOR_PARALLEL,
        {"ubatch_size": 1, "all2all_backend": "auto", "max_num_batched_tokens": 64},
        {"enable_elastic_ep": "false"},
    ],
)
def test_workable_options_pass(change):
    assert check_options(PRODUCTION | change) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_dbo": True}, "enable_dbo means two.*ubatch_size=3"),
        ({"dbo_decode_token_threshold": 2}, "dbo_decode_token_threshold=2.*at least 3"),
        ({"dbo_prefill_token_threshold": 2}, "dbo_prefill_token_threshold=2.*at least 3"),
        ({"all2all_backend": None}, "all2all_backend=auto.*deepep_low_latency"),
        ({"all2all_backend": "nixl_ep"}, "nixl_ep cannot run 3"),
        ({"all2all_backend": "deepep_v2", "ubatch_size": 2}, "deepep_v2 cannot run 2"),
        ({"moe_backend": "deep_gemm_mega_moe"}, "Drop --moe-backend"),
        ({"moe_backend": "flashinfer_moe_ep_cutedsl"}, "Drop --moe-backend"),
        ({"max_num_batched_tokens": 511}, "threshold to 511 or less.*tokens to 512 or more"),
        ({"enable_elastic_ep": True}, "Drop --enable-elastic-ep"),
        ({"enable_fault_tolerance": True}, "Drop --enable-fault-tolerance"),
        (TENSOR_PARALLEL, "Add --data-parallel-size"),
        ({"enable_elastic_ep": "perhaps"}, "enable_elastic_ep"),
    ],
)
def test_unworkable_options_are_refused_with_the_fix(change, message):
    with pytest.raises(ValueError, match=message):
        check_options(PRODUCTION | change)


def test_the_options_are_checked_without_vllm_or_torch():
    code = "import sys, ubatch.gpu.config; print({'vllm', 'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
