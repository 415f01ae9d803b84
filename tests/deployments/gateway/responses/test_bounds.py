"""The store keeps within its size and its age."""

import asyncio
import gc
import os
import tracemalloc

import pytest

from deployments.gateway.responses.handover import Begin, End, Heir, Pieces
from deployments.gateway.responses.record import (
    END_OF_EVENT,
    PAGE_BYTES,
    Head,
    Key,
    pieces_of_event,
)
from deployments.gateway.responses.store import Store
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.responses.rig import create, events_of, gateways, get, made
from tests.deployments.gateway.rig import gateway


def put(store, name, size, made_at=None):
    record = store.open(Key("tenant", name), made_at)
    store.write(record, "completed", {"reply": [os.urandom(size)], "history": [os.urandom(9)]})
    store.finish(record)


def names_in(store):
    return {record.key.id for record in store}


@pytest.mark.parametrize("size", [100, 100_000])
async def test_what_the_store_really_holds_is_within_its_size(size):
    store = Store(capacity := 2**21, 60)
    tracemalloc.start()
    try:
        for number in range(3 * capacity // (size + 1000)):
            put(store, f"resp_{number:032}", size)
            await asyncio.sleep(0)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert capacity / 2 < held < capacity


async def test_a_response_that_can_never_fit_costs_no_other():
    store = Store(100_000, 60)
    put(store, "small", 100)
    put(store, "huge", 100_000)
    assert names_in(store) == {"small"}


async def test_an_inherited_response_is_unknown_until_whole_and_keeps_its_place_by_age():
    store = Store(100_000, 60)
    put(store, "own", 40_000, made_at=2)
    heir, head = Heir(store, True), Head(Key("tenant", "older"), 1, "completed", 40_000, False)
    await heir.inherit_responses("g", [Begin(head), Pieces(head, "reply", [bytes(40_000)])])
    assert await store.find_response(head.key) is None
    await heir.inherit_responses("g", [End(head, 0)])
    assert await store.find_response(head.key) == head
    put(store, "new", 40_000, made_at=3)
    assert names_in(store) == {"own", "new"}


@pytest.mark.parametrize("size", range(PAGE_BYTES - 3, PAGE_BYTES + 2))
def test_only_the_last_piece_of_an_event_ends_it(size):
    pieces = pieces_of_event(event := b"x" * size + END_OF_EVENT)
    assert b"".join(pieces) == event
    assert [each.endswith(END_OF_EVENT) for each in pieces].index(True) == len(pieces) - 1


async def test_a_response_ages_from_its_end_and_also_after_it_has_moved():
    async with gateways(2, {"max_stored_age_s": 1}) as (serve, first, second):
        first.engines[0].running.clear()
        running = await made(first, background=True)
        finished = await made(second)
        await eventually(lambda: not second.responses.store.total)
        assert (await get(first, finished["id"])).status_code == 404
        assert (await get(second, running["id"])).status_code == 200

        store = second.responses.store
        store.max_age_s = first.responses.store.max_age_s = 1000
        first.engines[0].running.set()
        await eventually(lambda: not first.responses.store.running)
        first.responses.store.finish(*first.responses.store, age_s=400)
        serve.unlist(first)
        await serve.exit(first)
        assert 400 < store.age_of(*store) < 500


async def test_a_background_response_that_outgrows_the_store_is_stopped():
    async with gateway({"gateway": {"max_stored_bytes": 12_000}}, api_key=["a", "b"]) as rig:
        rig.http.headers["x-api-key"] = "a"
        reply = await create(rig, background=True, metadata={"notes": "x" * 12_000})
        assert (reply.status_code, "max_stored_bytes" in reply.text) == (400, True)
        fields = {"background": True, "stream": True, "max_output_tokens": 100}
        reply = await create(rig, **fields)
        assert [event["type"] async for event in events_of(reply)][-1] == "error"
        await eventually(lambda: not rig.engines[0].active and not rig.responses.store.running)
        assert rig.responses.store.total == 0


@pytest.mark.parametrize(
    ("limit", "value"), [("max_text_chars", 2048), ("max_messages", 4), ("max_body_bytes", 2600)]
)
async def test_follow_ups_cannot_grow_a_conversation_past_a_requests_limits(limit, value):
    async with gateway({"gateway": {limit: value}}) as rig:
        turn = {"input": "word " * 160, "truncation": "auto"}
        for _ in range(3):
            turn["previous_response_id"] = (await made(rig, **turn))["id"]
        refusal = await create(rig, **turn | {"input": "Hi"})
    error = refusal.json()["error"]
    assert (refusal.status_code, error["param"]) == (400, "previous_response_id")
    assert f"gateway.{limit}" in error["message"]
