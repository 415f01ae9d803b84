"""The live resources of a model with `groups: 0`, while it has no engine."""

import pytest

from cluster.config import ENGINE, GATEWAY
from tests.deployments.controller.rig import AUTOPILOT, EARLY_EXIT, SCHEDULER, Cluster


@pytest.fixture
async def asleep():
    """It has run once, with a live value, and all its replicas have been replaced since."""
    cluster = Cluster()
    cluster.may_sleep = True
    await cluster.start_controller()
    await cluster.start_engine("e0")
    await cluster.start_gateway("g0")
    await cluster.patch(SCHEDULER, max_num_seqs=7)
    await cluster.patch(EARLY_EXIT, enabled=True, audit_share=0.5)
    cluster.finish("g0", 3)
    cluster.audit = (await cluster.state())["audit"]
    for deployment in (ENGINE, GATEWAY):
        cluster.kill(deployment)
    await cluster.start_controller()
    await cluster.start_gateway("g1")
    yield cluster
    cluster.close()


async def test_settings_are_read_checked_and_changed_in_sleep_and_reach_the_woken_engine(asleep):
    read = await asleep.http.get(SCHEDULER)
    assert (read.status_code, read.json()["replicas"]) == (200, [])
    assert read.json()["config"]["max_num_seqs"] == 7
    assert (await asleep.patch(SCHEDULER, max_num_seqs=65)).status_code == 422
    assert (await asleep.patch(SCHEDULER, policy="priority")).status_code == 200
    assert (await asleep.patch(AUTOPILOT, itl_ms=50)).status_code == 200
    rank = await asleep.start_engine("e1")
    assert (rank.status.config.max_num_seqs, rank.status.config.policy) == (7, "priority")
    assert (await rank.autopilot.pilot_settings()).config.itl_ms == 50


async def test_the_audit_outlives_sleep_and_restarts(asleep):
    assert asleep.audit["audited"] == 3
    assert (await asleep.state())["audit"]["audited"] == 3


async def test_the_autopilot_finds_no_fault_in_sleep(asleep):
    await asleep.patch(AUTOPILOT, enabled=True, itl_ms=50)
    await asleep.autopilot.tick()
    assert (await asleep.state(AUTOPILOT))["unmet"] == {}


async def test_what_was_kept_holds_only_for_the_same_engine_options(asleep):
    assert (await asleep.controller.kept_config("", "")).pickled == b"ceiling 64"
    assert await asleep.controller.kept_config("", "second") is None
    asleep.config_hash = "second"
    asleep.kill(GATEWAY)
    await asleep.start_controller()
    assert await asleep.controller.kept_config("", "second") is None
    for path in (SCHEDULER, EARLY_EXIT, AUTOPILOT):
        response = await asleep.http.get(path)
        assert response.status_code == 503 and "Send it a request first" in response.text
    rank = await asleep.start_engine("e1", ceiling=48)
    assert rank.status.config.max_num_seqs == 7
    assert (await asleep.controller.kept_config("", "second")).pickled == b"ceiling 48"


async def test_a_running_model_that_a_redeploy_lets_sleep_has_its_config_kept(empty_cluster):
    cluster = empty_cluster
    await cluster.start_controller()
    await cluster.start_engine("e9")
    assert await cluster.controller.kept_config("", "") is None
    cluster.may_sleep = True
    await cluster.start_controller()
    assert await cluster.controller.kept_config("", "")
