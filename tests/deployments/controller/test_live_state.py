"""The rules that all live resources share: what is stored, and what a redeploy or a fault keeps."""

import argparse
import asyncio
import json
from typing import Any, NamedTuple

import pytest
from ray.exceptions import RayActorError

from cluster.config import ENGINE, GATEWAY
from cluster.messages import Versioned
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.reading.task import Task
from deployments.controller import fanout, joining
from deployments.controller.records import Records, Replaced
from tests.deployments.controller.rig import AUTOPILOT, EARLY_EXIT, SCHEDULER, MemoryStore
from thinkserve.commands.live_resource import print_state


class Case(NamedTuple):
    path: str
    section: str
    name: str
    start: Any
    live: Any
    redeployed: Any
    other: dict
    """A value for another setting."""


CASES = [
    Case(SCHEDULER, "scheduler", "max_num_seqs", 32, 8, 16, {"policy": "priority"}),
    Case(EARLY_EXIT, "adaptive_compute", "effort", "medium", "light", "heavy", {"window": 3}),
    Case(AUTOPILOT, "autopilot", "itl_ms", None, 50, 70, {"ttft_ms": 900}),
]


@pytest.fixture(params=CASES, ids=lambda case: case.section)
def case(request):
    return request.param


@pytest.fixture
async def cluster(empty_cluster):
    await start_everything(empty_cluster, "first")
    return empty_cluster


async def start_everything(cluster, name, **sections):
    cluster.kill(ENGINE)
    cluster.kill(GATEWAY)
    await cluster.start_controller(**sections)
    await cluster.start_engine(name)
    await cluster.start_gateway(name)


async def change(cluster, case, **more):
    return await cluster.patch(case.path, **{case.name: case.live}, **more)


async def in_force(cluster, case):
    """The version and the value, once every replica has them."""
    await cluster.resource(case.path).send_to_those_behind()
    state = await cluster.state(case.path)
    assert [row["config"] for row in state["replicas"]] == [state["config"]]
    return state["version"], state["config"][case.name]


async def test_a_change_survives_the_loss_of_every_replica(cluster, case):
    await change(cluster, case)
    await start_everything(cluster, "second")
    state = await cluster.state(case.path)
    assert state["replicas"][0]["config"][case.name] == case.live
    assert (state["version"], state["author"], state["dropped"]) == (1, "operator", [])
    await cluster.http.delete(case.path)
    assert await in_force(cluster, case) == (2, case.start)


async def test_a_redeploy_overrides_only_the_setting_that_it_changes(cluster, case, log, capsys):
    await change(cluster, case, **case.other)
    for _ in range(2):  # The second is a restart.
        await cluster.start_controller(**{case.section: {case.name: case.redeployed}})
        assert await in_force(cluster, case) == (2, case.redeployed)
    state = await cluster.state(case.path)
    assert state["config"].items() >= case.other.items()

    (dropped,) = state["dropped"]
    assert (dropped["setting"], dropped["value"]) == (case.name, case.live)
    assert log.getvalue().count(dropped["message"]) == 1
    print_state(argparse.Namespace(json=False, yaml=False), case.section, state, lambda _: None)
    assert f"Dropped the live value {case.name}={case.live!r}" in capsys.readouterr().out
    assert (await cluster.http.delete(case.path)).json()["dropped"] == []


async def test_a_redeploy_that_starts_with_the_live_value_drops_nothing(cluster, case):
    await change(cluster, case)
    await cluster.start_controller(**{case.section: {case.name: case.live}})
    assert await in_force(cluster, case) == (1, case.live)
    assert (await cluster.state(case.path))["dropped"] == []


async def test_an_application_that_is_deleted_and_deployed_anew_starts_afresh(cluster, case):
    await change(cluster, case)
    old_keys = set(cluster.store.values)
    cluster.deployed_at += 1
    await start_everything(cluster, "second")
    assert await in_force(cluster, case) == (0, case.start)
    assert not old_keys & set(cluster.store.values)


async def test_a_controller_that_was_replaced_can_change_nothing(cluster, case):
    old = cluster.controller
    await cluster.start_controller()
    new, cluster.controller = cluster.controller, old
    assert (await change(cluster, case)).status_code == 503
    assert await old.admit(ENGINE, cluster.replicas[ENGINE].members["first"])

    cluster.controller = new
    assert await in_force(cluster, case) == (0, case.start)
    await cluster.start_controller()
    assert await in_force(cluster, case) == (0, case.start)


