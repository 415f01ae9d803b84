"""`/admin/adaptive-compute`, from its routes to Gateways behind real links."""

import pickle
from dataclasses import replace

import pytest

from cluster.config import GATEWAY
from cluster.messages import LoopReport
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.reading.task import Task
from tests.cluster.stand_ins import eventually
from tests.deployments.adaptive.audit.audits import SERVED, made_up_audit, scored
from tests.deployments.controller.rig import EARLY_EXIT, Cluster

START = AdaptiveSettings()
RIGHT_FROM_98 = scored([(200, "1", 0.975), (300, "7", 0.982), (900, "7", 1)], 1000)


@pytest.fixture
async def cluster():
    cluster = Cluster()
    await cluster.start_controller()
    for name in "ab":
        await cluster.start_gateway(name)
    yield cluster
    cluster.close()


async def test_every_setting_changes_and_is_read_back_from_each_gateway(cluster):
    change = {
        "enabled": True,
        "method": "agreement",
        "effort": "light",
        "token_interval": 32,
        "prompt": "So?",
        "threshold": 0.9,
        "window": 2,
        "answer_reserve": 5,
        "settle_tool_calls": True,
        "settle_json": False,
        "draft_first": True,
        "probe_timeout_s": 7,
        "audit_share": 0,
        "max_changed": 0.1,
        "votes": 4,
        "vote_rule": "exact",
    }
    running = cluster.gateways["a"].options_for({"adaptive_compute": True}, Task())
    state = (await cluster.patch(**change)).json()
    assert [row["config"] for row in state["replicas"]] == [state["config"]] * 2 == [change] * 2
    after = cluster.gateways["b"].options_for({}, Task())
    assert (running.probe_timeout_s, after.probe_timeout_s, after.prompt) == (60, 7, "So?")

    assert (await cluster.patch(prompt=None)).json()["config"]["prompt"] is None
    assert (await cluster.http.delete(EARLY_EXIT, headers={"If-Match": "1"})).status_code == 412
    assert (await cluster.http.delete(EARLY_EXIT)).json()["config"] == START.model_dump()
    assert cluster.gateways["b"].options_for({}, Task()) is None


@pytest.mark.parametrize(
    "change",
    [
        *({"audit_share": each} for each in (1.5, True, "0.5", None)),
        {"max_changed": 0},
        {"enabled": "yes"},
        {"method": "this:s"},
        {"method": "fastest"},
        {"colour": 1},
    ],
    ids=str,
)
async def test_a_bad_change_is_refused_whole_and_imports_nothing(cluster, change, capsys):
    refusal = await cluster.patch(token_interval=32, **change)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (422, *change)
    assert (await cluster.state())["version"] == 0
    assert "Zen of Python" not in capsys.readouterr().out


async def test_the_loop_is_not_turned_on_where_the_engines_rule_it_out(empty_cluster):
    cluster = empty_cluster
    await cluster.start_controller()
    await cluster.start_gateway("a", replace(SERVED, conflict="Set it to raw_logprobs."))
    assert "raw_logprobs" in (await cluster.patch(enabled=True)).json()["error"]["message"]


async def test_a_limit_brings_audits_with_it_unless_their_share_is_set(cluster):
    assert AdaptiveSettings(max_changed=0.02).audit_share == 0.05
    assert (await cluster.patch(max_changed=0.02)).json()["config"]["audit_share"] == 0.05
    await cluster.patch(audit_share=1)
    assert (await cluster.patch(max_changed=0.03)).json()["config"]["audit_share"] == 1


async def test_audits_add_up_over_gateways_and_each_counts_once(cluster):
    cluster.finish("a", 91, saved=300)
    cluster.finish("b", 9, changed_from=0.999, saved=300)
    cluster.finish("b", 10, changed_from=None, saved=300)
    cluster.finish("a", 10, changed_from=None, saved=0, kind="open")
    for _ in range(2):
        audit = (await cluster.state())["audit"]
        assert (audit["audited"], audit["changed"], audit["uncomparable"]) == (100, 9, 20)
        assert audit["tokens_saved"] == pytest.approx(110 * 300 / (120 * 1000))
        assert audit["kinds"]["short"]["threshold"] == 0.995


@pytest.mark.parametrize("lost", ["the Controller", "a Gateway", "both"])
async def test_the_settings_and_the_counts_survive(cluster, lost):
    await cluster.patch(enabled=True, max_changed=0.05, audit_share=0)
    cluster.finish("a", 60, RIGHT_FROM_98)
    await cluster.state()
    await eventually(lambda: cluster.gateways["b"].options_for({}, Task()).may_settle)
    cluster.finish("b", 5, RIGHT_FROM_98)  # The Controller has yet to hear of these.

    if lost != "the Controller":
        cluster.replicas[GATEWAY].kill("a")
    if lost != "a Gateway":
        await cluster.start_controller()
    newcomer = await cluster.start_gateway("c")

    assert newcomer.options_for({}, Task()).threshold == 0.98
    state = await cluster.state()
    assert (state["version"], state["audit"]["audited"]) == (1, 65)


