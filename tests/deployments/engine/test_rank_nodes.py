"""How the replicas of one rank wait for and watch each other, and how such ranks are numbered."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from deployments.engine import dense_rank, follower
from deployments.engine.rank_nodes import NodeLost, RankNodes
from deployments.replica import WrongSetting
from tests.cluster.stand_ins import eventually


@pytest.fixture
async def nodes():
    nodes = [RankNodes() for _ in range(3)]
    addresses = [await node.listen("127.0.0.1") for node in nodes]
    await asyncio.gather(*(node.connect(addresses) for node in nodes))
    yield nodes
    for node in nodes:
        node.close()


@pytest.mark.parametrize("lost", [0, 2])
async def test_every_other_node_learns_of_a_loss(nodes, lost):
    watches = [asyncio.create_task(node.watch()) for node in nodes if node is not nodes[lost]]
    nodes[lost].close()
    for watch in watches:
        with pytest.raises(NodeLost, match=f"Node {lost} "):
            await watch


async def test_a_reset_link_is_no_loss_and_ends_no_wait_for_the_leader(nodes):
    leader, other, _ = nodes
    waiting = asyncio.create_task(other.until_leader_is_ready())
    watch = asyncio.create_task(other.watch())
    await asyncio.sleep(0)
    links = other._others.linked
    (before := links["0"][1]).close()
    await eventually(lambda: "0" in links and links["0"][1] is not before)
    assert not waiting.done()
    leader.announce_ready()
    await waiting
    assert not watch.done()
    watch.cancel()


@pytest.fixture
def log(monkeypatch, tmp_path):
    monkeypatch.setattr(follower, "stderr_file", lambda: tmp_path / "stderr")
    monkeypatch.setattr(follower, "_LEADER_REPORTS_WITHIN_S", 0)
    return tmp_path / "stderr"


@pytest.mark.parametrize("is_leader_ready", [True, False])
async def test_a_follower_starts_only_with_its_leader_and_names_a_dead_worker(
    nodes, log, monkeypatch, is_leader_ready
):
    sentinel, alive = os.pipe()
    worker = SimpleNamespace(proc=SimpleNamespace(sentinel=sentinel, name="Worker-1"))
    executor = SimpleNamespace(workers=[worker])
    monkeypatch.setattr(follower, "MultiprocExecutor", lambda *_, **__: executor)
    node = follower.Follower(nodes[1])
    start = asyncio.create_task(asyncio.to_thread(node.start, None))
    await eventually(lambda: nodes[0]._readiness._waiters)
    assert not start.done()
    if is_leader_ready:
        nodes[0].announce_ready()
        await start
        os.close(alive)
        assert "Worker-1 died" in str(await node.until_rank_ends())
    else:
        os.close(alive)
        with pytest.raises(RuntimeError, match="Worker-1 died"):
            await start
    os.close(sentinel)


async def test_a_follower_gives_its_workers_own_error(nodes, log, monkeypatch):
    def fail(*_, **__):
        log.write_text("Traceback (most recent call last):\nValueError: Too few heads.\n")
        raise Exception("WorkerProc initialization failed.")

    monkeypatch.setattr(follower, "MultiprocExecutor", fail)
    with pytest.raises(WrongSetting, match=r"The workers did not start.* Too few heads"):
        await asyncio.to_thread(follower.Follower(nodes[1]).start, None)


class Store(dict):
    async def put(self, key, value, overwrite):
        await asyncio.sleep(0)
        return key not in self and self.setdefault(key, value) is value

    async def get(self, key):
        return self[key]


async def test_gangs_get_the_lowest_free_numbers_and_a_replacement_gets_the_lost_one(monkeypatch):
    store, living = Store(), {"a", "b", "c"}
    monkeypatch.setattr(dense_rank, "_exists", living.__contains__)
    numbers = await asyncio.gather(*(dense_rank.claim_lowest(store, gang) for gang in "abc"))
    assert sorted(numbers) == [0, 1, 2]
    living ^= {"b", "d", "e"}
    assert [await dense_rank.claim_lowest(store, gang) for gang in "de"] == [numbers[1], 3]
