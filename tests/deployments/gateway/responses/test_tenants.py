"""To a tenant, another's stored response does not exist."""

from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.responses.rig import RESPONSES, A, B, create, every_use_of, gateways
from tests.deployments.gateway.rig import gateway


async def test_another_tenants_response_is_as_unknown_as_one_that_was_never_made():
    async with gateways(2, api_key=["a", "b"]) as (_, first, second):
        unknown = await every_use_of(first, B, "mine")
        assert {status for status, _ in unknown} == {404}
        await create(first, A, request_id="mine", background=True, stream=True)
        for rig in (first, second):
            assert await every_use_of(rig, B, "mine") == unknown
        await create(second, B, request_id="mine")
        for rig in (first, second):
            statuses = [status for status, _ in await every_use_of(rig, A, "mine")]
            assert statuses == [200, 200, 400, 200]


async def test_two_tenants_may_choose_the_same_id():
    async with gateway(api_key=["a", "b"]) as rig:
        engine = rig.engines[0]
        engine.running.clear()
        for tenant, text in ((A, "a secret"), (B, "a lie")):
            await create(rig, tenant, request_id="same", input=text, background=True)
        await eventually(lambda: len(engine.active) == 2)
        assert (await rig.http.post(f"{RESPONSES}/same/cancel", headers=B)).is_success
        await eventually(lambda: engine.active == {engine.requests[0].id})
        engine.running.set()
        while (await rig.http.get(f"{RESPONSES}/same", headers=A)).json()["status"] == "queued":
            pass
        assert (await create(rig, A, previous_response_id="same")).is_success
    first, _, follow_up = (each.core.prompt_token_ids for each in engine.requests)
    assert follow_up[: len(first) - 2] == first[:-2]


async def test_a_tenant_that_fills_the_store_loses_only_its_own_oldest_responses():
    async with gateway({"gateway": {"max_stored_bytes": 60_000}}, api_key=["a", "b"]) as rig:
        await create(rig, A, request_id="0")
        for number in range(30):
            assert (await create(rig, B, request_id=str(number))).is_success
        asked = ((A, 0), (B, 0), (B, 29))
        replies = [await rig.http.get(f"{RESPONSES}/{n}", headers=key) for key, n in asked]
    assert [each.status_code for each in replies] == [200, 404, 200]
