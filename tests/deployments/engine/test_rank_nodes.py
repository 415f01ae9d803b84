"""How the replicas of one rank wait for and watch each other, and how such ranks are numbered."""

import asyncio

import pytest

from deployments.engine import dense_rank
from deployments.engine.rank_nodes import NodeLost, RankNodes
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
    leader, follower, _ = nodes
    waiting = asyncio.create_task(follower.until_leader_is_ready())
    watch = asyncio.create_task(follower.watch())
    await asyncio.sleep(0)
    links = follower._others.linked
    (before := links["0"][1]).close()
    await eventually(lambda: "0" in links and links["0"][1] is not before)
    assert not waiting.done()
    leader.announce_ready()
    await waiting
    assert not watch.done()
    watch.cancel()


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
