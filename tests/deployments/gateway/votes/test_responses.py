"""Votes on the Responses API: stored, in the background, and with built-in tools."""

import json

import pytest
from vllm.entrypoints.launchers.api_server import app_state

from deployments.gateway.openai import app
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.openai.test_reports import Python, retrieved
from tests.deployments.gateway.reciting import answer_in_response, post
from tests.deployments.gateway.votes.rig import says, stalls, votes

RESPONSES = "/v1/responses"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("background", [False, True])
async def test_a_stored_response_has_the_winner_and_counts_each_sample_once(
    background, stream, serve
):
    body = {"input": "a", "store": True, "background": background, "stream": stream}
    async with serve(says(41), says(42)) as (rig, engine):
        reply = await post(rig.http, RESPONSES, body | votes(3))
        id_ = reply[0]["response"]["id"] if stream else reply["id"]
        await retrieved(rig.http, id_)
        stored = await retrieved(rig.http, id_)
    answer = answer_in_response(stored)
    assert (answer.text, answer.report["vote"]["answers"]) == (says(42)[-1], {"42": 2, "41": 1})
    assert stored["usage"]["output_tokens"] == len(engine.written)


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_a_background_response_ends_its_samples_and_frees_their_places(
    stream, serve
):
    body = {"model": "m", "input": "a", "background": True, "request_id": "mine"}
    async with serve(stalls(), settings={"gateway": {"max_requests": 4}}) as (rig, engine):
        async with rig.http.stream("POST", RESPONSES, json=body | votes() | {"stream": stream}):
            await eventually(lambda: len(engine.active) == 4)
        assert (await rig.http.post(f"{RESPONSES}/mine/cancel")).status_code == 200
        await eventually(lambda: not engine.active)
        engine.scripts = [says(42)]
        await post(rig.http, "/v1/completions", {"prompt": "a", "n": 4})


async def test_each_round_with_a_built_in_tool_has_its_own_vote(serve, monkeypatch):
    ran = []

    class Tool(Python):
        async def call_tool(self, name, arguments):
            ran.append(arguments["code"])
            engine.scripts = [says(42)]
            return await super().call_tool()

    async def with_a_tool_server(client, state, *args):
        await app_state.init_app_state(client, state, *args)
        state.openai_serving_responses.tool_server = Tool()

    def runs(code):
        call = json.dumps({"name": "code_interpreter", "arguments": {"code": code}})
        return [*says(0)[:3], "<tool_call>", call, "</tool_call>"]

    monkeypatch.setenv("VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT", "1")
    monkeypatch.setattr(app, "init_app_state", with_a_tool_server)
    tools = [{"type": "code_interpreter", "container": {"type": "auto"}}]
    body = {"input": "a", "tools": tools, "adaptive_compute": {"votes": 3}}
    async with serve(runs("odd"), runs("usual")) as (rig, engine):
        response = await post(rig.http, RESPONSES, body)
    assert (ran, answer_in_response(response).text) == (["usual"], says(42)[-1])
    assert len(engine.requests) == 3 + 2
    assert response["usage"]["output_tokens"] == len(engine.written)
