"""The driver's counts, on the made-up run: 1,000 tokens, with probes at 150 and 300."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.group.clock import run_on_virtual_clock
from tests.group.host import compare_on
from tests.group.setups import SETUPS
from tests.rehearsal.host import Hosts
from tests.rehearsal.script import MADE_UP_RUN, SETTLES_AT
from tests.support.tokenizer import EOS
from thinkserve.bench.traces.format import RecordedProbe


@pytest.fixture(scope="module")
def hosts():
    with closing(Hosts()) as hosts:
        yield hosts


def few(name, **changes):
    return replace(SETUPS[name], **{"chains": 2, "requests": 2} | changes)


def test_the_virtual_clock_jumps_to_each_timer():
    async def sleep_a_day():
        before = time.time()
        await asyncio.sleep(86400)
        return time.time() - before

    assert run_on_virtual_clock(sleep_a_day()) == pytest.approx(86400)


@pytest.mark.slow
def test_every_computed_token_is_a_prompt_an_output_or_a_probes(hosts):
    result = compare_on(hosts, few("dense"))
    off, on = result.off, result.on
    assert off.generated == 2 * MADE_UP_RUN.tokens
    assert off.computed == pytest.approx(2 * (100 + MADE_UP_RUN.tokens), abs=2)
    assert (off.probes, off.probe_cost) == (0, 0)
    assert on.generated == pytest.approx(2 * (SETTLES_AT + MADE_UP_RUN.answer_tokens), abs=8)
    dropped = on.computed - 2 * 100 - on.generated - on.probe_prefill - on.probe_decode
    assert on.probes and on.probe_prefill and 0 <= dropped < 2 * 64


@pytest.mark.slow
def test_a_cache_that_is_too_small_preempts_and_still_finishes(hosts):
    engine = {"max_model_len": 2048, "max_num_seqs": 8}
    settings = SETUPS["full-kv"].settings | {"engine": engine}
    result = compare_on(hosts, few("full-kv", settings=settings, chains=6, requests=6))
    assert result.off.preemptions and result.off.recomputed
    assert result.on.probes and result.on.generated == result.off.generated == 6000


@pytest.mark.slow
def test_an_answer_finds_its_mamba_state_in_a_full_cache(hosts):
    result = compare_on(hosts, few("hybrid-97", chains=24, requests=24, kv_fill=0.7))
    assert result.off.preemptions and result.on.generated < result.off.generated
    assert result.on.probe_prefill < 576  # One answer that had lost it would compute a whole block.


@pytest.mark.slow
def test_a_group_in_a_steady_state_splits_its_decodes_on_a_full_graph(hosts):
    engine = SETUPS["dp8"].settings["engine"] | {"data_parallel_size": 2}
    settings = {"model": "Qwen/Qwen3-30B-A3B", "engine": engine}
    off = compare_on(hosts, replace(SETUPS["dp8"], settings=settings, chains=96, window=50)).off
    assert sum(off.steps.values()) == 50
    assert off.generated == pytest.approx(50 * 96, rel=0.02)
    # A new prompt takes one step, which is too small to split.
    assert off.steps.keys() == {("full", 3), ("piecewise", 1)}
    assert off.steps["piecewise", 1] == pytest.approx(off.finished, abs=2)


def with_drafts(name, tmp_path, logprob, **changes):
    """A set-up, and the traces of a run of 400 tokens for JSON whose draft has 30."""
    tokens = ["[", *"1," * 13, "1", "]", EOS]
    draft = RecordedProbe(position=1, cost=30, tokens=tokens, logprobs=[logprob] * 30)
    fields = {"kind": "json", "final_answer": "[1]", "tokens": 400, "probes": [], "draft": draft}
    (path := tmp_path / "traces.jsonl").write_text(MADE_UP_RUN.model_copy(update=fields).as_line())
    settings = SETUPS[name].settings | {"adaptive_compute": {"draft_first": True}}
    settings["engine"] = settings["engine"] | {"max_model_len": 640, "max_num_seqs": 8}
    return few(name, settings=settings, **changes), path


@pytest.mark.slow
def test_drafts_that_are_kept_save_the_thinking_on_a_group(hosts, tmp_path):
    result = compare_on(hosts, *with_drafts("saturated-moe", tmp_path, 0, chains=8, requests=8))
    assert result.on.generated == 8 * (4 + 30)  # The empty block is two markers and two bytes.
    assert result.on.computed <= 8 * (100 + 4 + 30 + 4)


@pytest.mark.slow
def test_drafts_that_are_thrown_away_cost_little_in_a_full_cache(hosts, tmp_path):
    load = {"chains": 12, "requests": 24, "kv_fill": 2}
    result = compare_on(hosts, *with_drafts("saturated-moe", tmp_path, -2, **load))
    off, on = result.off, result.on
    assert off.preemptions
    assert on.generated == off.generated
    assert on.computed <= 1.1 * off.computed
    assert on.preemptions <= 1.25 * off.preemptions
