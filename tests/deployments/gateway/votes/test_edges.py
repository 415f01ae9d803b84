"""Which requests get a vote, and what the others are told."""

import asyncio

import pytest

from cluster.messages import LoopReport
from deployments.adaptive.kind_asker import KindAsker
from deployments.gateway.early_exit.live_loop import LiveLoop
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.reciting import MESSAGES, chat, completions
from tests.deployments.gateway.votes.rig import CHAT, after, says, stalls, votes

BY_DEFAULT = {"adaptive_compute": {"votes": 8}}
BOXED = [{"role": "user", "content": "40 + 2? Answer in \\boxed{}."}]
POEM = ["<think>", "Hm.", "</think>", "Roses are red, and so on."]
NO_VOTE = {"started": 1, "finished": 1, "agreeing": 0, "answers": {}}
OBSTACLES = [
    ({"temperature": 0}, "greedy", "greedy"),
    ({"top_k": 1}, "greedy", "greedy"),
    ({"n": 2}, "n must be 1, not 2", "several_choices"),
    ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params", "unsupported"),
]


@pytest.fixture
def model_says(monkeypatch):
    def say(kind):
        async def ask(*_):
            return kind

        monkeypatch.setattr(KindAsker, "ask", ask)

    return say


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_asks_for_an_impossible_vote_is_told_why(stream, serve):
    cases = [(fields | votes(), why) for fields, why, _ in OBSTACLES]
    cases += [(votes(65), "less than or equal to 64"), (votes(vote_rule="x"), "'lead' or 'exact'")]
    cases += [] if stream else [(votes() | {"use_beam_search": True}, "beam search")]
    async with serve(says(42)) as (rig, engine):
        for fields, why in cases:
            body = {"messages": MESSAGES, "stream": stream} | fields
            response = await rig.http.post(CHAT, json=body)
            assert response.status_code == 400, fields
            assert why in response.json()["error"]["message"]
            assert response.json()["error"]["param"].startswith("adaptive_compute.vote")
    assert not engine.requests


async def test_a_default_gives_way_to_such_a_request_and_the_report_says_why(serve):
    async with serve(says(42), settings=BY_DEFAULT) as (rig, engine):
        for fields, _, reason in OBSTACLES:
            engine.requests.clear()
            answers = await chat(rig.http, messages=BOXED, **fields)
            assert len(answers) == len(engine.requests) == fields.get("n", 1)
            assert answers[-1].report["vote"] == NO_VOTE | {"reason": reason}


async def test_a_default_applies_unless_the_request_turns_it_off(serve):
    async with serve(says(42), settings=BY_DEFAULT) as (rig, engine):
        (answer,) = await chat(rig.http, messages=BOXED)
        assert answer.report["vote"]["agreeing"] == 3
        for field in ({"votes": 1}, False):
            engine.requests.clear()
            (answer,) = await chat(rig.http, messages=BOXED, adaptive_compute=field)
            assert (answer.report, len(engine.requests)) == (None, 1)
            assert engine.requests[0].adaptive is None


async def test_max_n_refuses_a_larger_vote_and_shrinks_a_larger_default(serve):
    settings = BY_DEFAULT | {"gateway": {"max_n": 5}}
    async with serve(*map(says, range(8)), settings=settings) as (rig, engine):
        response = await rig.http.post(CHAT, json={"messages": BOXED} | votes(6))
        assert (response.status_code, engine.requests) == (400, [])
        assert "gateway.max_n" in response.json()["error"]["message"]
        (answer,) = await chat(rig.http, messages=BOXED)
    assert answer.report["vote"]["started"] == 5


async def test_an_open_request_gets_one_sample(serve):
    async with serve(says(42)) as (rig, engine):
        (answer,) = await chat(rig.http, **votes(kind="open"))
    assert answer.report["vote"] == NO_VOTE | {"reason": "open"}
    assert len(engine.requests) == 1


