import math

import pytest

from scheduler_plugin.config import ReconfigureError
from scheduler_plugin.policies import ENTRY_POINT_GROUP
from tests.scheduler_plugin.packages import install, install_example


def admission_order(rig):
    rig.drain()
    return "".join(rig.admitted)


@pytest.mark.parametrize(
    "switches, order",
    [
        (["priority"], "cbda"),
        (["deadline"], "dbac"),
        (["priority", "deadline"], "dbac"),
        (["deadline", "priority", "fcfs"], "abcd"),
    ],
)
def test_switching_policy_reorders_those_already_waiting(make_rig, switches, order):
    rig = make_rig(max_num_seqs=1)
    rig.add("a", tokens=2, priority=9, xargs={"deadline_ms": 60_000})  # Due at 61 s.
    rig.add("b", tokens=2, priority=5, deadline=30.0)
    rig.add("c", tokens=2, priority=-1)
    rig.add("d", tokens=2, priority=5, xargs={"deadline_ms": 500})  # Due at 4.5 s.
    for policy in switches:
        rig.change(policy=policy)
    assert admission_order(rig) == order


def test_deadline_ms_counts_from_arrival(make_rig):
    rig = make_rig(max_num_seqs=1)
    rig.change(policy="deadline")
    for name, milliseconds in [("a", 5000), ("b", 4500), ("c", 2500)]:  # Due at 6, 6.5 and 5.5 s.
        rig.add(name, tokens=1, xargs={"deadline_ms": milliseconds})
    assert admission_order(rig) == "cab"


@pytest.mark.parametrize("bad", ["soon", [1], -5, math.nan])
def test_a_malformed_deadline_counts_as_none(make_rig, bad, caplog):
    rig = make_rig(max_num_seqs=1)
    rig.change(policy="deadline")
    rig.add("a", tokens=1, xargs={"deadline_ms": bad})
    rig.add("b", tokens=1, xargs={"deadline_ms": 10**9})
    assert admission_order(rig) == "ba"
    assert "deadline_ms must be a number" in caplog.text


@pytest.mark.parametrize("policy, victim", [("fcfs", "urgent"), ("priority", "idle")])
def test_the_policy_decides_who_is_preempted(make_rig, policy, victim):
    rig = make_rig(blocks=5)
    requests = [rig.add("idle", 30, 20, priority=9), rig.add("urgent", 30, 20, priority=0)]
    rig.step()
    rig.change(policy=policy)
    rig.drain()
    assert [r.request_id for r in requests if r.num_preemptions] == [victim]


def test_the_order_holds_across_the_queue_of_remote_kv_loads(make_rig):
    rig = make_rig(max_num_seqs=1, remote_kv=True, max_async_kv_loads_per_step=1)
    rig.change(policy="deadline")
    rig.add("remote", prompt=40, tokens=1, deadline=9.0)
    rig.add("local", tokens=1, deadline=1.0)
    rig.step()
    assert rig.admitted == ["local"]
    assert len(rig.scheduler.async_kv_waiting) == 1


def test_the_example_policy_prefers_short_prompts_until_long_ones_have_waited(
    make_rig, tmp_path, monkeypatch
):
    install_example(tmp_path, monkeypatch)
    rig = make_rig(max_num_seqs=1)
    rig.add("a", prompt=120, tokens=1)  # Ranks at 1 + 1.2 s.
    rig.add("b", prompt=2, tokens=1)  # 2.02
    rig.add("c", prompt=2, tokens=1)  # 3.02
    rig.change(policy="shortest_first")
    assert admission_order(rig) == "bac"


def faulty(request):
    return {"b": None, "c": 2, "d": 1}[request.request_id]


@pytest.fixture
def install_faulty(tmp_path, monkeypatch):
    entries = {"faulty": f"{__name__}:faulty", "fcfs": f"{__name__}:faulty", "gone": "nowhere:rank"}
    install(tmp_path, monkeypatch, {ENTRY_POINT_GROUP: entries})


@pytest.mark.usefixtures("install_faulty")
@pytest.mark.parametrize("policy, order", [("faulty", "dcab"), ("fcfs", "abcd")])
def test_a_faulty_policy_loses_no_request_and_shadows_no_built_in(make_rig, policy, order):
    rig = make_rig(max_num_seqs=1)
    for name in "abcd":
        rig.add(name, tokens=1)
    rig.change(policy=policy)
    assert admission_order(rig) == order


@pytest.mark.usefixtures("install_faulty")
def test_a_policy_that_does_not_load_is_reported_and_not_offered(make_rig, caplog):
    rig = make_rig()
    assert "nowhere:rank" in caplog.text
    with pytest.raises(ReconfigureError, match="'gone' is not installed"):
        rig.change(policy="gone")
