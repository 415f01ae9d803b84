"""A request of unknown kind is probed only once the model says that it wants one short answer."""

import asyncio
import math
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists

from cluster.messages import Cut, LoopProgress
from cluster.stream import Delta, GenerationFailed
from deployments.adaptive.config import AdaptiveSettings, resolve
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.reading.kind_questions import PLAIN_EXAMPLES, QUESTIONS
from deployments.adaptive.reading.task import UNKNOWN, Task
from scheduler_plugin.hints import Lane
from tests.cluster.stand_ins import Scripted, deltas_of
from tests.deployments.adaptive.scripted import (
    ANSWER,
    LANES_OF_AN_EXIT,
    MODEL,
    ScriptedSource,
    chat_prompt,
    decode,
    encode,
    loop_over,
    make_request,
    receive,
    tokenizer,
    turns,
    vocabulary,
)
from tests.deployments.adaptive.test_loop import CUT_RUN, FULL_RUN, once_solved

PLAIN, OPEN = "What is 40 + 2?", "Escribe la función y di qué devuelve para 30."
EXAMPLES = sum(len(PLAIN_EXAMPLES) + len(each.counterexamples) for each in QUESTIONS)
QUOTES_CODE = FULL_RUN.replace("<think>\n", "<think>\n```python\nf(2)\n```\n")


def knows(message, question):
    return 3 if message in (PLAIN, *PLAIN_EXAMPLES) else -3


@dataclass
class Model(Scripted):
    """`odds(message, question)` gives the log odds of a yes. It may raise, or be async."""

    odds: object = knows
    output: str = FULL_RUN
    asked: list = field(default_factory=list)

    def about(self, message):
        return [each for each in self.asked if message in decode(each.core.prompt_token_ids)]

    def deltas(self, request):
        if request.core.sampling_params.logprob_token_ids:
            return self._answer(request)
        done = len(request.core.prompt_token_ids) - (request.own_prompt_length or math.inf)
        is_resumed = request.lane is Lane.NORMAL and done > 0
        output = decode(encode(self.output)[done:]) if is_resumed else self.output
        return ScriptedSource(output, once_solved).deltas(request)

    async def _answer(self, request):
        self.asked.append(request)
        prompt = decode(request.core.prompt_token_ids)
        (question,) = (each for each in QUESTIONS if prompt.endswith(f"<think>\n{each.text}"))
        odds = self.odds(prompt.rpartition("user\n")[2].partition("<|im_end|>")[0], question)
        odds = await odds if asyncio.iscoroutine(odds) else odds
        ids = [0, *request.core.sampling_params.logprob_token_ids]
        is_yes = [decode([each]).strip() in question.yes.split() for each in ids]
        logprobs = np.array([[-20 + odds * each for each in is_yes]])
        rows = LogprobsLists(np.array([ids]), logprobs, np.ones(1, int))
        output = EngineCoreOutput(request.id, [0], rows, finish_reason=FinishReason.LENGTH)
        output.prefill_stats = PrefillStats(num_computed_tokens=30)
        yield Delta(output, "rank-1", 0)


def options_of(task=UNKNOWN, field=True, **server):
    return resolve(AdaptiveSettings(**server), {"adaptive_compute": field}, MODEL, True, task)


def request_for(message, task=UNKNOWN, field=True, **others):
    request = make_request(prompt=chat_prompt(message), **others)
    return replace(request, adaptive=options_of(task, field))


async def reply(loop, message, **others):
    return await receive(loop, request_for(message, **others))


async def test_a_plain_question_exits_as_if_it_had_stated_its_kind():
    loop = loop_over(model := Model())
    stated = await reply(loop, PLAIN, field={"kind": "short"})
    assert not model.asked
    asked = await reply(loop, PLAIN)
    assert asked.text == stated.text == CUT_RUN
    assert asked.report.probes == stated.report.probes > 1
    assert (asked.report.probe_tokens, asked.report.kind) == (stated.report.probe_tokens, "short")
    assert [each.parent for each in model.about(PLAIN)] == ["r"] * len(QUESTIONS)
    assert asked.report.prefill_tokens == 30 * len(QUESTIONS)


async def test_a_question_may_not_compute_a_long_prompt_again():
    await reply(loop_over(model := Model()), message := "Read this. " * 400)
    assert model.about(message)
    assert all(each.max_prefill < len(encode(message)) / 2 for each in model.about(message))


