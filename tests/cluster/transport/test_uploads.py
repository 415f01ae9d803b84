"""Images and prompt embeddings, from a Gateway over real links to a `Core`."""

import asyncio
import gc
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldConfig,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.serial_utils import MsgpackEncoder

from cluster.routing.pool import EnginePool
from deployments.gateway.dispatch import Dispatcher
from scheduler_plugin.hints import Lane
from tests.cluster.stand_ins import Replicas, eventually
from tests.cluster.test_token_path import SteppedEngine
from tests.deployments.adaptive.scripted import ScriptedSource, loop_over, make_request

MB = 2**20


def images(count=4, rows=512):
    """As vLLM makes them for Qwen-VL: views of one tensor, each with its grid for M-RoPE."""
    inputs = {
        "pixel_values": torch.randn(count * rows, 1024, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, 2, rows // 2]] * count),
    }
    fields = {
        "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", torch.full([count], rows)),
        "image_grid_thw": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
    }
    items = MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"]
    return [
        MultiModalFeatureSpec(item, "image", f"image-{n}", PlaceholderRange(2 * n, 2))
        for n, item in enumerate(items)
    ]


def request_with(name="r", adaptive=False, **media):
    request = make_request(adaptive, id=name)
    for field, value in media.items():
        setattr(request.core, field, value)
    return request


def as_vllm_sends(value):
    return b"".join(MsgpackEncoder().encode(value))


class Traffic:
    """What clients have written to their links."""

    def __init__(self, monkeypatch):
        self.by_port, self.largest_write = Counter(), 0
        write = asyncio.StreamWriter.write

        def count(writer, data):
            self.by_port[writer.get_extra_info("peername")[1]] += len(data)
            self.largest_write = max(self.largest_write, len(data))
            write(writer, data)

        monkeypatch.setattr(asyncio.StreamWriter, "write", count)

    def megabytes_to(self, replicas, name):
        return round(self.by_port[replicas.members[name].address.port] / MB)


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


@pytest.fixture
async def engine(replicas):
    engine = await replicas.add("a", SteppedEngine())
    yield engine
    engine.running.cancel()


@pytest.fixture
async def send(engine, replicas):
    pool, streams = EnginePool(await replicas.fleet(), wait_s=3600), weakref.WeakSet()

    def send(request):
        streams.add(stream := asyncio.create_task(pool.generate(request, lambda delta: None)))
        return stream

    yield send
    for stream in streams:
        stream.cancel()


def ending(name):
    return EngineCoreOutput(name, [1], finish_reason=FinishReason.STOP)


class ThinkingEngine:
    """Its thinking stops at the end of the script, and waits to be replaced."""

    def __init__(self):
        script = "<think>\n" + "Two and forty make 42.\n\nWait, is that so? " * 200
        self.source = ScriptedSource(script)
        self.requests = self.source.requests

    async def generate(self, request, pool, deliver):
        if request.lane is not Lane.NORMAL:
            return await self.source.generate(request, deliver)
        await self.source.generate(request, lambda delta: delta.output.finished or deliver(delta))
        return await asyncio.Event().wait()


async def test_choices_probes_and_continuations_send_their_images_once(replicas, traffic):
    engine, loops = await replicas.add("rank-1", ThinkingEngine()), Replicas()
    await loops.add("loop", loop_over(EnginePool(await replicas.fleet())))
    gateway, features = Dispatcher(None, await loops.fleet()), images()
    choices = [request_with(name, adaptive=True, mm_features=features) for name in "xyz"]
    async with asyncio.timeout(60):
        await asyncio.gather(*(gateway.generate(each, lambda delta: None) for each in choices))

    lanes = {request.lane for request in engine.requests}
    assert lanes == {Lane.NORMAL, Lane.PROBE, Lane.CONTINUATION}
    assert {as_vllm_sends(r.core.mm_features) for r in engine.requests} == {as_vllm_sends(features)}
    assert traffic.megabytes_to(loops, "loop") == traffic.megabytes_to(replicas, "rank-1") == 4
    loops.close()


