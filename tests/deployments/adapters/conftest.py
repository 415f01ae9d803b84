from types import SimpleNamespace

import pytest

from tests.deployments.adapters.rig import Cluster
from tests.support.adapters import write_adapter


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    async with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def write(tmp_path):
    """Writes an adapter whose weights are a letter, always to the same path unless told another."""
    return lambda letter, folder="files": write_adapter(tmp_path / folder, letter)


@pytest.fixture
async def up(cluster):
    """One model, `base`, with two ranks and a Gateway."""
    await cluster.deploy(base={})
    ranks = [await cluster.start_rank(name) for name in ("r0", "r1")]
    return SimpleNamespace(ranks=ranks, gateway=await cluster.start_gateway())
