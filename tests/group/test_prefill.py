"""Prefill groups in the simulation, and the pretended transfers under vLLM's real schedulers."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.group.clock import run_on_virtual_clock
from tests.group.host import KIND, latency_on
from tests.group.setups import LONG_PROMPT_TOKENS, Setup
from tests.rehearsal.host import Hosts
from tests.rehearsal.models import HYBRID, QWEN3_MOE
from tests.rehearsal.script import MADE_UP_RUN

pytestmark = pytest.mark.slow

DENSE = "Qwen/Qwen3-8B"
LEASE_S = 6


@pytest.fixture(scope="module")
def hosts():
    with closing(Hosts()) as hosts:
        yield hosts


def transfer(model, fault):
    """On a host. Gives the tokens read, the wait for a token, and the prompts still held."""
    from cluster.routing.remote_prefill import _only_the_prompt, _with_transfer
    from tests.group.latency import LayoutBench

    lease = {"kv_connector_extra_config": {"kv_lease_duration": LEASE_S}}
    engine = {"max_model_len": 20_000, "kv_transfer_config": lease}
    bench = LayoutBench(
        Setup({"model": model, "engine": engine, "prefill": {"groups": 1}}, 1), "high"
    )
    layout, _ = bench.start()
    (source,), (reader,) = (
        each.groups[0].cores.values() for each in (layout.prefill, layout.decode)
    )
    request = bench.workload.request("a", MADE_UP_RUN, None, LONG_PROMPT_TOKENS)

    async def run():
        stepping, prefilled, deltas = asyncio.create_task(layout.run()), [], []
        await source.generate(_only_the_prompt(request), prefilled.append)
        if fault == "expired":
            await asyncio.sleep(LEASE_S + 1)
        elif fault == "dead":
            source.client.worker.transfers.close()
            source.client.worker.transfers = None
        sent_at = time.time()
        params = prefilled[-1].output.kv_transfer_params
        await reader.generate(_with_transfer(request, params), deltas.append)
        stepping.cancel()
        assert sum(len(each.output.new_token_ids) for each in deltas) == MADE_UP_RUN.tokens
        read = deltas[0].output.prefill_stats.num_external_cached_tokens
        held = source.client.scheduler.live_status().held_for_transfer
        return read, deltas[0].timestamp - sent_at, held

    return run_on_virtual_clock(run())


def test_a_read_takes_its_bytes_over_the_bandwidth_and_frees_the_source(hosts):
    read, seconds, held = hosts.run(transfer, DENSE, None, kind=KIND)
    token_bytes = 36 * 8 * 128 * 2 * 2
    assert read >= LONG_PROMPT_TOKENS - 1 and not held
    assert seconds == pytest.approx(LONG_PROMPT_TOKENS * token_bytes / 10e9, abs=0.03)


@pytest.mark.parametrize("model", [DENSE, pytest.param(HYBRID, marks=pytest.mark.wide)])
@pytest.mark.parametrize("fault", ["expired", "dead"])
def test_after_a_failed_read_the_prompt_is_computed_again(hosts, model, fault):
    read, seconds, held = hosts.run(transfer, model, fault, kind=KIND)
    assert not read and seconds > 0.5
    assert held == (fault == "dead")


def test_long_prompts_leave_the_decode_group_on_its_graphs(hosts):
    engine = {"data_parallel_size": 2, "enable_expert_parallel": True}
    settings = {"model": QWEN3_MOE, "engine": engine | {"all2all_backend": "deepep_low_latency"}}
    shared = Setup(settings, chains=8, long_every=1)
    apart = replace(shared, settings=settings | {"prefill": {"groups": 1}})
    shared, apart = (latency_on(hosts, each, seconds=5) for each in (shared, apart))
    assert apart.long_prompts and apart.prefills == {"remote": apart.long_prompts}
    assert apart.full_graph_share == 1 > shared.full_graph_share
    assert apart.longest_gap_s < shared.longest_gap_s
