"""The audit's evidence is about the base model, so an adapter neither uses it nor adds to it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray import cloudpickle
from vllm.config import LoRAConfig

from cluster.messages import LoopReport, Versioned
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.config import AdaptiveSettings
from deployments.controller.early_exit.service import SharedLedger
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.openai import app
from tests.deployments.adaptive.audit.audits import made_up_audit
from tests.deployments.gateway import rig
from tests.deployments.gateway.reciting import Reciter, chat, reciting

SHORT = {"kind": "short"}


@pytest.fixture
async def served(model, monkeypatch):
    """A Gateway for `m` and its adapter `sql`. Audits of `m` have shown that exits are safe."""
    loops, pickled_config = [], rig.pickled_config

    def with_lora(options):
        config = cloudpickle.loads(pickled_config(options | {"enable_lora": False}))
        config.lora_config = LoRAConfig()
        return cloudpickle.dumps(config)

    async def add_lora(self, request):
        pass

    monkeypatch.setattr(rig, "pickled_config", with_lora)
    monkeypatch.setattr(Reciter, "add_lora", add_lora, raising=False)
    monkeypatch.setattr(app, "LiveLoop", lambda *args: loops.append(LiveLoop(*args)) or loops[0])
    options = {"reasoning_parser": "qwen3", "enable_lora": True, "lora_modules": ["sql=/sql"]}
    async with reciting(model("qwen3"), **options) as (gateway, engine):
        engine.scripts = [["<think>", "Hm.", LoopReport("early", reason="settled"), "</think>4"]]
        (loop,) = loops
        ledger = Ledger((await loop.loop_status()).model.rule(AdaptiveSettings()))
        audit = made_up_audit()
        for _ in range(300):
            ledger.add(replace(audit, plan=replace(audit.plan, rule=ledger.rule)), 0)
        await loop.use_ledger(SharedLedger(ledger, 1))

        async def configure(**settings):
            await loop.configure_loop(Versioned(1, AdaptiveSettings(enabled=True, **settings)))

        async def options_of(name, stream=False, **asked):
            (answer,) = await chat(gateway.http, stream, model=name, adaptive_compute=SHORT | asked)
            assert answer.ending == "stop"
            return engine.requests[-1].adaptive

        yield SimpleNamespace(loop=loop, configure=configure, options_of=options_of)


async def test_under_a_limit_an_adapter_is_not_cut_on_the_base_models_evidence(served):
    await served.configure(max_changed=0.05, audit_share=0)
    base, tuned = await served.options_of("m"), await served.options_of("sql")
    assert base.may_settle and base.under_load
    assert (tuned.may_settle, tuned.draft_threshold, tuned.under_load) == (False, None, None)
    asked = await served.options_of("sql", threshold=0.9)
    assert (asked.may_settle, asked.threshold) == (True, 0.9)


async def test_a_fixed_threshold_applies_to_an_adapter_but_no_cut_under_load_does(served):
    await served.configure(threshold=0.9)
    tuned = await served.options_of("sql")
    assert (tuned.may_settle, tuned.threshold, tuned.under_load) == (True, 0.9, None)


@pytest.mark.parametrize("audit_share", [1 - 1e-9, 1], ids=["audits", "shadow mode"])
async def test_an_adapters_answers_stay_out_of_the_base_models_ledger(served, audit_share):
    await served.configure(max_changed=0.05, audit_share=audit_share)
    for stream in (False, True):
        await served.options_of("sql", stream)
    assert not (await served.loop.loop_status()).new_entries
    await served.options_of("m")
    assert (await served.loop.loop_status()).new_entries
