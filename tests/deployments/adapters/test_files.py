"""A node's copies of adapters, and how a core's workers load them."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from deployments.controller.adapters.service import Adapter
from deployments.engine.adapter_files import AdapterFiles
from deployments.engine.rank_adapters import RankAdapters
from deployments.engine.rank_nodes import RankNodes
from scheduler_plugin.patches.engine_core import _add_adapter
from tests.deployments.adapters.rig import CoreClient


async def test_vllm_loads_a_copy_which_leaves_out_the_rest_of_a_checkpoint(write, tmp_path):
    source, module = Path(write("a")), "model.layers.0.self_attn.q_proj"
    weights = {f"base_model.model.{module}.lora_{x}.weight": torch.rand(8, 8) for x in "AB"}
    save_file(weights, source / "adapter_model.safetensors")
    (source / "optimizer.pt").touch()
    files = AdapterFiles(tmp_path / "node")
    copy = await files.copy_adapter(Adapter(name="sql", path=str(source)))
    shutil.rmtree(source)
    config = PEFTHelper.from_local_dir(str(copy), None)
    loaded = LoRAModel.from_local_checkpoint(
        str(copy), {"q_proj"}, config, lora_model_id=1, device="cpu", dtype=torch.float32
    )
    assert torch.equal(loaded.get_lora(module).lora_a, next(iter(weights.values())))
    assert not (copy / "optimizer.pt").exists()
    files.close()
    assert not copy.exists()


async def test_the_ranks_of_a_node_share_one_copy_until_the_last_lets_go(write, tmp_path):
    ranks = [AdapterFiles(tmp_path / "node") for _ in range(4)]
    adapter = Adapter(name="a", path=write("a"))
    (copy,) = set(await asyncio.gather(*(rank.copy_adapter(adapter) for rank in ranks)))
    for rank in ranks:
        assert list((tmp_path / "node").iterdir()) == [copy]
        await rank.release_adapter(adapter.model_copy(update={"digest": copy.name}))
    assert not copy.exists()


@pytest.fixture
async def two_nodes():
    nodes = [RankNodes(), RankNodes()]
    addresses = [await node.listen("127.0.0.1") for node in nodes]
    await asyncio.gather(*(node.connect(addresses) for node in nodes))
    yield nodes
    for node in nodes:
        node.close()


async def test_a_rank_across_nodes_needs_a_copy_on_each(two_nodes, write, tmp_path):
    leader, follower = two_nodes
    own, other = AdapterFiles(tmp_path / "node"), AdapterFiles(tmp_path / "node")
    rank, adapter = (
        RankAdapters(core := CoreClient(), own, leader),
        Adapter(name="a", path=write("a")),
    )
    assert "Node 1" in (await rank.prepare_adapter(adapter)).message
    assert not core.calls
    follower.also_serve(other)
    copy = tmp_path / "node" / (await rank.prepare_adapter(adapter)).digest
    own.close()
    assert copy.exists()
    await rank.keep_adapters(1, [], only=True)
    assert not copy.exists()


class Worker:
    """As vLLM's, it registers an adapter before it finds that the weights do not fit its GPU."""

    def __init__(self, fits):
        self.fits, self.ids = fits, set()

    def add_lora(self, request):
        self.ids.add(request.lora_int_id)
        if not self.fits:
            raise RuntimeError("The sizes must match.")


@pytest.mark.parametrize(("fits", "failure"), [(True, ""), (False, "The sizes must match.")])
def test_all_workers_of_a_core_keep_an_adapter_or_none_does(fits, failure):
    workers = [Worker(True), Worker(fits), Worker(True)]
    executor = SimpleNamespace(
        collective_rpc=lambda call, args: [call(worker, *args) for worker in workers],
        remove_lora=lambda id_: [worker.ids.discard(id_) for worker in workers],
    )
    assert (
        _add_adapter(SimpleNamespace(model_executor=executor), LoRARequest("a", 7, "/a")) == failure
    )
    assert [worker.ids for worker in workers] == [{7} if fits else set()] * 3