@pytest.mark.parametrize("rule", ["lead", "exact"])
async def test_a_request_of_unknown_kind_is_voted_on_only_if_its_first_reply_has_an_answer(
    rule, serve
):
    async with serve(POEM) as (rig, engine):
        (answer,) = await chat(rig.http, **votes(kind=None, vote_rule=rule))
        assert (answer.text, len(engine.requests)) == (POEM[-1], 1)
        assert answer.report["vote"] == NO_VOTE | {"reason": "no_answer"}
        engine.scripts = [says(42)]
        (answer,) = await chat(rig.http, **votes(4, kind=None, vote_rule=rule))
        assert answer.report["vote"]["started"] > 1


async def test_samples_do_not_wait_for_the_first_reply_once_the_model_says_that_it_is_short(
    serve, model_says
):
    model_says("short")
    async with serve(stalls(), says(42)) as (rig, _):
        (answer,) = await chat(rig.http, **votes(kind=None))
    assert answer.report["vote"]["answers"] == {"42": 3}


async def test_under_a_default_an_open_request_streams_as_it_is_written(serve, model_says):
    model_says("open")
    gate, body = asyncio.Event(), {"messages": MESSAGES, "stream": True}
    async with (
        serve(after(gate, 42), settings=BY_DEFAULT) as (rig, engine),
        rig.http.stream("POST", CHAT, json=body) as reply,
    ):
        text = ""
        async for piece in reply.aiter_text():
            if '"reasoning":"' in (text := text + piece):
                gate.set()
    assert '"vote":{"started":1,"finished":1,"agreeing":0,"answers":{},"reason":"open"}' in text
    assert len(engine.requests) == 1


async def test_samples_that_keep_having_no_answer_are_not_drawn_to_the_limit(serve):
    async with serve(POEM) as (rig, engine):
        (answer,) = await chat(rig.http, **votes())
    assert (answer.text, answer.report["vote"]["reason"]) == (POEM[-1], "no_answer")
    assert len(engine.requests) == 4


async def test_a_box_in_the_thinking_is_no_answer(serve):
    async with serve(["<think>", "Maybe \\boxed{41}"], says(42, "Not \\boxed{40}")) as (rig, _):
        (answer,) = await chat(rig.http, **votes())
    assert answer.report["vote"]["answers"] == {"42": 3}


async def test_a_model_that_does_not_think_votes_too(serve):
    async with serve(["So \\boxed{0.5}"], ["So \\boxed{1/2}"], reasoning_parser=None) as (rig, _):
        (answer,) = await completions(rig.http, **votes())
    assert list(answer.report["vote"]["answers"].values()) == [3]


async def test_votes_alone_leave_early_exit_as_the_settings_have_it(serve):
    async with serve(says(42)) as (rig, engine):
        await chat(rig.http, **votes())
        assert not any(each.adaptive for each in engine.requests)
        await eventually(lambda: not engine.active)
        engine.requests.clear()
        await chat(rig.http, **votes(effort="light"))
        assert all(each.adaptive for each in engine.requests)


async def test_samples_exit_early_under_the_servers_rule_but_neither_draft_nor_are_audited(
    serve, monkeypatch
):
    audits = []
    monkeypatch.setattr(LiveLoop, "record", lambda *args: audits.append(args))
    exit_ = LoopReport("early", probes=2, probe_tokens=9, reason="settled")
    settings = {"enabled": True, "draft_first": True, "audit_share": 0.999999}
    script = ["<think>", "Hm.", exit_, *says(42)[2:]]
    async with serve(script, settings={"adaptive_compute": settings}) as (rig, engine):
        (answer,) = await chat(rig.http, **votes(3))
    for options in (each.adaptive for each in engine.requests):
        assert (options.draft_threshold, options.audit, options.may_settle) == (None, None, True)
        assert options.under_load is not None  # The autopilot may cut them.
    assert (answer.report["reason"], answer.report["probe_tokens"]) == ("settled", 2 * 9)
    assert not audits


async def test_in_shadow_mode_samples_think_in_full(serve):
    settings = {"adaptive_compute": {"enabled": True, "audit_share": 1}}
    async with serve(says(42), settings=settings) as (rig, engine):
        await chat(rig.http, **votes())
    assert not any(each.adaptive for each in engine.requests)
