"""A model with `groups: 0`, as a Gateway wakes it, waits for it and reports on it."""

import asyncio
import hashlib
import json
import pickle
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import yaml

from cluster.messages import KeptConfig
from deployments.engine.kept_config import restored, without_secrets
from deployments.gateway import availability, model_keeper, serve_watch
from deployments.gateway.http import first_start
from deployments.patches.serve_wake import StartStatus
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.rig import pickled_config
from tests.deployments.gateway.several import several_models
from tests.deployments.gateway.test_several_models import ADMIN, BODIES, complete, states
from tests.support.models import tiny_dense

NO_MEMORY = StartStatus(failure="It failed 3 times. Error:\nTraceback\nRuntimeError: No memory")
BOTH_WAYS = pytest.mark.parametrize("has_run", [False, True], ids=["never ran", "has run"])


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(model_keeper, "_IDLE_POLL_S", 0.01)
    monkeypatch.setattr(availability, "_REPORT_PERIOD_S", 0.01)
    monkeypatch.setattr(serve_watch, "_PERIOD_S", 0.01)


def controller_with(kept):
    async def remote(model, config_hash):
        return kept

    async def no_answer():
        raise TimeoutError

    methods = {"kept_config": remote, "tenants_overview": no_answer}
    return SimpleNamespace(**{name: SimpleNamespace(remote=f) for name, f in methods.items()})


@asynccontextmanager
async def sleeping(has_run, wait_s=60, options=None, **arguments):
    """`has_run` means on another Gateway: this one has only what the Controller kept."""
    own = {"max_model_len": 64, "served_model_name": ["small", "alias"], **(options or {})}
    config = pickle.loads(pickled_config({"model": tiny_dense(), **own}))
    kept = KeptConfig(without_secrets(config), None) if has_run else None
    async with several_models(controller=controller_with(kept), **arguments) as rig:
        rig.deploy(small=own | {"sleeps": wait_s})
        await rig.keeper.wait_for_those_that_are_up()
        rig.model = rig.parts.catalog.wanted["small"]
        assert (rig.model.app is not None) == has_run
        yield rig


def is_needed(rig):
    return rig.needed["small"][-1:] == [True]


async def waiting(rig, request, count=1):
    task = asyncio.create_task(request)
    await eventually(lambda: task.done() or rig.model.engines._users >= count)
    assert not task.done(), task.result().text
    await eventually(lambda: is_needed(rig))
    return task


@asynccontextmanager
async def streams_after_a_keep_alive(rig, text="Hi"):
    """The remaining lines of a stream on each API."""
    responses, lines = [], {}
    try:
        for path, body in BODIES.items():
            body = json.loads(json.dumps(body).replace("Hi", text)) | {
                "model": "small",
                "stream": True,
            }
            request = rig.http.build_request("POST", path, json=body)
            responses.append(response := await rig.http.send(request, stream=True))
            assert response.status_code == 200, path
            assert response.headers["content-type"].startswith("text/event-stream")
            lines[path] = response.aiter_lines()
            async for line in lines[path]:
                if line.startswith(":"):
                    break
            else:
                pytest.fail(f"{path} ended with no keep-alive.")
        yield lines
    finally:
        for response in responses:
            await response.aclose()