async def test_a_request_in_two_parts_does_not_exit_on_one_of_them():
    received = await reply(loop_over(model := Model()), OPEN)
    assert (received.text, received.report.probes, received.report.kind) == (FULL_RUN, 0, "open")
    assert len(model.about(OPEN)) == len(QUESTIONS)


@pytest.mark.parametrize("doubted", QUESTIONS)
async def test_one_no_is_enough(doubted):
    def odds(message, question):
        return -1 if (message, question) == (PLAIN, doubted) else knows(message, question)

    assert (await reply(loop_over(Model(odds)), PLAIN)).text == FULL_RUN


@pytest.mark.parametrize("shift", [-10, 10])
async def test_the_bar_follows_the_models_own_scale(shift):
    loop = loop_over(Model(lambda *asked: knows(*asked) + shift))
    assert [(await reply(loop, each)).text for each in (PLAIN, OPEN)] == [CUT_RUN, FULL_RUN]


async def test_an_open_request_is_not_cut_for_load():
    loop = loop_over(Model())
    await loop._backend.shedding.apply_cuts({"": Cut(thinking_cap=1, confidence=0)})
    reasons = []
    for request in map(request_for, (PLAIN, OPEN)):
        cuttable = replace(request, adaptive=replace(request.adaptive, under_load={}))
        reasons.append((await receive(loop, cuttable)).report.reason)
    assert reasons == ["load", None]


async def test_an_open_request_still_gets_its_answer_before_the_limit():
    endless = Model(output="<think>\n" + "".join(f"Wait, is it {n}?\n\n" for n in range(200)))
    report = (await reply(loop_over(endless), OPEN, max_tokens=600)).report
    assert (report.kind, report.reason) == ("open", "max_tokens")


async def test_short_thinking_pays_nothing():
    await reply(loop_over(model := Model(output=f"<think>\nWait, 42.\n</think>{ANSWER}")), PLAIN)
    assert not model.asked


async def test_the_question_runs_on_the_requests_cache_and_the_examples_hold_nothing_of_it():
    request = request_for(PLAIN)
    request.core.cache_salt, request.core.mm_features = "salt", ["image"]
    await receive(loop_over(model := Model()), request)
    assert {(each.lane, each.engine) for each in model.asked} == {(Lane.PROBE, "rank-1")}
    assert len({each.id for each in model.asked}) == len(model.asked)
    prompt = request.core.prompt_token_ids
    for each in model.asked:
        is_its_own = each.core.prompt_token_ids[: len(prompt)] == prompt
        expected = ("salt", ["image"]) if is_its_own else (None, None)
        assert (each.core.cache_salt, each.core.mm_features) == expected


async def test_the_examples_are_scored_once_for_each_adapter():
    loop = loop_over(model := Model())
    requests = [request_for(PLAIN, id=str(n)) for n in range(4)]
    for request in requests[2:]:
        request.core.lora_request = LoRARequest("maths", 7, "folder")
    await asyncio.gather(*(receive(loop, each) for each in requests))
    adapters = [each.core.lora_request is not None for each in model.asked]
    assert adapters.count(True) == adapters.count(False) == EXAMPLES + 2 * len(QUESTIONS)


@pytest.mark.parametrize(
    "odds",
    [
        lambda message, question: 9 if message == PLAIN else 0,
        lambda message, question: 9 if message == PLAIN else knows(message, question) / 20,
        lambda message, question: -3 if message == PLAIN_EXAMPLES[0] else knows(message, question),
    ],
)
async def test_a_model_that_fails_the_examples_is_never_believed(odds, caplog):
    loop = loop_over(model := Model(odds))
    assert [(await reply(loop, PLAIN)).text for _ in range(2)] == [FULL_RUN] * 2
    assert not model.about(PLAIN)
    assert caplog.text.count('"kind": "short"') == 1


def lost():
    raise GenerationFailed("The engine is gone.")


@pytest.mark.parametrize("failing", [PLAIN, PLAIN_EXAMPLES[0]])
@pytest.mark.parametrize("fault", [lost, lambda: math.nan, lambda: asyncio.Event().wait()])
async def test_a_failure_is_no_yes_and_does_not_outlast_its_cause(failing, fault):
    model = Model(lambda message, q: fault() if message == failing else knows(message, q))
    loop = loop_over(model, probe_timeout_s=0.02)
    received = await reply(loop, PLAIN)
    assert (received.text, received.report.probes, received.report.kind) == (FULL_RUN, 0, None)

    model.odds = knows
    await asyncio.gather(*loop._backend.kinds._bars.values(), return_exceptions=True)
    request = request_for(PLAIN)
    patient = replace(request, adaptive=replace(request.adaptive, probe_timeout_s=60))
    assert (await receive(loop, patient)).text == CUT_RUN


