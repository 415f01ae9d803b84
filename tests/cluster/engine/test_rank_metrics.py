from unittest.mock import AsyncMock, Mock

from cluster import metrics
from cluster.engine import rank
from cluster.messages import Failover


async def test_failovers_are_counted_by_cause_from_zero(monkeypatch):
    monkeypatch.setattr(rank, "VllmStats", Mock())
    monkeypatch.setattr(metrics, "scheduler_metrics", lambda *_: [])
    engine = rank.Rank(Mock(client=Mock(engine_ranks_managed=[0])), Mock(), log_stats=False)
    engine.status, engine.read_counters = None, AsyncMock()

    await engine.record_usage([Failover("link_reset"), Failover("loop_lost")])
    await engine.record_usage([Failover("link_reset")])
    samples = (sample for family in await engine.metrics() for sample in family.samples)
    by_cause = {
        s.labels["cause"]: s.value for s in samples if s.name == "thinkserve_failovers_total"
    }
    assert by_cause == {"engine_died": 0, "link_reset": 2, "loop_lost": 1}
