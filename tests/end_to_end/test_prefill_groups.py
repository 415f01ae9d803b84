"""Real weights and real NIXL: whatever happens to a transfer, the tokens are transformers'."""

import json
import random
import re
from typing import NamedTuple

import psutil
import pytest

from tests.support.models import tiny_moe
from tests.support.reference import TOLERANCE, reference_logits, reference_model
from tests.support.server import (
    EXIT_AT_FIRST_PROBE,
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.streams import GREEDY, Stream, complete

MIN_TOKENS, PROMPT_TOKENS, TOKENS = 48, 150, 12
BLOCKS_OF_A_PROMPT = 144
LEASE_S = 30
SMOLLM2, GRANITE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
MARKERS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
MICROBATCHES = {
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "ubatch_size": 2,
    "dbo_decode_token_threshold": 2,
    "dbo_prefill_token_threshold": 8,
}
WORDS = "river stone market winter letter garden engine harbour teacher window".split()  # noqa: SIM905
COUNT_ON = (
    "The first ten numbers are these. "
    + "One, two, three, four, five, six, seven, eight, nine, ten. " * 4
    + "<think>\nOne, two, three,"
)
"""After random words, a real model may end its turn before the first probe."""
COUNTING = {"prompt": " Count: 1, 2,"}
"""A real model answers this with a number, and never hedges."""
ON_RANK_0 = {"X-data-parallel-rank": "0"}


class Written(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float] | None = None
    inserted: range = range(0)
    """The tokens that early exit wrote, and not the model."""


class Deployment:
    def __init__(self, server, ranks, prefill_ranks):
        self.server, self.ranks, self.written = server, ranks, []
        self.prefill_ranks = prefill_ranks
        self._random = random.Random(0)

    def new_prompt(self):
        text = " ".join(self._random.choices(WORDS, k=PROMPT_TOKENS))
        return self.tokens_of(text)[:PROMPT_TOKENS]

    def tokens_of(self, text):
        return self.server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]

    def prefills(self, where):
        return self.server.metric("thinkserve_prefills_total", where=where)

    @property
    def held(self):
        return self.server.metric("thinkserve_prefills_held")

    def wait_for_both_roles(self):
        def is_used():
            before = self.prefills("remote")
            complete(self.server, self.new_prompt()[:MIN_TOKENS], 1)
            return self.prefills("remote") > before

        up, ranks = "thinkserve_engine_up", self.ranks + self.prefill_ranks
        wait_until(lambda: self.server.metric(up) == ranks, START_TIMEOUT_S, "all ranks")
        wait_until(is_used)

    def kill(self, deployment):
        pids = re.findall(
            rf":default:{deployment} pid=(\d+).*Rank 0 of .* is ready", self.server.log
        )
        psutil.Process(int(pids[-1])).kill()

    def prefilled_but_unread(self):
        """A stream whose blocks wait on a prefill rank, and one that has the slot that it needs."""
        self.server.admin.set("scheduler", {"max_num_seqs": 1})
        blocker = Stream(self.server, "Once", 40, ON_RANK_0, hold_at=1)
        wait_until(lambda: blocker.token_ids)
        waiting = Stream(self.server, prompt := self.new_prompt(), TOKENS, ON_RANK_0)
        wait_until(lambda: self.held == 1)
        return blocker, waiting, prompt


def assert_transformers_agrees(model, written):
    for prompt, tokens, logprobs, inserted in written:
        scores = reference_logits(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].log_softmax(-1)
        for place in set(range(len(tokens))) - set(inserted):
            assert tokens[place] == scores[place].argmax()
            if logprobs:
                assert logprobs[place] == pytest.approx(scores[place].max().item(), abs=TOLERANCE)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((lambda: SMOLLM2, {}, 1), marks=pytest.mark.slow, id="dense"),
        # Four ranks of granite would take 21 GB, so only the tiny model splits on both sides.
        pytest.param((lambda: GRANITE, MICROBATCHES, 1), marks=pytest.mark.wide, id="granite"),
        pytest.param((tiny_moe, MICROBATCHES, 2), marks=pytest.mark.wide, id="tiny-moe"),
    ],
)
def started(request, tmp_path_factory):
    """The comparison comes last, so that the engines and transformers never share the memory."""
    find_model, layout, prefill_ranks = request.param
    model, folder, port = find_model(), tmp_path_factory.mktemp("prefill"), free_port()
    options = layout | {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "enable_prompt_tokens_details": True,
        "reasoning_config": json.dumps(MARKERS),
        "port": port,
    }
    command = [
        *(*SERVE_RUN, "deployments:app", f"model={model}"),
        *("prefill.groups=1", f"prefill.min_tokens={MIN_TOKENS}"),
        f"prefill.engine.data_parallel_size={prefill_ranks}",
        *(f"engine.{name}={value}" for name, value in options.items()),
    ]
    environment = server_environment(folder, offline=False)
    with running(command, port, folder, environment=environment) as server:
        yield (deployment := Deployment(server, layout.get("data_parallel_size", 1), prefill_ranks))
    assert_transformers_agrees(model, deployment.written)
    reference_model.cache_clear()


@pytest.fixture
def deployment(started):
    started.wait_for_both_roles()
    yield started
    started.server.admin.reset("scheduler")