async def test_a_controller_that_was_replaced_stops(cluster, monkeypatch):
    monkeypatch.setattr(fanout, "CONVERGE_PERIOD_S", 0.01)
    running = asyncio.create_task(cluster.controller.run())
    await cluster.start_controller()
    with pytest.raises(ExceptionGroup) as failure:
        await running
    assert failure.group_contains(Replaced)


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
async def test_while_the_store_is_down_a_change_is_refused(cluster, case, fault, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("deployments.controller.records.STORE_TIMEOUT_S", 0.05)
        cluster.store.is_down = fault == "refuses"
        if fault == "hangs":
            cluster.store.answers.clear()
        refusal = await change(cluster, case)
        assert refusal.status_code == 503
        assert "store" in refusal.json()["error"]["message"]
        assert await in_force(cluster, case) == (0, case.start)

    cluster.store.is_down = False
    cluster.store.answers.set()
    await cluster.state(case.path)
    await cluster.start_controller()  # A write that landed unanswered must not come back.
    assert await in_force(cluster, case) == (0, case.start)
    assert (await change(cluster, case)).status_code == 200


async def test_an_unreadable_store_is_reported_and_the_replicas_still_follow(cluster, case, log):
    for _ in range(3):
        await change(cluster, case)
    cluster.store.values = dict.fromkeys(cluster.store.values, b"\xff garbage")
    await cluster.start_controller()
    assert await in_force(cluster, case) == (4, case.start)
    (dropped,) = (await cluster.state(case.path))["dropped"]
    assert "unreadable" in dropped["message"]
    assert dropped["message"] in log.getvalue()


async def test_a_stored_value_that_is_no_setting_is_dropped_alone(cluster, case):
    await change(cluster, case)
    (key,) = await cluster.store.keys(f"1/{case.path.removeprefix('/admin/')}/settings/")
    record = json.loads(cluster.store.values[key])
    record["live"]["colour"] = "red"
    cluster.store.values[key] = json.dumps(record).encode()
    await cluster.start_controller()
    assert await in_force(cluster, case) == (1, case.live)
    assert [each["setting"] for each in (await cluster.state(case.path))["dropped"]] == ["colour"]


async def test_restarts_do_not_make_the_store_grow(cluster):
    keys = len(cluster.store.values)
    for _ in range(3):
        await cluster.start_controller()
    assert len(cluster.store.values) == keys


async def test_of_controllers_that_start_at_once_only_one_can_save():
    store = MemoryStore()
    rivals = await asyncio.gather(*(Records.take_over(store, 1) for _ in range(4)))
    saves = (records.save("name", bytes([index])) for index, records in enumerate(rivals))
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    assert sum(isinstance(outcome, Replaced) for outcome in outcomes) == 3
    assert await (await Records.take_over(store, 1)).load("name") == bytes([outcomes.index(None)])


async def test_a_new_replica_waits_out_a_lost_controller_and_a_store_that_is_down(monkeypatch):
    monkeypatch.setattr(joining, "_RETRY_S", 0)
    answers = [RayActorError(), "The store is down.", None]

    async def call(*_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(joining.Handle, "call", call)
    await joining.join(None, ENGINE, None)
    assert not answers


async def test_an_old_engine_follows_live_changes_while_a_redeploy_raises_the_ceiling(cluster):
    await cluster.start_controller(scheduler={})
    old = await cluster.start_engine("old", ceiling=64)
    cluster.config_hash = "new"
    await cluster.start_controller(scheduler={})
    new = await cluster.start_engine("new", ceiling=128)
    await cluster.patch(SCHEDULER, policy="priority")
    configs = [each.status.config for each in (old, new)]
    assert [(c.policy, c.max_num_seqs) for c in configs] == [("priority", 64), ("priority", 128)]


async def test_an_old_gateway_keeps_its_method_if_it_cannot_import_a_redeploys(cluster):
    await cluster.start_controller(adaptive_compute={"enabled": True})
    old = await cluster.start_gateway("old")
    with pytest.raises(ValueError, match="cannot be imported"):
        await old.configure_loop(Versioned(9, AdaptiveSettings(method="shipped:Rule")))
    assert old.options_for({}, Task()).method == "answer"


async def test_a_live_limit_keeps_its_audits_when_a_redeploy_drops_their_share(cluster):
    await cluster.start_controller(adaptive_compute={"audit_share": 0.1})
    await cluster.patch(max_changed=0.01)
    await cluster.start_controller()
    config = (await cluster.state())["config"]
    assert (config["max_changed"], config["audit_share"]) == (0.01, 0.05)


async def test_counts_that_other_code_stored_are_dropped_and_reported(cluster, monkeypatch):
    cluster.finish(next(iter(cluster.gateways)), 3)
    await cluster.state()
    monkeypatch.setattr(fanout, "version_of", lambda: "other code")
    await cluster.start_controller()
    (dropped,) = (await cluster.state())["dropped"]
    assert "stored audit" in dropped["message"]
