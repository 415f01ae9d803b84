import pytest

from tests.support.models import tiny_moe
from tests.support.ranks import Ranks

DECODE_THRESHOLD, PREFILL_THRESHOLD = 8, 16

GROUP_OPTIONS = {
    "enable_expert_parallel": True,
    "dbo_decode_token_threshold": DECODE_THRESHOLD,
    "dbo_prefill_token_threshold": PREFILL_THRESHOLD,
}


@pytest.fixture(scope="package")
def shared_group():
    with Ranks(tiny_moe(), size=2, ubatch_size=3, **GROUP_OPTIONS) as ranks:
        yield ranks


@pytest.fixture
def group(shared_group):
    """Two expert-parallel ranks, started with three microbatches."""
    yield shared_group
    shared_group.call("set_ubatch_count", 3)
    shared_group.call("simulate_link", None)
