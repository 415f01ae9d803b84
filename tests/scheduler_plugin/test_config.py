import pickle
import subprocess
import sys

import pytest
from pydantic import ValidationError

from scheduler_plugin.config import (
    Ceiling,
    Limits,
    LiveConfig,
    ReconfigureError,
    SchedulerReconfigure,
)

BUDGET, THRESHOLD = "max_num_batched_tokens", "long_prefill_token_threshold"
CEILING = Ceiling(max_num_seqs=64, max_num_batched_tokens=2048)
CONFIG = LiveConfig(
    max_num_seqs=8, max_num_batched_tokens=2048, long_prefill_token_threshold=0, policy="fcfs"
)


def check(change, **limits):
    config = CONFIG.merged(SchedulerReconfigure(**change))
    Limits(ceiling=CEILING, max_model_len=1000, **limits).check(config)


def test_a_change_overrides_only_the_fields_it_sets():
    change = SchedulerReconfigure.model_validate_json('{"max_num_seqs": 2, "policy": null}')
    assert dict(CONFIG.merged(change)) == dict(CONFIG) | {"max_num_seqs": 2}


def test_a_change_can_switch_the_threshold_off():
    on = CONFIG.merged(SchedulerReconfigure(long_prefill_token_threshold=9))
    assert on.merged(SchedulerReconfigure(long_prefill_token_threshold=0)) == CONFIG


@pytest.mark.parametrize(
    "field, value",
    [
        *[("max_num_seqs", value) for value in (0, -1, True, 8.0, "8", [8])],
        (BUDGET, 0),
        (THRESHOLD, -1),
        ("policy", ""),
        ("policy", 1),
        ("max_num_seq", 8),
    ],
)
def test_malformed_changes_are_refused_by_field(field, value):
    with pytest.raises(ValidationError) as refusal:
        SchedulerReconfigure(**{field: value})
    assert refusal.value.errors()[0]["loc"] == (field,)


@pytest.mark.parametrize(
    "field, last_allowed, refused, limits",
    [
        ("max_num_seqs", 64, 65, {"probe_slots": 4}),
        (BUDGET, 2048, 2049, {}),
        (BUDGET, 8, 7, {}),
        (BUDGET, 32, 31, {"speculative_tokens": 3}),
        (BUDGET, 1000, 999, {"chunked_prefill": False}),
        (BUDGET, 256, 255, {"min_chunk_tokens": 256}),
        (BUDGET, 2048, 2047, {"speculative_tokens": 300}),  # It booted so; vLLM allows that.
        (THRESHOLD, 1000, 1001, {}),
        (THRESHOLD, 0, 16, {"chunked_prefill": False}),
        (THRESHOLD, 4, 3, {"speculative_tokens": 3}),
        (THRESHOLD, 256, 255, {"min_chunk_tokens": 256}),
        ("policy", "deadline", "lifo", {}),
    ],
)
def test_a_refusal_names_the_field_the_value_and_the_limit(field, last_allowed, refused, limits):
    check({field: last_allowed}, **limits)
    with pytest.raises(ReconfigureError, match=rf"^{field}={refused!r} .*\b{last_allowed}\b"):
        check({field: refused}, **limits)


def test_fields_are_judged_together():
    check({BUDGET: 4, "max_num_seqs": 4})
    with pytest.raises(ReconfigureError, match="max_num_seqs=8"):
        check({BUDGET: 4})


def test_a_refusal_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(ReconfigureError("max_num_seqs", 9, "is above 8")))
    assert (error.field, error.value, str(error)) == (
        "max_num_seqs",
        9,
        "max_num_seqs=9 is above 8",
    )


def test_a_controller_needs_no_vllm():
    script = (
        "import sys; from scheduler_plugin import client, config, hints, policies, slots;"
        "print(sorted({'vllm', 'torch', 'ray'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
