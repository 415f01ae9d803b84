"""AdaptiveCompute for a sleeping model, which starts before any engine."""

import asyncio

from cluster.routing.pool import EnginePool
from deployments.adaptive.answer_writer import AnswerWriter
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.first_engine import LoopOnceStarted
from deployments.adaptive.under_load import Shedding
from tests.cluster.stand_ins import CountingEngine, Replicas, request


class UnreadableEngine(CountingEngine):
    async def pickled_config(self):
        return b"no config"


async def test_a_request_waits_for_the_first_engine_and_thinks_in_full_if_no_loop_can_be_built():
    replicas, settings, deltas = Replicas(), AdaptiveSettings(), []
    loop = LoopOnceStarted(EnginePool(replicas.follow()), settings, Shedding(), AnswerWriter())
    building = asyncio.create_task(loop.build_or_do_without())
    asked = request(max_tokens=3, adaptive=options_for(settings, ""))
    generating = asyncio.create_task(loop.generate(asked, deltas.append))
    (await replicas.add("e0", UnreadableEngine("e0"))).step(3)
    replicas.announce()
    await asyncio.gather(building, generating)
    assert [delta.output.new_token_ids for delta in deltas] == [[1], [2], [3]]
    replicas.close()
