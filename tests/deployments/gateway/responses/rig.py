"""Gateways that are linked to each other, and that a stand-in for Serve lists."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

from deployments.gateway.http.reporting.peers import Peers
from tests.cluster.stand_ins import Replicas, eventually
from tests.deployments.gateway.rig import gateway

RESPONSES = "/v1/responses"
A, B = ({"x-api-key": key} for key in "ab")


async def create(rig, tenant=None, **fields):
    body = {"input": "Hi", "max_output_tokens": 2} | fields
    return await rig.http.post(RESPONSES, json=body, headers=tenant)


async def made(rig, **fields):
    return (await create(rig, **fields)).raise_for_status().json()


def get(rig, name, **params):
    return rig.http.get(f"{RESPONSES}/{name}", params=params)


def cancel(rig, name):
    return rig.http.post(f"{RESPONSES}/{name}/cancel")


async def every_use_of(rig, tenant, name):
    replies = [
        await rig.http.get(f"{RESPONSES}/{name}", headers=tenant),
        await rig.http.get(f"{RESPONSES}/{name}?stream=true", headers=tenant),
        await rig.http.post(f"{RESPONSES}/{name}/cancel", headers=tenant),
        await create(rig, tenant, previous_response_id=name),
    ]
    return [(each.status_code, each.text) for each in replies]


async def events_of(reply):
    async for line in reply.aiter_lines():
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))


async def start_stream(rig, name, **fields):
    """Start a background stream, which the engine holds before its first token, and hang up."""
    rig.engines[0].running.clear()
    body = {"input": "Hi", "max_output_tokens": 8, "background": True, "stream": True}
    async with rig.http.stream("POST", RESPONSES, json=body | {"request_id": name} | fields) as r:
        await anext(events_of(r.raise_for_status()))
    await eventually(lambda: rig.engines[0].active)


def following(rig, name, **params):
    return rig.http.stream("GET", f"{RESPONSES}/{name}", params={"stream": True, **params})


class Gateways:
    def __init__(self, stack):
        self.replicas, self._stack = Replicas(), stack

    async def add(self, settings=None, **options):
        name = f"g{len(self.replicas.endpoints)}"
        peers = Peers(name, await self.replicas.fleet())
        starting = gateway({"gateway": settings or {}}, peers=peers, **options)
        rig = await self._stack.enter_async_context(starting)
        rig.name, rig.peers = name, peers
        self.replicas.members[name] = await peers.offer("127.0.0.1")
        self.replicas.endpoints[name] = peers.endpoint
        self.replicas.announce()
        await eventually(lambda: not peers.has_unlinked())
        return rig

    def unlist(self, *rigs):
        """Serve begins to stop them."""
        for rig in rigs:
            del self.replicas.members[rig.name]
        self.replicas.announce()

    async def exit(self, rig):
        await rig.responses.close()
        rig.peers.endpoint.close()


@asynccontextmanager
async def gateways(count, settings=None, **options):
    async with AsyncExitStack() as stack:
        serve = Gateways(stack)
        stack.callback(serve.replicas.close)
        yield serve, *[await serve.add(settings, **options) for _ in range(count)]
