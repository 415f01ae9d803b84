"""What travels between ranks, as their timelines record it."""

import os
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from tests.support.models import EXPERTS, HIDDEN, tiny_moe
from tests.support.ranks import Ranks, greedy, new_prompt
from tests.support.reference import assert_greedy_matches, reference_model
from tests.ubatch.cpu.conftest import GROUP_OPTIONS

LAYERS, TOP_K = 3, 2
DISPATCHED_BYTES = 4 * (HIDDEN + 2 * TOP_K)  # a token's state, router weights and expert ids


def timelines_of_one_step(group, prompts):
    group.call("start_timeline")
    outputs = group.generate(*([(prompt, greedy(1))] for prompt in prompts))
    assert_greedy_matches(group.model, outputs)
    return group.call("stop_timeline")


def transfers(timeline, *names):
    return [span for span in timeline if span["kind"] == "transfer" and span["name"] in names]


def bytes_sent(timeline, name):
    return sum(span["bytes"] for span in transfers(timeline, name))


def visits(model, prompt, rank):
    """By transformers' routing: how often a token, at some layer, needs an expert on `rank`."""
    routers = reference_model(model)(torch.tensor([prompt]), output_router_logits=True)
    holders = torch.cat(routers.router_logits).topk(TOP_K).indices // (EXPERTS // 2)
    return int((holders == rank).any(dim=1).sum())


def test_a_token_goes_once_to_each_rank_that_holds_its_experts_and_to_no_other(group):
    prompts = [new_prompt(60), new_prompt(90)]
    timelines = timelines_of_one_step(group, prompts)
    for rank, peer in [(0, 1), (1, 0)]:
        expected = visits(group.model, prompts[rank], peer)
        assert 0 < expected < LAYERS * len(prompts[rank])
        assert len(transfers(timelines[rank], "dispatch")) == LAYERS * 3
        assert bytes_sent(timelines[rank], "dispatch") == expected * DISPATCHED_BYTES
        assert bytes_sent(timelines[peer], "combine") == expected * 4 * HIDDEN


def test_a_simulated_link_carries_one_transfer_at_a_time_while_others_compute(group):
    bytes_per_second = 500_000
    group.call("simulate_link", bytes_per_second)
    for timeline in timelines_of_one_step(group, [new_prompt(120), new_prompt(120)]):
        spans = sorted(transfers(timeline, "dispatch", "combine"), key=lambda span: span["start"])
        assert len(spans) == 2 * LAYERS * 3
        for span in spans:
            assert span["end"] - span["start"] == pytest.approx(span["bytes"] / bytes_per_second)
        assert all(first["end"] <= second["start"] for first, second in pairwise(spans))

        waits = [span for span in timeline if span["kind"] == "wait"]
        assert all(wait["end"] >= span["end"] for wait, span in zip(waits, spans, strict=True))

        computing = [span["microbatch"] for span in timeline if span["kind"] == "compute"]
        assert computing[:6] == [0, 1, 2, 0, 1, 2]


def test_a_stopped_timeline_records_nothing(group):
    assert all(timelines_of_one_step(group, [new_prompt(20), new_prompt(20)]))
    group.generate([(new_prompt(20), greedy(1))], [])
    assert group.call("stop_timeline") == [[], []]


@contextmanager
def children_log_to(path):
    console = os.dup(1)
    with path.open("w") as log:
        os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(console, 1)
        os.close(console)


@pytest.fixture(scope="class")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("lopsided") / "engines.log"


@pytest.fixture(scope="class")
def lopsided(shared_group, log):
    options = {"enable_dbo": True, "worker_extension_cls": "tests.support.faulty_worker.Faults"}
    with children_log_to(log):
        ranks = Ranks(tiny_moe(lopsided=True), size=2, **options, **GROUP_OPTIONS)
    with ranks:
        yield ranks


@pytest.mark.slow
class TestLopsidedGroup:
    """A second group on this host, in which no token needs rank 1. The last test kills it."""

    def test_enable_dbo_means_two_microbatches(self, lopsided):
        timelines_of_one_step(lopsided, [new_prompt(30), new_prompt(30)])
        assert lopsided.steps()[2, ""] == 1

    @pytest.mark.parametrize("count", [1, 2, 3, 4])
    def test_a_rank_that_receives_no_token_keeps_in_step(self, lopsided, count):
        lopsided.call("set_ubatch_count", count)
        first, second = timelines_of_one_step(lopsided, [new_prompt(40), new_prompt(50)])
        assert len(transfers(first, "dispatch")) == LAYERS * count
        assert bytes_sent(first, "dispatch") == bytes_sent(second, "combine") == 0
        assert bytes_sent(second, "dispatch") == LAYERS * 50 * DISPATCHED_BYTES

    def test_a_microbatch_that_raises_ends_every_rank_with_its_traceback(self, lopsided, log):
        from vllm.v1.engine.exceptions import EngineDeadError

        lopsided.call("set_ubatch_count", 3)
        lopsided.call_rank(1, "fail_in_microbatch", 1)
        work = [[(new_prompt(30), greedy(4))] for _ in range(2)]
        results = lopsided.generate(*work, return_exceptions=True)
        assert [type(result) for result in results] == [EngineDeadError] * 2
        for expected in ["in raise_injected_fault", "ArithmeticError", "microbatch 2 of 3"]:
            assert expected in log.read_text()
