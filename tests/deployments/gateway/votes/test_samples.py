"""How a vote's samples run: where, with which seeds, and through faults, limits and deadlines."""

import asyncio
import gc

import pytest
from vllm.tokenizers import get_tokenizer

from cluster.messages import Crash
from cluster.stream import GenerationFailed
from deployments.gateway.votes.sample import Sample
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.reciting import MESSAGES, chat, post
from tests.deployments.gateway.tenants.rig import deployed
from tests.deployments.gateway.votes.rig import (
    CHAT,
    OPTIONS,
    Voter,
    after,
    number_of,
    says,
    stalls,
    votes,
)
from tests.support.tenants import headers_of

BODY = {"messages": MESSAGES, "max_tokens": 200}


def seeds_of(engine):
    return [each.core.sampling_params.seed for each in engine.requests]


async def until_stalled(rig, samples):
    """Returns the engine that has them."""
    engine, tokens = rig.engines[0], rig.engines[0].length_of(stalls())
    await eventually(lambda: sum(len(each.written) for each in rig.engines) == samples * tokens)
    return engine if engine.active else next(each for each in rig.engines if each.active)


async def test_the_others_start_once_the_first_has_the_prompt_cached_and_go_to_its_rank(serve):
    gate = asyncio.Event()
    async with serve([gate, *says(42)], engines=3) as (rig, _):
        reply = asyncio.create_task(chat(rig.http, prompt_logprobs=1, **votes(vote_rule="exact")))
        await eventually(lambda: any(each.requests for each in rig.engines))
        await rig.http.get("/health")
        assert sum(len(each.requests) for each in rig.engines) == 1
        gate.set()
        await reply
    (first, *others), *rest = sorted((each.requests for each in rig.engines), key=len, reverse=True)
    assert (len(others), rest) == (15, [[], []])
    assert first.core.sampling_params.prompt_logprobs == 1
    assert not any(each.core.sampling_params.skip_reading_prefix_cache for each in others)


async def test_a_seed_gives_each_sample_its_own_and_the_same_ones_next_time(serve):
    drawn = []
    async with serve(*map(says, range(8))) as (rig, engine):
        for seed in (7, 7, 8, None):
            engine.requests.clear()
            await chat(rig.http, seed=seed, **votes(8))
            drawn.append(seeds_of(engine))
    assert drawn[0] == drawn[1]
    assert len({*drawn[0], *drawn[2]}) == 16
    assert drawn[3] == [None] * 8


@pytest.mark.parametrize("fields", [{}, {"seed": 7}, {"response_format": {"type": "json_object"}}])
async def test_samples_survive_the_loss_of_their_engine(fields, serve):
    gate = asyncio.Event()
    async with serve(after(gate, 42), engines=2) as (rig, _):
        reply = asyncio.create_task(post(rig.http, CHAT, BODY | votes(3) | fields))
        lost = await until_stalled(rig, samples=2)
        (other,) = (each for each in rig.engines if each is not lost)
        rig.replicas.kill(lost.name)
        await eventually(lambda: len(other.requests) == 2)
        gate.set()
        reply = await reply
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Well, well.", "It is \\boxed{42}")
    assert reply["usage"]["completion_tokens"] == len(lost.written) + len(other.written)
    assert set(seeds_of(other)) == set(seeds_of(lost))


@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}])
async def test_a_vote_whose_samples_crash_engines_takes_down_no_more_than_two(fields, serve):
    async with serve(stalls(), engines=4) as (rig, _):
        reply = asyncio.create_task(rig.http.post(CHAT, json=BODY | votes() | fields))
        first = await until_stalled(rig, samples=4)
        rig.replicas.kill(first.name, Crash())
        others = [each for each in rig.engines if each is not first]
        await eventually(lambda: sum(len(each.active) for each in others) == 4)
        (refuge,) = (each for each in others if each.requests)
        rig.replicas.kill(refuge.name, Crash())
        assert (await reply).status_code == 422
    assert sum(bool(each.requests) for each in rig.engines) == 2


