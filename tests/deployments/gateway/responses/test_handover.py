"""A scale-down or a redeploy loses no response."""

import asyncio

from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.responses.rig import (
    RESPONSES,
    A,
    B,
    create,
    events_of,
    following,
    gateways,
    get,
    made,
    start_stream,
)


async def test_a_gateway_that_leaves_hands_over_what_it_has_and_what_it_still_makes():
    async with gateways(2) as (serve, leaving, staying):
        early = await made(leaving)
        await start_stream(leaving, "running")
        serve.unlist(leaving)
        await eventually(lambda: len(list(staying.responses.store)) == 1)  # It may yet be killed.
        late = await serve.add()
        await eventually(lambda: leaving.name in late.peers.others())

        exiting = asyncio.create_task(serve.exit(leaving))
        async with following(late, "running") as reply:
            assert not exiting.done()
            leaving.engines[0].running.set()
            *_, last = [event async for event in events_of(reply)]
        await exiting
        assert last["type"] == "response.incomplete"

        serve.unlist(staying)
        await serve.exit(staying)
        assert (await get(late, early["id"])).json() == early
        assert (await get(late, "running")).json() == last["response"]
        await made(late, previous_response_id="running")


async def test_gateways_with_nobody_to_take_their_responses_exit_at_once(monkeypatch):
    async with gateways(2) as (serve, first, second):
        monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "0")
        with_no_store = await serve.add()
        assert (await get(first, "never-made")).status_code == 404
        for rig in (first, second):
            await start_stream(rig, rig.name)
        serve.unlist(first, second)
        await asyncio.gather(serve.exit(first), serve.exit(second))
        assert not list(with_no_store.responses.store)
        for rig in (first, second):
            rig.engines[0].running.set()


async def test_a_response_stays_its_keys_when_a_redeploy_renumbers_the_keys():
    async with gateways(1, api_key=["a", "b", "c"]) as (serve, old):
        for key, name in ((A, "of-a"), (B, "of-b")):
            await create(old, key, request_id=name)
        new = await serve.add(api_key=["b", "c"])
        serve.unlist(old)
        await serve.exit(old)
        statuses = [
            (await new.http.get(f"{RESPONSES}/{name}", headers={"x-api-key": key})).status_code
            for key in "bc"
            for name in ("of-a", "of-b")
        ]
    assert statuses == [404, 200, 404, 404]
