"""What the autopilot's cut does to a request, from its options to its audit."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from cluster.messages import Chains, Cut
from deployments.adaptive import under_load
from deployments.adaptive.reading.task import Task
from tests.deployments.adaptive.live import test_audit
from tests.deployments.adaptive.scripted import (
    ANSWER,
    ScriptedSource,
    loop_over,
    make_request,
    receive,
)
from tests.deployments.adaptive.test_cutoffs import THINKING, cut_at
from tests.deployments.adaptive.test_loop import never

WHOLE = THINKING + "</think>" + ANSWER
CAPPED = Cut("heavy", 128, confidence=0.5)

live = partial(test_audit.live, method="logprob")  # It judges each probe on its own.


def fairly_sure(context):
    return "{42}\n", 0.992  # Between the thresholds for medium and heavy.


async def under(cut, options, reply=never, output=WHOLE):
    loop = loop_over(ScriptedSource(output, reply))
    await loop._backend.shedding.apply_cut(cut)
    return await receive(loop.generate(replace(make_request(), adaptive=options)))


@pytest.mark.parametrize("body", [{}, {"adaptive_compute": True}, {"reasoning_effort": "medium"}])
async def test_a_cap_closes_the_thinking_and_the_model_answers(body):
    received = await under(CAPPED, live().options_for(body, Task()))
    assert received.text == cut_at(1 + 128)
    assert received.report.as_json().items() >= {"exit": "early", "reason": "load"}.items()


@pytest.mark.parametrize(
    ("cut", "probability", "reason"),
    [
        (Cut(), 0.992, None),
        (Cut("light"), 0.992, None),
        (Cut("heavy"), 0.992, "settled"),
        (Cut("heavy"), 0.95, None),
        (Cut("heavy", confidence=0.9), 0.95, "load"),
        (Cut("heavy", confidence=0.9), 0.992, "settled"),
    ],
)
async def test_a_heavier_cut_loosens_the_threshold(cut, probability, reason):
    received = await under(cut, live().options_for({}, Task()), lambda _: ("{42}\n", probability))
    assert received.report.reason == reason


@pytest.mark.parametrize(
    ("settings", "body"),
    [
        ({}, {"adaptive_compute": {"threshold": 0.999}}),
        ({}, {"adaptive_compute": {"effort": "medium"}}),
        ({}, {"reasoning_effort": "high"}),
        ({}, {"reasoning_effort": "xhigh"}),
        ({}, {"thinking_token_budget": 5000}),
        ({}, {"adaptive_compute": True, "reasoning_effort": "xhigh"}),
        ({}, {"chat_template_kwargs": {"thinking_budget": 5000}}),
        ({}, {"chat_template_kwargs": {"thinking": {"token_budget": 5000}}}),
        ({"audit_share": 1}, {}),
    ],
    ids=str,
)
async def test_a_requests_own_wish_and_shadow_mode_are_left_alone(settings, body):
    received = await under(CAPPED, live(**settings).options_for(body, Task()), fairly_sure)
    assert received.text == WHOLE


async def test_under_max_changed_only_the_cap_applies():
    options = live(max_changed=0.05, audit_share=0).options_for({}, Task())
    chosen = replace(options, may_settle=True, threshold=0.995)
    assert (await under(Cut("heavy", 1024, 0.5), chosen, fairly_sure)).text == cut_at(1 + 1024)


@pytest.mark.parametrize(
    ("cut", "reason", "audits"),
    [(CAPPED, "load", 0), (Cut("heavy", 8192), None, 0), (Cut("heavy"), None, 1)],
)
async def test_requests_under_a_cap_stay_out_of_the_audit(cut, reason, audits):
    gateway = live(max_changed=0.05)
    drawn = [gateway.options_for({}, Task()) for _ in range(500)]
    cuttable = [options for options in drawn if options.under_load is not None]
    assert 425 < len(cuttable) < 500  # The others keep the audit going.
    options = cuttable[0]
    report = (await under(cut, options, fairly_sure)).report
    gateway.record(options, report, index=0)
    assert (report.reason, len((await gateway.loop_status()).new_audits)) == (reason, audits)


async def test_a_cap_reaches_a_running_request_and_counts_it_until_it_ends():
    source = ScriptedSource(WHOLE, never, answer=THINKING.removeprefix("<think>"))
    loop, request = (
        loop_over(source),
        replace(make_request(), adaptive=live().options_for({}, Task())),
    )
    shedding, stream = loop._backend.shedding, loop.generate(request)
    for _ in range(300):
        await anext(stream)
    assert (await shedding.cuttable_chains()).lengths[0] >= 299
    await shedding.apply_cut(CAPPED)
    while not ((report := (await anext(stream)).report) and report.reason):
        pass
    assert (report.reason, await shedding.cuttable_chains()) == ("load", Chains(cut=1))
    await stream.aclose()
    assert await shedding.cuttable_chains() == Chains()


async def test_a_cut_lapses_when_the_controller_is_silent(monkeypatch):
    shedding = under_load.Shedding()
    await shedding.apply_cut(CAPPED)
    monkeypatch.setattr(
        under_load, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 31)
    )
    assert shedding.cut == Cut()
