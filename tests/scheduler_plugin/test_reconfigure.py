from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from scheduler_plugin import boot
from scheduler_plugin.config import ReconfigureError


def test_lowering_max_num_seqs_lets_running_requests_finish(make_rig):
    rig = make_rig()
    first = rig.add_many("first", 4, tokens=5)
    later = rig.add_many("later", 2, tokens=5)
    rig.step()
    rig.change(max_num_seqs=1)
    assert list(rig.step().num_scheduled_tokens) == first

    rig.run_until(lambda: len(rig.finished) == 4)
    assert list(rig.step().num_scheduled_tokens) == ["later0"]
    rig.drain()
    assert rig.generated == dict.fromkeys(first + later, 5)


def test_raising_max_num_seqs_admits_at_the_next_step(make_rig):
    rig = make_rig()
    rig.change(max_num_seqs=1)
    names = rig.add_many("r", 4)
    assert list(rig.step().num_scheduled_tokens) == names[:1]
    rig.change(max_num_seqs=3)
    assert list(rig.step().num_scheduled_tokens) == names[:3]


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_budget_below_the_running_count_starves_nobody(make_rig, drafts):
    rig = make_rig(drafts=drafts)
    names = rig.add_many("r", 4)
    rig.step(2)
    rig.change(max_num_seqs=1, max_num_batched_tokens=1 + drafts)
    for _ in range(5):
        assert rig.step().num_scheduled_tokens == dict.fromkeys(names, 1 + drafts)


def test_the_budget_sets_the_size_of_prefill_chunks(make_rig):
    rig = make_rig()
    rig.add("long", prompt=100)
    for budget, chunk in [(10, 10), (30, 30), (128, 60)]:
        rig.change(max_num_batched_tokens=budget)
        assert rig.step().num_scheduled_tokens == {"long": chunk}


def test_the_threshold_caps_each_prefill(make_rig):
    rig = make_rig()
    rig.add_many("r", 2, prompt=40)
    rig.change(long_prefill_token_threshold=8)
    assert rig.step().num_scheduled_tokens == {"r0": 8, "r1": 8}
    rig.change(long_prefill_token_threshold=0)
    assert rig.step().num_scheduled_tokens == {"r0": 32, "r1": 32}


def test_a_refused_change_changes_nothing(make_rig):
    rig = make_rig()
    names = rig.add_many("r", 4)
    before = rig.status
    with pytest.raises(ReconfigureError, match=r"max_num_batched_tokens=129 .* 128"):
        rig.change(max_num_seqs=1, policy="priority", max_num_batched_tokens=129)
    assert rig.status == before
    assert list(rig.step().num_scheduled_tokens) == names


def test_without_chunked_prefill_the_budget_must_hold_the_context(make_rig):
    rig = make_rig(enable_chunked_prefill=False, max_num_batched_tokens=256)
    with pytest.raises(ReconfigureError, match=r"127 .* 128"):
        rig.change(max_num_batched_tokens=127)
    rig.change(max_num_batched_tokens=128)
    rig.add("longest", prompt=127, tokens=1)
    rig.drain()
    assert rig.finished == ["longest"]


def test_the_budget_must_hold_an_image_that_cannot_be_split(monkeypatch):
    budget = SimpleNamespace(mm_max_toks_per_item={"image": 100, "audio": 20})
    monkeypatch.setattr(boot, "MultiModalBudget", lambda *_: budget)
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(disable_chunked_mm_input=True),
        model_config=SimpleNamespace(supports_multimodal_inputs=True),
    )
    assert boot._longest_unsplittable_input(config) == 100


def test_a_model_that_replays_prefixes_keeps_its_boot_chunk_size(make_rig):
    scheduler = make_rig(long_prefill_token_threshold=64).scheduler
    scheduler.prefix_replay_tokens = 32
    limits = boot.read_limits(scheduler, boot.ProbeRoom(), ["fcfs", "priority"])
    assert (limits.min_chunk_tokens, limits.policies) == (64, ("fcfs",))


def test_an_older_version_is_ignored_and_an_equal_one_applied(make_rig):
    rig = make_rig()
    assert rig.status.version == 0
    for sent, seqs, expected in [
        (0, 3, (0, 3)),
        (5, 2, (5, 2)),
        (4, 1, (5, 2)),
        (5, 4, (5, 4)),
        (None, 1, (6, 1)),
    ]:
        rig.change(sent, max_num_seqs=seqs)
        assert (rig.status.version, rig.status.config.max_num_seqs) == expected


def test_status_counts_requests_and_steps(make_rig):
    rig = make_rig(probe_slots=2)
    rig.add_many("r", 7)
    rig.step(3)
    rig.change(1, max_num_seqs=2)
    rig.step(2)
    rig.change(1, max_num_seqs=2)  # Sent again, as by a controller that missed the reply.
    status = rig.status
    assert (status.running, status.waiting, status.steps, status.applied_at_step) == (4, 3, 5, 3)
    assert status.boot.max_num_seqs == status.limits.ceiling.max_num_seqs == 4


def test_an_engine_can_boot_high_and_start_lower(make_rig):
    rig = make_rig(additional_config={"live_scheduler": {"max_num_seqs": 1}})
    rig.add_many("r", 4)
    assert len(rig.step().num_scheduled_tokens) == rig.status.boot.max_num_seqs == 1
    rig.change(max_num_seqs=4)
    assert len(rig.step().num_scheduled_tokens) == 4


@pytest.mark.parametrize("start", [{"max_num_seqs": 5}, {"max_num_seqs": "2"}])
def test_bad_starting_values_fail_the_boot(make_rig, start):
    with pytest.raises((ReconfigureError, ValidationError), match="max_num_seqs"):
        make_rig(additional_config={"live_scheduler": start})


def test_the_config_that_workers_share_keeps_its_boot_values(make_rig):
    rig = make_rig()
    rig.change(max_num_batched_tokens=8, long_prefill_token_threshold=4)
    rig.step()
    shared = rig.scheduler.vllm_config.scheduler_config
    assert (shared.max_num_batched_tokens, shared.long_prefill_token_threshold) == (128, 0)