async def test_a_client_that_leaves_does_not_take_the_examples_with_it():
    gate = asyncio.Event()

    async def slowly(*asked):
        await gate.wait()
        return knows(*asked)

    loop = loop_over(model := Model(slowly))
    leaving = asyncio.create_task(reply(loop, OPEN))
    while not model.asked:
        await turns(1)
    leaving.cancel()
    await asyncio.wait([leaving])
    gate.set()
    assert (await reply(loop, PLAIN)).text == CUT_RUN
    assert len(model.asked) == EXAMPLES + len(QUESTIONS)


@pytest.mark.parametrize(("message", "whole"), [(PLAIN, CUT_RUN), (OPEN, FULL_RUN)], ids=range(2))
async def test_the_verdict_survives_a_failover(message, whole):
    request, progress = request_for(message), LoopProgress([], [])
    async with aclosing(deltas_of(loop_over(Model()), request)) as deltas:
        async for delta in deltas:
            progress.token_ids.extend(delta.output.new_token_ids)
            progress.reports.extend(filter(None, [delta.report]))
            if progress.reports[-1].kind:
                break
    rest = await receive(loop_over(model := Model()), replace(request, progress=progress))
    assert decode(progress.token_ids + rest.token_ids) == whole
    assert not model.asked


async def test_an_engine_is_sent_no_question_that_is_longer_than_its_context():
    context = len(encode(chat_prompt())) + 20
    kinds = KindAsker(model := Model(), tokenizer(), vocabulary(), context)
    assert await kinds.ask(request_for(PLAIN), encode("<think>"), "rank-1", 60, print) == "open"
    assert not model.asked


@pytest.mark.parametrize(("task", "exits"), [(Task("short"), True), (UNKNOWN, False)])
async def test_code_in_the_thinking_stops_the_probes_unless_the_request_gave_evidence(task, exits):
    received = await reply(loop_over(Model(output=QUOTES_CODE)), PLAIN, task=task)
    assert (received.text != QUOTES_CODE) is exits


@pytest.mark.parametrize(
    ("task", "field", "server", "expected"),
    [
        (UNKNOWN, True, {}, ("short", True)),
        (UNKNOWN, {"kind": "short"}, {}, ("short", False)),
        (UNKNOWN, {"prompt": "Sum?"}, {}, ("short", False)),
        (UNKNOWN, True, {"prompt": "Sum?"}, ("short", False)),
        (Task("short"), {"kind": "open"}, {"prompt": "Sum?"}, ("open", False)),
        (Task("tool_call"), True, {}, ("tool_call", False)),
        (Task("tool_call"), {"method": "prompting"}, {}, ("short", True)),
    ],
)
def test_the_model_is_asked_only_where_a_short_answer_is_presumed(task, field, server, expected):
    options = options_of(task, field, **server)
    assert (options.kind, options.asks_for_kind) == expected


async def test_all_that_is_sent_for_a_request_is_its_tenants_but_the_shared_examples():
    sent, model = [], Model()
    model.deltas = lambda request: sent.append(request) or Model.deltas(model, request)
    request = replace(request_for(PLAIN), tenant="a", weight=3, is_background=True)
    request.core.cache_salt = "of a"
    assert (await receive(loop_over(model), request)).text == CUT_RUN
    senders = Counter((r.tenant, r.weight, r.is_background, r.core.cache_salt) for r in sent)
    assert senders == {("", 1, False, None): EXAMPLES, ("a", 3, True, "of a"): len(sent) - EXAMPLES}
    assert {each.lane for each in sent if each.tenant} == set(LANES_OF_AN_EXIT)


async def test_an_impatient_tenant_does_not_fail_the_examples_for_the_others():
    gate = asyncio.Event()

    async def slowly(*asked):
        await gate.wait()
        return knows(*asked)

    kinds = KindAsker(model := Model(slowly), tokenizer(), vocabulary(), 16384, least_timeout_s=60)
    ask = partial(kinds.ask, request_for(PLAIN), encode("<think>"), "rank-1", count_prefill=print)
    with pytest.raises(TimeoutError):
        await ask(timeout_s=1e-9)
    await turns(20)
    gate.set()
    assert (await ask(timeout_s=60), len(model.asked)) == ("short", EXAMPLES + len(QUESTIONS))