async def test_choices_share_their_prompt_embeddings(engine, replicas, send, traffic):
    embeds = torch.randn(2048, 1024)[:512]
    for name in "xyz":
        send(request_with(name, prompt_embeds=embeds))
    await eventually(lambda: len(engine.received) == 3)
    assert all(torch.equal(each.prompt_embeds, embeds) for each in engine.received)
    assert traffic.megabytes_to(replicas, "a") == 2


@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(64, 64).T,
        torch.arange(10)[3::20],
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.ones(4, 4)[:0],
    ],
    ids=["transposed", "strided", "scalar", "mask", "empty"],
)
async def test_any_tensor_arrives_as_it_was(engine, send, tensor):
    send(request_with(prompt_embeds=tensor))
    await eventually(lambda: engine.received)
    torch.testing.assert_close(engine.received[0].prompt_embeds, tensor, rtol=0, atol=0)


async def test_images_that_a_client_named_alike_are_not_mixed_up(engine, send):
    features = {name: images(1) for name in "xy"}
    for name, each in features.items():
        send(request_with(name, mm_features=each))
    await eventually(lambda: len(engine.received) == 2)
    for each in engine.received:
        assert as_vllm_sends(each.mm_features) == as_vllm_sends(features[each.request_id])


async def test_uploads_go_in_small_frames_and_other_requests_pass_them(engine, send, traffic):
    for name in "xyz":
        send(request_with(name, mm_features=images(2, rows=4096)))
    await eventually(lambda: traffic.largest_write >= MB)
    send(request_with("text"))
    await eventually(lambda: len(engine.received) == 4)
    assert engine.received[0].request_id == "text"
    assert traffic.largest_write < 2 * MB


@pytest.mark.parametrize("client_knows", [False, True])
async def test_a_continuation_has_its_images_when_its_parent_has_just_ended(
    engine, send, client_knows
):
    parent = request_with(mm_features=images())
    stream = send(parent)
    await eventually(lambda: engine.received)
    engine.step(ending("r"))
    if client_knows:
        await stream
    send(replace(parent.continued("rest", [1]), lane=Lane.CONTINUATION, parent="r"))
    await eventually(lambda: len(engine.received) == 2)
    assert as_vllm_sends(engine.received[1].mm_features) == as_vllm_sends(parent.core.mm_features)


@pytest.mark.parametrize("is_uploaded", [False, True])
async def test_a_failover_sends_the_images_to_the_next_rank(
    engine, replicas, send, traffic, is_uploaded
):
    send(request_with(mm_features=(features := images(2, rows=4096))))
    await eventually(lambda: engine.received if is_uploaded else traffic.largest_write >= MB)
    other = await replicas.add("b", SteppedEngine())
    replicas.kill("a")
    await eventually(lambda: other.received)
    assert as_vllm_sends(other.received[0].mm_features) == as_vllm_sends(features)
    other.running.cancel()


async def test_an_upload_outlives_the_choice_that_began_it(engine, send, traffic):
    features = images(2, rows=4096)
    first, _ = (send(request_with(name, mm_features=features)) for name in "xy")
    await eventually(lambda: traffic.largest_write >= MB)
    first.cancel()
    await eventually(lambda: engine.received)
    assert as_vllm_sends(engine.received[-1].mm_features) == as_vllm_sends(features)


@pytest.mark.parametrize("how", ["finished", "cancelled"])
async def test_neither_end_keeps_the_images_of_a_request_that_has_ended(engine, send, how):
    def watch(features):
        return weakref.ref(features[0].data["pixel_values"].data)

    stream = send(request := request_with(mm_features=images()))
    await eventually(lambda: engine.received)
    kept = [watch(request.core.mm_features), watch(engine.received.pop().mm_features)]
    engine._core.client.add_request_async.reset_mock()
    gc.disable()  # Replicas collect cycles seldom, and images are large.
    try:
        engine.step(ending("r")) if how == "finished" else stream.cancel()
        del stream, request
        await eventually(lambda: all(each() is None for each in kept))
    finally:
        gc.enable()
