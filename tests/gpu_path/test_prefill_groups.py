"""Prefill groups on pretended GPUs, with our other features on."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.rehearsal import script
from tests.rehearsal.models import HYBRID, QWEN3_MOE
from tests.rehearsal.server import rehearsing, workers_of
from tests.rehearsal.settings import Rehearsal
from tests.support.server import SERVE_RUN, START_TIMEOUT_S, free_port, wait_until
from tests.support.streams import Stream, traffic
from tests.support.tenants import headers_of, write_tenants

PROMPT_TOKENS = 4000
WELL_WITHIN_THE_LEASE_S = 15


@contextmanager
def with_prefill_groups(rehearsal, folder, *settings):
    tenants = write_tenants(folder / "tenants.yaml", search={}, nightly={})
    command = [
        *(*SERVE_RUN, "deployments:app", f"engine.port={(port := free_port())}", *settings),
        *("prefill.groups=1", "adaptive_compute.enabled=true", f"gateway.tenants_file={tenants}"),
        *("engine.max_model_len=8192", "engine.enable_prompt_tokens_details=true"),
    ]
    with rehearsing(rehearsal, command, port, folder) as server:
        server.http.headers.update(headers_of("search"))
        wait_until(lambda: goes_to_a_prefill_rank(server), START_TIMEOUT_S, "the prefill group")
        yield server


def long_text():
    """The rehearsal's tokenizer makes a token of each character."""
    return uuid.uuid4().hex * (PROMPT_TOKENS // 32)


def ask(server, tenant="search", **body):
    body["messages"] = [{"role": "user", "content": long_text() + " \\boxed{}"}]
    response = server.http.post("/v1/chat/completions", json=body, headers=headers_of(tenant))
    assert response.status_code == 200, response.text
    return response.json()


def prefills(server, where):
    return server.metric("thinkserve_prefills_total", where=where)


def goes_to_a_prefill_rank(server):
    before = prefills(server, "remote")
    ask(server, max_tokens=1)
    return prefills(server, "remote") > before


def wait_until_no_block_is_held(server):
    def is_clear():
        gauges = "thinkserve_prefills_held", "vllm:kv_cache_usage_perc"
        return not any(map(server.metric, gauges))

    wait_until(is_clear, WELL_WITHIN_THE_LEASE_S, "free blocks")


def check_one_prefill_for_all_that_follows(server, **body):
    """Probes, answers, samples and further choices find the prompt on the decode rank."""

    def computed():
        for_probes = server.metric("thinkserve_adaptive_probe_prefill_tokens_total")
        missed = server.metric("thinkserve_prompt_cache_tokens_total", result="miss", role="decode")
        return missed + for_probes

    remote, before = prefills(server, "remote"), computed()
    for choice in ask(server, **body)["choices"]:
        assert choice["message"]["content"].endswith("\\boxed{42}")
        assert choice["adaptive_compute"]["exit"] == "early"
    assert prefills(server, "remote") == remote + 1
    assert PROMPT_TOKENS < computed() - before < 2 * PROMPT_TOKENS
    wait_until_no_block_is_held(server)


FOLLOWERS = [{}, {"n": 3}, {"adaptive_compute": {"votes": 3, "effort": "medium"}}]


@pytest.fixture(scope="class")
def hybrid(tmp_path_factory):
    """Its decode rank has the blocks for about four long prompts."""
    settings = f"model={HYBRID}", "engine.kv_cache_memory_bytes=1000000000"
    settings += "prefill.max_groups=2", "cluster.upscale_delay_s=5"
    folder = tmp_path_factory.mktemp("hybrid")
    with with_prefill_groups(Rehearsal(gpus=3, speed=10), folder, *settings) as server:
        yield server


@pytest.mark.slow
class TestOnAHybridModel:
    @pytest.mark.parametrize("body", FOLLOWERS, ids=["early exit", "choices", "vote"])
    def test_a_prompt_is_computed_once(self, hybrid, body):
        check_one_prefill_for_all_that_follows(hybrid, **body)

    def test_two_tenants_and_background_work_overfill_the_cache_and_all_finish(self, hybrid):
        remote = prefills(hybrid, "remote")
        bodies = [{"tenant": "nightly", "service_tier": "flex"}, {"tenant": "nightly"}, {"n": 2}]
        with ThreadPoolExecutor(12) as pool:
            replies = list(pool.map(lambda body: ask(hybrid, **body), 4 * bodies))
        for choice in (choice for reply in replies for choice in reply["choices"]):
            assert choice["message"]["content"].endswith("\\boxed{42}")
        assert prefills(hybrid, "remote") >= remote + 4  # Background work never stays.
        assert prefills(hybrid, "recomputed") == 0
        wait_until_no_block_is_held(hybrid)

    def test_a_hang_up_frees_the_blocks_that_wait_for_a_slot(self, hybrid):
        hybrid.admin.set_scheduler({"max_num_seqs": 1})
        with traffic(hybrid, 1, 1000, hold_at=1, adaptive_compute=False) as (blocker,):
            wait_until(lambda: blocker.token_ids)
            waiting = Stream(hybrid, long_text(), 8)
            wait_until(lambda: hybrid.metric("thinkserve_prefills_held") == 1)
            waiting.hang_up()
            wait_until(
                lambda: not hybrid.metric("thinkserve_prefills_held"), WELL_WITHIN_THE_LEASE_S
            )
        hybrid.admin.reset("scheduler")

    @pytest.mark.wide
    def test_a_busy_prefill_group_gets_another(self, hybrid):
        def ranks(role):
            return hybrid.metric("thinkserve_engine_up", role=role)

        def keep_asking():
            while len(workers_of(hybrid)) < 3 and not is_over:
                ask(hybrid, max_tokens=1)

        is_over = False
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_asking) for _ in range(4)]
            try:
                wait_until(lambda: ranks("prefill") == 2, START_TIMEOUT_S, "a second group")
            finally:
                is_over = True
        assert [each.result() for each in clients] and ranks("decode") == 1
        wait_until_no_block_is_held(hybrid)


@pytest.mark.wide
def test_with_deep_ep_only_the_decode_ranks_use_graphs(tmp_path):
    settings = f"model={QWEN3_MOE}", "engine.data_parallel_size=2", "engine.ubatch_size=2"
    settings += "engine.enable_expert_parallel=true", "engine.all2all_backend=deepep_low_latency"
    with with_prefill_groups(Rehearsal(gpus=4, speed=10), tmp_path, *settings) as server:
        for body in FOLLOWERS:
            check_one_prefill_for_all_that_follows(server, **body)
        backends = sorted(worker["backend"] for worker in workers_of(server))
        assert backends == 2 * ["deepep_high_throughput"] + 2 * ["deepep_low_latency"]

        def steps(role, graph):
            return server.metric("thinkserve_steps_total", role=role, graph=graph)

        assert steps("decode", "full") > script.SETTLES_AT
        assert steps("prefill", "none") and not steps("prefill", "full")
