from unittest.mock import AsyncMock, Mock

import pytest
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.metrics.stats import PrefillStats

from cluster.messages import Failover
from cluster.stream import GenerationRequest
from deployments.engine import metrics, rank
from scheduler_plugin.hints import NO_ROOM, Lane


def test_each_reason_not_to_split_starts_at_zero_so_that_its_first_rise_shows():
    _, unsplit = metrics.ubatch_metrics([(1, "idle_rank", 2)])
    assert {sample.labels["reason"]: sample.value for sample in unsplit.samples} == {
        "disabled": 0,
        "idle_rank": 2,
        "below_decode_threshold": 0,
        "below_prefill_threshold": 0,
        "keeps_graph": 0,
    }


@pytest.fixture
def core():
    workers = {"ubatch_steps": [[(1, "disabled", 5)]], "graph_steps": [{"full": 4, "none": 1}]}
    call = AsyncMock(side_effect=workers.get)
    return Mock(client=Mock(engine_ranks_managed=[0], collective_rpc_async=call))


@pytest.fixture
def engine(core, monkeypatch):
    monkeypatch.setattr(rank, "VllmStats", Mock())
    monkeypatch.setattr(metrics, "scheduler_metrics", lambda *_: [])
    engine = rank.Rank(core, Mock(), log_stats=False)
    engine.status, engine.read_status = None, AsyncMock()
    return engine


async def values(engine, name, label=None):
    samples = (sample for family in await engine.metrics() for sample in family.samples)
    return {s.labels.get(label): s.value for s in samples if s.name == f"thinkserve_{name}_total"}


async def test_failovers_are_counted_by_cause_from_zero(engine):
    await engine.record_usage([Failover("link_reset"), Failover("loop_lost")])
    await engine.record_usage([Failover("link_reset")])
    by_cause = await values(engine, "failovers", "cause")
    assert by_cause == {"engine_died": 0, "link_reset": 2, "loop_lost": 1}


async def test_steps_are_counted_by_graph_from_zero(engine):
    assert await values(engine, "steps", "graph") == {"full": 4, "piecewise": 0, "none": 1}


async def test_probes_and_continuations_do_not_count_as_hits_of_the_prompt_cache(core, engine):
    async def generate(request, deliver):
        prefill = PrefillStats()
        prefill.set(len(request.core.prompt_token_ids), 64, 0)
        for each in (prefill, None):
            deliver(Mock(output=Mock(prefill_stats=each)))

    core.generate = generate
    for lane, length in {Lane.NORMAL: 1064, Lane.PROBE: 84, Lane.CONTINUATION: 67}.items():
        request = GenerationRequest(Mock(prompt_token_ids=[0] * length, arrival_time=0), lane)
        await engine.generate(request, "pool", Mock())
    assert await values(engine, "prompt_cache_tokens", "result") == {"hit": 64, "miss": 1000}


async def test_a_prefill_rank_counts_no_prompt_and_shows_no_autopilot(core, engine):
    prefill = rank.Rank(core, Mock(), log_stats=False, role="prefill")
    prefill.status, prefill.read_status = Mock(held_for_transfer=2), AsyncMock()
    usual, own = [{family.name for family in await each.metrics()} for each in (engine, prefill)]
    assert own - usual == {"thinkserve_prefills_held", "thinkserve_prefill_busy_seconds"}
    assert {"thinkserve_prompt_cache_tokens", "thinkserve_autopilot_enabled"} <= usual - own


async def test_refused_probes_are_counted_by_reason(core, engine):
    endings = [
        (FinishReason.ABORT, NO_ROOM),
        (FinishReason.ABORT, NO_ROOM),
        (FinishReason.ABORT, None),
        (FinishReason.STOP, 13),
    ]

    async def generate(request, deliver):
        ending, why = endings.pop()
        fields = {"finish_reason": ending, "stop_reason": why}
        deliver(Mock(output=EngineCoreOutput("probe", [], **fields)))

    core.generate = generate
    while endings:
        request = GenerationRequest(Mock(prompt_token_ids=[0], arrival_time=0), Lane.PROBE)
        await engine.generate(request, "pool", Mock())
    refused = await values(engine, "adaptive_refused_probes", "reason")
    assert refused == {"no_room": 2, "not_cached": 0}