async def test_one_failed_sample_does_not_fail_the_vote(serve):
    failing = [*stalls()[:2], GenerationFailed("Broken.", "internal")]
    async with serve(failing, says(42)) as (rig, engine):
        (answer,) = await chat(rig.http, **votes())
        assert answer.report["vote"]["answers"] == {"42": 3}
        engine.scripts, engine.requests = [failing], []
        assert (await rig.http.post(CHAT, json=BODY | votes())).status_code == 500
        assert len(engine.requests) <= 4


async def test_at_the_deadline_the_leader_so_far_wins(serve):
    async with serve(stalls(), says(42), stalls()) as (rig, engine):
        (answer,) = await chat(rig.http, deadline_ms=1500, **votes())
        await eventually(lambda: not engine.active)
    assert answer.text == "It is \\boxed{42}"
    assert (answer.report["vote"]["reason"], answer.report["vote"]["finished"]) == ("deadline", 1)


async def test_past_the_deadline_no_sample_starts_and_the_first_answer_wins(serve):
    async with serve(says(42)) as (rig, engine):
        (answer,) = await chat(rig.http, deadline_ms=1, **votes())
    assert (answer.report["vote"]["reason"], len(engine.requests)) == ("deadline", 1)


async def test_a_vote_in_a_full_gateway_runs_fewer_samples_at_once_and_then_frees_them(serve):
    gate = asyncio.Event()
    async with serve(after(gate, 42), settings={"gateway": {"max_requests": 2}}) as (rig, engine):
        reply = asyncio.create_task(chat(rig.http, **votes()))
        await until_stalled(rig, samples=2)
        assert (await rig.http.post(CHAT, json=BODY)).status_code == 503
        assert [number_of(each) for each in engine.requests] == [0, 1]
        gate.set()
        assert (await reply)[0].report["vote"]["agreeing"] == 3
        assert len(await chat(rig.http, n=2)) == 2


async def test_a_vote_is_freed_without_the_collector(serve):
    async with serve(stalls(), says(42)) as (rig, _):
        gc.collect()
        gc.disable()
        try:
            await rig.http.post(CHAT, json=BODY | votes(), headers={"Connection": "close"})
            await eventually(lambda: not any(type(each) is Sample for each in gc.get_objects()))
        finally:
            gc.enable()


@pytest.mark.parametrize("ending", ["whole", "streamed", "hang-up"])
async def test_a_tenants_default_is_charged_as_its_samples_run(ending, model, tmp_path):
    tenant = {"tokens_per_minute": 6000, "weight": 3, "adaptive_compute": {"votes": 3}}
    gate, path = asyncio.Event(), model("qwen3")
    body = {"messages": [{"role": "user", "content": "\\boxed{}"}], "stream": ending == "streamed"}
    async with deployed(tmp_path, a=tenant) as deployment:
        rig = await deployment.add_gateway("g", engine_class=Voter, model=path, **OPTIONS)
        (engine,) = rig.engines
        engine.tokenizer, engine.scripts = get_tokenizer(path), [after(gate, 42)]
        reply = asyncio.create_task(rig.http.post(CHAT, json=body, headers=headers_of("a")))
        await until_stalled(rig, samples=2)
        account = rig.tenancy.account_of("a")
        so_far = len(engine.written)
        await eventually(lambda: account.count() or account.usage.completion_tokens == so_far)
        assert account.choices() == (2, 0)
        reply.cancel() if ending == "hang-up" else gate.set()
        await asyncio.wait([reply])
        await eventually(lambda: not engine.active and account.usage.reasoning_tokens)
    assert {(each.tenant, each.weight) for each in engine.requests} == {("a", 3)}
    assert account.usage.completion_tokens == len(engine.written)
    assert account.usage.reasoning_tokens == 2 * len(engine.encode("Well, well."))
    assert account.charged == len(engine.written) + len(engine.requests[0].core.prompt_token_ids)
