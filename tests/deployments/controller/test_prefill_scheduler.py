"""`/admin/scheduler?role=prefill`, with ranks of both roles behind real links."""

import asyncio

import pytest

from cluster.config import PREFILL_ENGINE
from deployments.controller import fanout
from tests.cluster.stand_ins import eventually
from tests.deployments.controller.rig import AUTOPILOT, PREFILL_SCHEDULER, SCHEDULER, Rank

START = {"max_num_seqs": 4}


@pytest.fixture
async def cluster(empty_cluster):
    await empty_cluster.start_controller(prefill_scheduler=START)
    await empty_cluster.start_engine("d")
    await empty_cluster.start_engine("p", deployment=PREFILL_ENGINE, ceiling=16)
    return empty_cluster


def slots(cluster):
    return {name: rank.status.config.max_num_seqs for name, rank in cluster.ranks.items()}


async def test_each_role_has_its_own_values_version_and_ceiling(cluster):
    assert slots(cluster) == {"d": 32, "p": 4}
    reply = await cluster.patch(PREFILL_SCHEDULER, max_num_seqs=8)
    assert (reply.status_code, [row["id"] for row in reply.json()["replicas"]]) == (200, ["p"])
    assert slots(cluster) == {"d": 32, "p": 8}
    assert (reply.json()["version"], (await cluster.state(SCHEDULER))["version"]) == (1, 0)

    assert (await cluster.patch(PREFILL_SCHEDULER, max_num_seqs=48)).status_code == 422
    assert (await cluster.patch(f"{SCHEDULER}?role=decode", max_num_seqs=48)).status_code == 200
    await cluster.http.delete(PREFILL_SCHEDULER)
    assert slots(cluster) == {"d": 48, "p": 4}


async def test_the_values_outlast_the_controller_and_the_ranks(cluster):
    await cluster.patch(PREFILL_SCHEDULER, max_num_seqs=8)
    cluster.kill(PREFILL_ENGINE)
    await cluster.start_controller(prefill_scheduler=START)
    await cluster.start_engine("p", deployment=PREFILL_ENGINE, ceiling=16)
    assert slots(cluster) == {"d": 32, "p": 8}


async def test_a_controller_starts_and_serves_while_a_prefill_rank_hangs(cluster, monkeypatch):
    monkeypatch.setattr(fanout, "CONVERGE_PERIOD_S", 0.01)
    cluster.ranks["p"].between_steps.clear()
    async with asyncio.timeout(cluster.ack_timeout_s / 2):
        await cluster.start_controller(prefill_scheduler={"max_num_seqs": 2})
        converging = asyncio.create_task(cluster.resource(PREFILL_SCHEDULER).converge())
        assert (await cluster.patch(SCHEDULER, max_num_seqs=8)).status_code == 200
    cluster.ranks["p"].between_steps.set()
    await eventually(lambda: slots(cluster) == {"d": 8, "p": 2})
    converging.cancel()


async def test_a_redeploy_that_adds_prefill_groups_keeps_the_live_values(empty_cluster):
    cluster = empty_cluster
    await cluster.start_controller()
    await cluster.start_engine("d")
    await cluster.patch(SCHEDULER, max_num_seqs=8)
    await cluster.replicas[PREFILL_ENGINE].add("early", Rank())
    early = cluster.replicas[PREFILL_ENGINE].members["early"]
    assert "no settings for" in await cluster.controller.admit(PREFILL_ENGINE, early)

    await cluster.start_controller(prefill_scheduler=START)
    await cluster.start_engine("p", deployment=PREFILL_ENGINE)
    assert slots(cluster) == {"d": 8, "p": 4}


@pytest.mark.parametrize("method", ["GET", "PATCH", "DELETE"])
@pytest.mark.parametrize(
    "path, status, cause",
    [
        (PREFILL_SCHEDULER, 404, "no prefill groups"),
        (f"{SCHEDULER}?role=prefil", 422, "role='prefil': use decode or prefill"),
        (f"{AUTOPILOT}?role=prefill", 404, "the same for all roles"),
    ],
)
async def test_a_role_that_is_not_there_is_refused(empty_cluster, method, path, status, cause):
    await empty_cluster.start_controller()
    await empty_cluster.start_engine("d")
    reply = await empty_cluster.http.request(method, path, json={})
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, "role")
    assert cause in reply.json()["error"]["message"]
    assert (await empty_cluster.state(SCHEDULER))["version"] == 0