async def events_in(lines):
    data = [line[6:] async for line in lines if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"]


@BOTH_WAYS
async def test_a_request_wakes_the_model_and_it_is_needed_until_that_has_ended(has_run):
    async with sleeping(has_run) as rig:
        assert await states(rig) == {"small": "asleep", "alias": "asleep"}
        for _ in range(2):
            reply = await waiting(rig, complete(rig, "alias", 3))
            assert (await states(rig))["small"] == "loading"
            assert (await rig.http.get("/health")).status_code == 200
            await rig.start_engine("small")
            assert (await reply).json()["usage"]["completion_tokens"] == 3
            await eventually(lambda: not is_needed(rig))
            await rig.kill_engine("small")
            assert (await states(rig))["small"] == "asleep"


async def test_a_request_that_comes_while_the_last_group_drains_waits_for_the_next():
    async with sleeping(has_run=True) as rig:
        old, replicas = await rig.start_engine("small"), rig.replicas["small"]
        old.running.clear()
        last = await waiting(rig, complete(rig, "small"))
        await eventually(lambda: old.active)
        del replicas.members[old.name]  # Serve has begun to stop it.
        replicas.announce()
        late = await waiting(rig, complete(rig, "small"), 2)
        old.running.set()
        assert (await last).status_code == 200
        new = await rig.start_engine("small")
        assert (await late).status_code == 200
        assert (len(old.requests), len(new.requests)) == (1, 1)


async def test_a_sleeping_model_that_cannot_be_built_does_not_hold_up_a_new_gateway(monkeypatch):
    monkeypatch.setattr(model_keeper, "_LONGEST_BUILD_S", 0)
    silent = SimpleNamespace(remote=lambda *_: asyncio.Future())
    async with several_models(controller=SimpleNamespace(kept_config=silent)) as rig:
        rig.deploy(small={"sleeps": 60})
        await asyncio.wait_for(rig.keeper.wait_for_those_that_are_up(), 30)
        assert await states(rig) == {"small": "asleep"}


async def test_background_work_keeps_the_model_awake(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    async with sleeping(has_run=True) as rig:
        engine = await rig.start_engine("small")
        engine.running.clear()
        body = BODIES["/v1/responses"] | {"background": True, "service_tier": "flex"}
        assert (await rig.http.post("/v1/responses", json=body)).json()["status"] == "queued"
        await eventually(lambda: engine.active and len(rig.needed["small"]) > 5)
        assert all(rig.needed["small"])
        engine.running.set()
        await eventually(lambda: not is_needed(rig))


@BOTH_WAYS
async def test_streams_get_keep_alives_and_then_their_reply_on_every_api(has_run):
    async with (
        sleeping(has_run, sse_keep_alive_interval=1) as rig,
        streams_after_a_keep_alive(rig) as streams,
    ):
        await rig.start_engine("small")
        for path, lines in streams.items():
            events = await events_in(lines)
            assert not any(event.get("error") for event in events), path
            assert '"a' in json.dumps(events).replace('"assistant', ""), path


@BOTH_WAYS
async def test_a_failed_start_ends_the_waits_and_a_later_request_tries_again(has_run):
    async with sleeping(has_run, sse_keep_alive_interval=1) as rig:
        whole = await waiting(rig, complete(rig, "small"))
        async with streams_after_a_keep_alive(rig) as streams:
            rig.statuses["small"] = NO_MEMORY
            for path, lines in streams.items():
                error = (await events_in(lines))[-1]["error"]
                assert error["message"] == "The model `small` failed to start.", path
                assert error["type"] in ("ServiceUnavailableError", "overloaded_error"), path
        await eventually(lambda: not is_needed(rig))
        reports = len(rig.needed["small"])
        for response in await whole, await complete(rig, "small"):
            assert response.status_code == 503 and "`small` failed to start" in response.text
        assert len(rig.needed["small"]) == reports  # So Serve goes to zero, and starts afresh.

        del rig.statuses["small"]
        await eventually(lambda: not rig.model.engines.refusal())
        shown = (await rig.http.get("/admin/models", headers=ADMIN)).json()
        assert shown == {
            "models": {"small": {"state": "failed", "cause": "RuntimeError: No memory"}}
        }
        reply = await waiting(rig, complete(rig, "small"))
        await rig.start_engine("small")
        assert (await reply).status_code == 200


@BOTH_WAYS
async def test_a_wait_ends_at_the_limit_and_the_start_goes_on(has_run):
    async with sleeping(has_run, wait_s=0.05) as rig:
        response = await complete(rig, "small")
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "`small` is still loading after 0.05 s (cluster.failover_wait_s)" in response.text
        reports = len(rig.needed["small"])
        await eventually(lambda: len(rig.needed["small"]) > reports + 5)
        assert is_needed(rig)


@BOTH_WAYS
async def test_waiting_requests_are_bounded_and_one_that_hangs_up_leaves_its_place(has_run):
    async with sleeping(has_run, settings={"gateway": {"max_requests": 2}}) as rig:
        first, second = [await waiting(rig, complete(rig, "small"), n) for n in (1, 2)]
        refused = await complete(rig, "small")
        assert refused.status_code == 503 and "The model `small` is " in refused.text
        first.cancel()
        await eventually(lambda: rig.model.engines._users == 1)
        third = await waiting(rig, complete(rig, "small"), 2)
        engine = await rig.start_engine("small")
        assert [(await each).status_code for each in (second, third)] == [200, 200]
        assert len(engine.requests) == 2


async def test_large_bodies_that_wait_for_a_first_start_do_not_push_out_small_ones(monkeypatch):
    monkeypatch.setattr(first_start, "MAX_UPLOAD_BYTES", 0)
    async with sleeping(False, settings={"gateway": {"max_body_bytes": 1024}}) as rig:
        body = json.dumps(BODIES["/v1/completions"]).ljust(1020)

        def large():
            json_type = {"content-type": "application/json"}
            return rig.http.post("/v1/completions", content=body, headers=json_type)

        small, oldest = await waiting(rig, complete(rig, "small")), await waiting(rig, large(), 2)
        newest = asyncio.create_task(large())
        assert "too large together" in (await oldest).text
        await rig.start_engine("small")
        assert [(await each).status_code for each in (small, newest)] == [200, 200]


async def test_a_request_that_turns_out_invalid_after_its_stream_began_gets_an_error_event():
    async with (
        sleeping(has_run=False, sse_keep_alive_interval=1) as rig,
        streams_after_a_keep_alive(rig, "Hi " * 99) as streams,
    ):
        await rig.start_engine("small")
        for path, lines in streams.items():
            (event,) = await events_in(lines)
            assert "64" in event["error"]["message"], path
            assert event["error"].get("code", 400) == 400, path


@BOTH_WAYS
async def test_only_a_request_that_may_use_the_model_wakes_it(has_run, tmp_path):
    def entry(key, **settings):
        return {"key_sha256": [hashlib.sha256(key.encode()).hexdigest()], **settings}

    tenants = {"other": entry("o", models=["big"]), "own": entry("k")}
    (path := tmp_path / "tenants.yaml").write_text(yaml.safe_dump(tenants))
    other, own, bad = ({"Authorization": f"Bearer {key}"} for key in "okx")
    async with sleeping(has_run, settings={"gateway": {"tenants_file": str(path)}}) as rig:
        http = rig.http
        for expected, request in [
            (404, complete(rig, "small", headers=other)),
            (404, complete(rig, None, headers=other)),
            (401, complete(rig, "small", headers=bad)),
            (400, http.post("/v1/completions", content=b"{", headers=own)),
            (405, http.options("/v1/completions?model=small")),
            (200, http.get("/v1/models", headers=own)),
            (200, http.get("/metrics")),
            (200, http.get("/admin/models", headers=ADMIN)),
            (200, http.post("/admin/prefix-cache/reset?model=small", headers=ADMIN)),
        ]:
            assert (response := await request).status_code == expected, response.request
        for route in ("/health", "/health_generate"):
            assert (await http.get(route)).status_code == 200
            assert (await http.get(f"{route}?model=small")).json()["state"] == "asleep"
        for route in ("/health", "/health_generate", "/kv_event_sources", "/metrics"):
            assert (await http.get(f"{route}?model=alias")).status_code == 404
        assert not rig.needed


async def test_a_model_that_has_run_tokenizes_and_refuses_bad_requests_in_its_sleep():
    async with sleeping(has_run=True) as rig:
        tokenized = await rig.http.post("/tokenize", json={"model": "small", "prompt": "Hi"})
        assert tokenized.json()["max_model_len"] == 64
        for bad in ({"prompt": "Hi " * 99}, {"prompt": "Hi", "temperature": -1}, {"n": "x"}):
            response = await rig.http.post("/v1/completions", json=bad | {"stream": True})
            assert response.status_code == 400
        assert not rig.needed


@BOTH_WAYS
async def test_a_redeploy_of_the_model_ends_the_waits_for_engines_that_will_never_start(has_run):
    async with sleeping(has_run) as rig:
        reply = await waiting(rig, complete(rig, "small"))
        rig.deploy()
        response = await reply
        assert response.status_code == 503 and "removed by a redeploy" in response.text
        await eventually(lambda: rig.disconnected == ["small"] and not is_needed(rig))


async def test_states_follow_serve_and_are_a_gauge():
    async def gauge():
        lines = (await rig.http.get("/metrics")).text.splitlines()
        ones = [each for each in lines if each.startswith("thinkserve_model_state{")]
        assert len(ones) == 8
        return [each.partition("model_name=")[2] for each in ones if each.endswith(" 1.0")]

    async with several_models(controller=controller_with(None)) as rig:
        rig.deploy(big={}, small={"sleeps": 60})
        big, small = rig.parts.catalog
        assert await gauge() == ['"big",state="loading"} 1.0', '"small",state="asleep"} 1.0']
        rig.statuses = {"big": NO_MEMORY, "small": StartStatus(is_starting=True)}
        await eventually(lambda: (big.state, small.state) == ("failed", "loading"))
        assert await gauge() == ['"big",state="failed"} 1.0', '"small",state="loading"} 1.0']
        for response in await complete(rig, "big"), await rig.http.get("/health?model=big"):
            assert response.json()["error"]["message"] == "The model `big` failed to start."
        await rig.start_engine("big")
        assert big.state == "ready"


def test_the_kept_config_holds_no_secret():
    options = {"hf_token": "hf_secret", "model_loader_extra_config": {"s3_key": "s3_secret"}}
    whole = pickled_config({"model": tiny_dense(), **options})
    kept = without_secrets(pickle.loads(whole))
    assert b"hf_secret" in whole and b"s3_secret" in whole
    assert b"_secret" not in kept
    assert restored(kept, "hf_secret").model_config.hf_token == "hf_secret"
