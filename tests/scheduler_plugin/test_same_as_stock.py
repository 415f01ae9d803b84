"""The live scheduler against stock vLLM, step by step, on seeded random workloads."""

import random

import pytest

from tests.scheduler_plugin.rig import live_rig, stock_rig

SETUPS = {
    "roomy": {},
    "preempting": {"blocks": 10},
    "small-budget": {"max_num_batched_tokens": 8, "long_prefill_token_threshold": 5},
    "unchunked": {"enable_chunked_prefill": False},
    "fewer-active": {"max_num_active_seqs": 2, "max_num_scheduled_tokens": 24},
    "speculative": {"drafts": 2, "max_num_batched_tokens": 10},
    "cache-aware": {"cache_aware_admission_window": 6, "cache_aware_admission_threshold": 0.0},
    "remote-kv": {"remote_kv": True, "max_num_inflight_kv_loads": 2, "blocks": 24, "tally": True},
    "priority": {"policy": "priority", "blocks": 10},
}


def decisions(rig, seed):
    """Everything the scheduler tells the workers, for one workload."""
    rng = random.Random(seed)
    names, steps = [], []
    while len(steps) < 40 or rig.scheduler.requests:
        for _ in range(rng.choice([0, 0, 1, 3]) if len(steps) < 40 else 0):
            names.append(f"r{len(names)}")
            prompt, tokens = rng.randint(1, 70), rng.randint(1, 25)
            rig.add(names[-1], prompt, tokens, priority=rng.randint(0, 2), fill=rng.randint(1, 5))
        if names and rng.random() < 0.1:
            rig.abort(rng.choice(names))
        output = rig.step()
        cached = output.scheduled_cached_reqs
        steps.append(
            (
                list(output.num_scheduled_tokens.items()),
                [(r.req_id, r.block_ids, r.num_computed_tokens) for r in output.scheduled_new_reqs],
                (cached.req_ids, cached.new_block_ids, cached.num_computed_tokens),
                output.scheduled_spec_decode_tokens,
                output.preempted_req_ids,
                output.finished_req_ids,
                output.kv_connector_metadata,
                rig.scheduler.get_request_counts(),
            )
        )
        assert len(steps) < 5000
    return steps


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("setup", SETUPS)
def test_an_unchanged_scheduler_decides_as_stock_vllm_does(setup, is_async):
    settings = SETUPS[setup] | {"async_scheduling": is_async}
    preempted = False
    for seed in range(4):
        expected = decisions(stock_rig(**settings), seed)
        probe_slots = 0 if "max_num_active_seqs" in settings else seed % 2
        assert decisions(live_rig(probe_slots=probe_slots, **settings), seed) == expected
        preempted |= any(step[4] for step in expected)
    assert preempted or settings.get("blocks") != 10, "this setup is meant to run out of blocks"


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    "change",
    [
        {"max_num_seqs": 2},
        {"max_num_batched_tokens": 12},
        {"max_num_batched_tokens": 32, "long_prefill_token_threshold": 3},
        {"policy": "priority"},
    ],
    ids="+".join,
)
def test_a_changed_scheduler_decides_as_stock_vllm_booted_that_way(change, is_async):
    shared = {"async_scheduling": is_async, "blocks": 12}
    shared["long_prefill_token_threshold_adaptive"] = True
    for seed in range(2):
        rig = live_rig(**shared)
        rig.change(**change)
        assert decisions(rig, seed) == decisions(stock_rig(**shared, **change), seed)
