import pytest
import torch
from vllm import ir

from cpu_platform import norm  # noqa: F401  # registers the implementation


@pytest.mark.parametrize(
    ("shape", "dtype", "provider"),
    [
        ((5, 70), torch.float32, "numba"),
        ((1, 3, 2, 70), torch.float32, "numba"),
        ((5, 70), torch.bfloat16, "native"),
    ],
)
def test_rms_norm_equals_torchs(shape, dtype, provider):
    torch.manual_seed(0)
    x, weight = torch.randn(*shape, dtype=dtype)[..., :35], torch.randn(35, dtype=dtype)
    with ir.ops.rms_norm.set_priority(["numba", "native"]):
        assert ir.ops.rms_norm.dispatch(x, weight, 0.1).provider == provider
        actual = ir.ops.rms_norm(x, weight, 0.1)
    torch.testing.assert_close(actual, torch.nn.functional.rms_norm(x, [35], weight, 0.1))
