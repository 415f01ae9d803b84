import asyncio
import itertools
from collections import Counter

import pytest
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient
from vllm.entrypoints.serve.instrumentator import metrics as vllm_instrumentator

from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet
from deployments.gateway.http.reporting.peers import Peers
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.failing import BODIES, FailingEngine
from tests.deployments.gateway.rig import gateway

COMPLETIONS = "/v1/completions"
ERRORS, ABORTS = "thinkserve_request_errors_total", "thinkserve_request_aborts_total"


async def samples(rig):
    page = (await rig.http.get("/metrics")).raise_for_status().text
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


async def counts(rig, name, *labels):
    """The sums of `name` by `labels`, without those that are zero."""
    totals = Counter()
    for sample in await samples(rig):
        if sample.name == name:
            totals[" ".join(sample.labels[label] for label in labels)] += sample.value
    return +totals


async def test_the_http_series_have_the_names_and_labels_of_vllm_serve(monkeypatch):
    registry, app = CollectorRegistry(), FastAPI()
    with monkeypatch.context() as patched:
        patched.setattr(vllm_instrumentator, "get_prometheus_registry", lambda: registry)
        vllm_instrumentator.attach_router(app)
    app.get("/v1/responses/{response_id}", status_code=404)(lambda response_id: {})
    paths = ("/v1/responses/resp_1", "/nowhere", "/metrics")
    for path in paths:
        TestClient(app).get(path)
    theirs = [sample for family in registry.collect() for sample in family.samples]

    async with gateway() as rig:
        for path in paths:
            await rig.http.get(path)
        ours = [sample for sample in await samples(rig) if sample.name.startswith("http_")]
    assert {(s.name, *sorted(s.labels.items())) for s in theirs if "_created" not in s.name} == {
        (s.name, *sorted(s.labels.items() - {("gateway", "0")})) for s in ours
    }


async def test_refusals_are_counted_under_bounded_labels_even_with_no_engine():
    key = {"Authorization": "Bearer key"}
    async with gateway({"gateway": {"max_body_bytes": 1024}}, api_key="key") as rig:
        await rig.http.post(COMPLETIONS, json=BODIES[COMPLETIONS], headers=key)
        rig.replicas.endpoints["e0"].close()
        await eventually(lambda: not rig.pool.can_generate)
        replies = [
            await rig.http.post(COMPLETIONS, json=BODIES[COMPLETIONS], headers=key),
            await rig.http.post(COMPLETIONS, json=BODIES[COMPLETIONS]),
            await rig.http.post(COMPLETIONS, json={"prompt": "a" * 2000}, headers=key),
            await rig.http.request("PURGE", '/no"where'),
            await rig.http.get("/admin/anything"),
            await rig.http.get("/health"),
        ]
        assert [reply.status_code for reply in replies] == [503, 401, 413, 404, 401, 503]
        assert await counts(rig, "http_requests_total", "method", "handler", "status") == {
            "POST /v1/completions 2xx": 1,
            "POST /v1/completions 5xx": 1,
            "POST /v1/completions 4xx": 2,
            "other none 4xx": 1,
            "GET /admin/{path} 4xx": 1,
        }
        assert await counts(rig, ERRORS, "kind") == {"unavailable": 1, "invalid": 2}


async def test_an_error_is_counted_by_its_kind_also_inside_a_stream():
    kinds = ("invalid", "unavailable", "internal", "fatal")
    async with gateway(engine_class=FailingEngine) as rig:
        for kind, path, stream in itertools.product((None, *kinds), BODIES, (False, True)):
            rig.engines[0].failure = kind and GenerationFailed("It failed.", kind)
            reply = await rig.http.post(path, json=BODIES[path] | {"stream": stream})
            assert (reply.status_code == 200) == (stream or kind is None)
        assert await counts(rig, ERRORS, "kind") == dict.fromkeys(kinds, 2 * len(BODIES))
        assert await counts(rig, ABORTS) == {}


async def test_a_client_that_hangs_up_is_an_abort_and_no_error():
    async with gateway() as rig:
        (engine,) = rig.engines
        engine.running.clear()
        for path, stream in itertools.product(BODIES, (False, True)):
            request = rig.http.build_request("POST", path, json=BODIES[path] | {"stream": stream})
            call = asyncio.create_task(rig.http.send(request, stream=True))
            await eventually(lambda: engine.active)
            if stream:  # Its headers come a moment after the engine has it.
                await (await call).aclose()
            call.cancel()
            await eventually(lambda: not engine.active)
        assert await counts(rig, ABORTS) == {"": 2 * len(BODIES)}
        assert await counts(rig, ERRORS) == {}
        assert await counts(rig, "http_requests_total", "status") == {"2xx": 3, "4xx": 3}


async def test_the_tool_parsers_series_is_exported():
    name, path = "vllm:tool_call_parser_invocations_total", "/v1/chat/completions"
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto"}
    async with gateway(tool_call_parser="hermes", enable_auto_tool_choice=True) as rig:
        before = await counts(rig, name, "mode")
        (await rig.http.post(path, json=BODIES[path] | tools)).raise_for_status()
        assert await counts(rig, name, "mode") - before == {"non_streaming": 1}


@pytest.fixture
async def two_gateways():
    fleets = {"a": Fleet(), "b": Fleet()}
    peers = {name: Peers(name, fleet) for name, fleet in fleets.items()}
    members = [await each.offer("127.0.0.1") for each in peers.values()]
    for fleet in fleets.values():
        fleet.update(members)
        await fleet.wait_until(fleet.is_complete)
    async with gateway(peers=peers["a"]) as a, gateway(peers=peers["b"]) as b:
        yield a, b, peers["b"].endpoint
    for name, fleet in fleets.items():
        fleet.close()
        peers[name].endpoint.close()


async def test_each_gateway_shows_the_counts_of_all_that_answer(two_gateways):
    a, b, endpoint_of_b = two_gateways
    for rig in (a, b, b):
        await rig.http.get("/v1/models")
    for rig in (a, b):
        assert await counts(rig, "http_requests_total", "gateway") == {"a": 1, "b": 2}

    endpoint_of_b.close()
    assert await counts(a, "http_requests_total", "gateway") == {"a": 1}
    up = {s.labels["gateway"]: s.value for s in await samples(a) if s.name.endswith("gateway_up")}
    assert up == {"a": 1, "b": 0}