async def test_early_exit_stays_off_when_the_controller_and_every_gateway_are_lost(cluster):
    await cluster.start_controller(adaptive_compute={"enabled": True})
    await cluster.patch(enabled=False, max_changed=0.02)
    cluster.finish("a", 60)
    await cluster.state()

    cluster.kill(GATEWAY)
    await cluster.start_controller(adaptive_compute={"enabled": True})
    assert (await cluster.start_gateway("c")).options_for({}, Task()) is None
    state = await cluster.state()
    assert (state["config"]["max_changed"], state["audit"]["audited"]) == (0.02, 60)


async def test_audits_that_could_not_be_stored_stay_with_their_gateway(cluster):
    cluster.finish("a", 7)
    cluster.store.is_down = True
    await cluster.state()
    cluster.store.is_down = False
    await cluster.start_controller()
    assert (await cluster.state())["audit"]["audited"] == 7


async def test_an_unreadable_audit_starts_again_and_the_settings_stay(cluster):
    await cluster.patch(enabled=True, max_changed=0.05, audit_share=0)
    cluster.finish("a", 60, RIGHT_FROM_98)
    await cluster.state()
    await eventually(lambda: cluster.gateways["b"].options_for({}, Task()).may_settle)
    (key,) = await cluster.store.keys("1/adaptive-compute/audit/")
    cluster.store.values[key] = cluster.store.values[key][:100]

    await cluster.start_controller()
    state = await cluster.state()
    assert (state["config"]["max_changed"], state["audit"]["audited"]) == (0.05, 0)
    assert "stored audit" in state["dropped"][0]["message"]
    await eventually(lambda: not cluster.gateways["b"].options_for({}, Task()).may_settle)


async def test_other_engine_options_start_a_new_audit_and_the_reply_says_so(cluster):
    cluster.finish("a", 5)
    cluster.config_hash = "other options"
    await cluster.start_controller()
    assert (await cluster.state())["audit"]["audited"] == 5
    await cluster.start_gateway("c")
    state = await cluster.state()
    assert state["audit"]["audited"] == 0
    assert "audit's counts" in state["dropped"][0]["message"]


async def test_a_gateways_status_does_not_grow_with_the_audit(cluster):
    gateway = cluster.gateways["a"]
    before = len(pickle.dumps(await gateway.loop_status()))
    cluster.finish("a", 200)
    await cluster.state()
    await cluster.state()
    assert len(pickle.dumps(await gateway.loop_status())) < before + 10


async def test_an_audit_whose_end_the_loop_did_not_see_is_uncomparable(cluster):
    await cluster.patch(enabled=True, audit_share=1)
    gateway = cluster.gateways["a"]
    for _ in range(2):
        gateway.record(gateway.options_for({}, Task("json")), LoopReport(), index=0)
    json = (await cluster.state())["audit"]["kinds"]["json"]
    assert (json["audited"], json["uncomparable"], json["threshold"]) == (0, 2, 0.995)


async def test_another_rule_starts_a_new_audit_and_another_threshold_does_not(cluster):
    cluster.finish("a", 5)
    assert (await cluster.patch(threshold=0.9)).json()["audit"]["audited"] == 5
    cluster.finish("a", 5)
    assert (await cluster.patch(token_interval=32)).json()["audit"]["audited"] == 0


async def test_the_series_judge_an_audit_at_the_threshold_that_was_in_force(cluster):
    cluster.finish("a", 3, changed_from=0.99)
    cluster.finish("a", 1, changed_from=0.995)
    await cluster.state()
    gateway = cluster.gateways["a"]
    await eventually(lambda: gateway._ledgers)
    options = gateway.options_for({"adaptive_compute": True}, Task())
    gateway.count(options, LoopReport(probe_tokens=20), 1000, max_tokens=8000)
    gateway.count(options, LoopReport("early", reason="settled", threshold=0.995), 700, 8000)
    gateway.record(options, LoopReport(audit=made_up_audit()), index=1)

    def sample(name, **labels):
        return gateway.series.registry.get_sample_value(f"thinkserve_adaptive_{name}", labels)

    results = [sample("audits_total", kind="short", result=r) for r in ("unchanged", "changed")]
    assert results == [3, 1]
    assert sample("audit_tokens_with_exits_total") / sample("audit_tokens_total") == 0.7
    assert sample("estimated_tokens_saved_total") == 300 - 20
    assert sample("estimated_changes_total", reason="settled") == 1 / 4
    assert (sample("threshold", kind="short"), sample("threshold", kind="tool_call")) == (0.995, 1)


async def test_the_series_count_prefill_and_the_audits_that_could_exit(cluster):
    cluster.finish("a", 1, scored([(300, "7", 1)], 900, prefill=20))
    cluster.finish("a", 1, scored([(300, "7", 0.1)], 900, prefill=20))
    cluster.finish("a", 1, scored([(300, "7", 1)], 900, answer=""))

    def total(name):
        registry = cluster.gateways["a"].series.registry
        return registry.get_sample_value(f"thinkserve_adaptive_{name}_total")

    assert total("audits_could_exit") == 1
    assert total("audit_compute_with_exits") - total("audit_tokens_with_exits") == 3 * 20
