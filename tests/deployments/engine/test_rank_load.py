"""What a rank tells the pools of its room."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

from cluster.messages import RankRoom
from deployments.engine import rank
from tests.cluster.stand_ins import eventually, request
from thinkserve.bench.common.idle_scheduler import idle_status


async def test_a_rank_holds_what_its_last_step_used_and_nothing_once_it_is_idle(monkeypatch):
    monkeypatch.setattr(rank, "VllmStats", Mock())
    core = Mock(client=Mock(engine_ranks_managed=[0]), generate=lambda *_: asyncio.Future())
    engine = rank.Rank(core, Mock(cache_config=Mock(kv_cache_size_tokens=8000)), log_stats=False)
    engine.status, engine.autopilot = idle_status(max_num_seqs=16, budget=64), MagicMock()
    stream = asyncio.create_task(engine.generate(request(), "pool", print))
    await eventually(lambda: engine.report_load().ordinary)
    engine.record_step(SimpleNamespace(kv_cache_usage=0.75))
    assert engine.report_load().room == RankRoom(slots=16, capacity=8000, held=6000)
    stream.cancel()
    await asyncio.wait([stream])
    assert engine.report_load().room == RankRoom(slots=16, capacity=8000, held=0)


async def test_the_pools_hear_of_fewer_slots_before_the_operator_does(monkeypatch):
    lowered, heard = idle_status(max_num_seqs=1, budget=64), []
    monkeypatch.setattr(rank, "VllmStats", Mock())
    monkeypatch.setattr(rank, "reconfigure", AsyncMock(return_value=[lowered]))
    core = Mock(client=Mock(engine_ranks_managed=[0]))
    engine = rank.Rank(core, Mock(cache_config=Mock(kv_cache_size_tokens=8000)), log_stats=False)
    engine.status, engine.on_new_load = idle_status(max_num_seqs=16, budget=64), heard.append
    await engine.reconfigure(lowered.config, 1)
    assert [load.room.slots for load in heard] == [1]
