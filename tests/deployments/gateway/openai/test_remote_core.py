import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.engine import EngineCoreOutput

from cluster.stream import Delta, GenerationFailed
from deployments.gateway.openai.remote_core import RemoteCore
from tests.cluster.stand_ins import request


class Backlog:
    """Each stream's deltas have all arrived, as when a Gateway has fallen behind."""

    def __init__(self, steps_by_request, failing):
        self._steps_by_request, self._failing = steps_by_request, failing

    async def generate(self, asked):
        for token, (engine, timestamp) in enumerate(self._steps_by_request[asked.id]):
            yield Delta(EngineCoreOutput(asked.id, [token]), engine, timestamp)
        if asked.id in self._failing:
            raise GenerationFailed("Lost.")


def steps_for_vllm(steps_by_request, failing=()):
    async def read():
        core = RemoteCore(Backlog(steps_by_request, failing))
        for request_id in steps_by_request:
            await core.add_request_async(request(request_id, params={"extra_args": None}).core)
        steps, unread = [], sum(map(len, steps_by_request.values())) + len(failing)
        while unread:
            steps.append(await asyncio.wait_for(core.get_output_async(), 30))
            unread -= len(steps[-1].outputs)
        return steps

    return asyncio.run(read())


def test_a_backlog_reaches_vllm_in_the_steps_that_made_it():
    east, west = ([(engine, at) for at in (1.0, 2.0)] for engine in ("east", "west"))
    steps = steps_for_vllm({"a": east, "b": west, "c": east, "d": west, "late": east[1:]})
    assert [
        (step.engine_index, step.timestamp, [output.request_id for output in step.outputs])
        for step in steps
    ] == [
        ("east", 1.0, ["a", "c"]),
        ("east", 2.0, ["a", "c", "late"]),
        ("west", 1.0, ["b", "d"]),
        ("west", 2.0, ["b", "d"]),
    ]


STEPS = st.lists(st.tuples(st.sampled_from(["east", "west"]), st.sampled_from([1.0, 2.0, 3.0])))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.fixed_dictionaries(dict.fromkeys("abc", STEPS)), st.sets(st.sampled_from("abc")))
def test_a_stream_keeps_its_order_across_engines_clocks_and_failures(steps_by_request, failing):
    seen = {request_id: [] for request_id in steps_by_request}
    for step in steps_for_vllm(steps_by_request, failing):
        for output in step.outputs:
            made = (*output.new_token_ids, step.engine_index, step.timestamp)
            seen[output.request_id].append("failed" if output.error else made)
    for request_id, steps in steps_by_request.items():
        tokens = [(token, *step) for token, step in enumerate(steps)]
        assert seen[request_id] == tokens + ["failed"] * (request_id in failing)