def test_tokens_logprobs_and_usage_are_those_of_one_engine(deployment):
    server, before = deployment.server, deployment.prefills("remote")
    prompts = [deployment.new_prompt() for _ in range(deployment.ranks)]
    body = GREEDY | {"max_tokens": TOKENS, "logprobs": 1, "return_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | {"prompt": prompts}).json()
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        deployment.written.append(Written(prompt, choice["token_ids"], logprobs))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert deployment.prefills("remote") == before + len(prompts)

    again = server.http.post("/v1/completions", json=body | {"prompt": prompts[0]}).json()
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == BLOCKS_OF_A_PROMPT
    assert deployment.prefills("remote") == before + len(prompts)
    wait_until(lambda: deployment.held == 0, LEASE_S / 2)


def test_the_operator_sees_each_role_apart_and_each_prompt_once(deployment):
    server, own = deployment.server, "scheduler?role=prefill"
    changed = server.admin.set(own, {"max_num_seqs": 3})
    assert [row["config"]["max_num_seqs"] for row in changed["replicas"]] == [
        3
    ] * deployment.prefill_ranks
    assert server.admin.get_scheduler()["config"]["max_num_seqs"] == 8
    server.admin.reset(own)

    counters = "vllm:prompt_tokens_total", "thinkserve_prompt_cache_tokens_total"
    rising = "thinkserve_prefill_busy_seconds_total", "vllm:nixl_bytes_transferred_sum"
    before = {name: server.metric(name) for name in counters + rising}
    complete(server, deployment.new_prompt(), 1)
    wait_until(lambda: all(server.metric(name) > before[name] for name in before))
    assert [server.metric(name) - before[name] for name in counters] == [PROMPT_TOKENS] * 2
    wait_until(lambda: server.admin.get("autopilot")["observed"]["prefill"]["busy"] > 0)


def test_many_prompts_and_their_choices_take_one_transfer_each(deployment):
    server, remote = deployment.server, deployment.prefills("remote")
    prompts = [deployment.new_prompt() for _ in range(4)]
    body = {"prompt": prompts, "n": 2, "max_tokens": TOKENS, "top_k": 1, "ignore_eos": True}
    # Background work never stays because the prefill group has a queue.
    body |= {"return_token_ids": True, "service_tier": "flex"}
    for choice in server.http.post("/v1/completions", json=body).json()["choices"]:
        deployment.written.append(Written(prompts[choice["index"] // 2], choice["token_ids"]))
    assert deployment.prefills("remote") == remote + len(prompts)
    for role, ranks in (("prefill", deployment.prefill_ranks), ("decode", deployment.ranks)):
        if ranks > 1:
            assert server.metric("thinkserve_ubatch_steps_total", ubatches="2", role=role)


def test_an_early_exit_finds_the_prompt_cached(deployment):
    server, cut = deployment.server, EXIT_AT_FIRST_PROBE["token_interval"]
    computed = "thinkserve_adaptive_probe_prefill_tokens_total"
    remote, before = deployment.prefills("remote"), server.metric(computed)
    prompt = deployment.tokens_of(COUNT_ON)
    choice = complete(server, prompt, 60, adaptive_compute=EXIT_AT_FIRST_PROBE | COUNTING)

    assert choice["adaptive_compute"]["exit"] == "early", choice
    assert deployment.prefills("remote") == remote + 1
    assert 0 < server.metric(computed) - before < MIN_TOKENS
    tokens = choice["token_ids"]
    closed = next(
        end
        for end in range(cut, len(tokens))
        if "</think>"
        in server.http.post("/detokenize", json={"tokens": tokens[:end]}).json()["prompt"]
    )
    deployment.written.append(Written(prompt, tokens, inserted=range(cut, closed + 1)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_own_transfer_is_refused(deployment, stream):
    transfer = {"do_remote_prefill": True, "remote_block_ids": [[1]]}
    body = {"messages": [{"role": "user", "content": "Hi"}], "kv_transfer_params": transfer}
    response = deployment.server.http.post("/v1/chat/completions", json=body | {"stream": stream})
    assert response.status_code == 400
    assert "prefill groups" in response.json()["error"]["message"]


def test_a_hang_up_frees_the_blocks_before_their_lease_ends(deployment):
    blocker, waiting, _ = deployment.prefilled_but_unread()
    waiting.hang_up()
    wait_until(lambda: deployment.held == 0, LEASE_S / 2)
    blocker.result()


def test_when_the_prefill_side_dies_the_decode_rank_computes_the_prompts(deployment):
    recomputed = deployment.prefills("recomputed")
    blocker, waiting, prompt = deployment.prefilled_but_unread()
    deployment.kill("PrefillEngine")
    wait_until(lambda: deployment.held == 0)
    blocker.result()
    deployment.written.append(Written(prompt, waiting.result()))
    assert deployment.prefills("recomputed") == recomputed + 1

    assert deployment.server.is_healthy()
    prompt = deployment.new_prompt()
    deployment.written.append(Written(prompt, complete(deployment.server, prompt, 4)["token_ids"]))


def test_when_the_decode_side_dies_the_stream_goes_on_and_no_block_stays_held(deployment):
    blocker, waiting, prompt = deployment.prefilled_but_unread()
    deployment.kill("Engine")
    blocker.result()
    deployment.written.append(Written(prompt, waiting.result()))
    wait_until(lambda: deployment.held == 0, 2 * LEASE_S)
