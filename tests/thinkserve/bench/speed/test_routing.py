import json

import pytest

from tests.support.data import shared_data
from tests.thinkserve.scripted_openai import refusal, run_json


def rows_by_name(result):
    return {(row["routing"], row["gateways"]): row for row in result["rows"]}


def test_a_second_turn_finds_all_of_the_first_only_when_routed_by_cache(tmp_path, capsys):
    turns = [
        {"input_length": 1024, "hash_ids": [1, 2]},
        {"input_length": 1536, "hash_ids": [1, 2, 3]},
    ]
    lines = (
        json.dumps(turn | {"timestamp": 9000 * n, "output_length": 5})
        for n, turn in enumerate(turns)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    result = run_json(capsys, "bench", "routing", tmp_path / "trace.jsonl", "--output", tmp_path)
    rows = rows_by_name(result)
    assert rows["least_loaded", 1]["cached"] == 0
    assert rows["cache_aware", 4]["cached"] == result["pooled_cache"] == pytest.approx(0.4)


def test_tenants_share_no_system_prompt(tmp_path, capsys):
    turns = ({"timestamp": n, "hash_ids": [0, n]} for n in (1, 2))
    lines = (json.dumps(turn | {"input_length": 1024, "output_length": 5}) for turn in turns)
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    command = "bench", "routing", trace, "--output", tmp_path
    assert run_json(capsys, *command)["pooled_cache"] == 0.25
    assert run_json(capsys, *command, "--tenants", 2)["pooled_cache"] == 0


def csv_of(tmp_path, *rows):
    lines = ["at_s,tenant,prompt_tokens,thinking_tokens,answer_tokens", *rows, ""]
    (path := tmp_path / "trace.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return path


def test_a_rank_with_one_long_chain_is_spared_only_when_kv_counts(tmp_path, capsys):
    rows = [f"{10 * n},a,{30_000 if n == 0 else 10_000},100000,0" for n in range(4)]
    # The last request only makes the simulation look at the ranks once more.
    trace = csv_of(tmp_path, *rows, "40,a,1,1,0")
    flags = "--ranks", 2, "--gateways", 1, "--cache-tokens", 38_000, "--output", tmp_path
    result = run_json(capsys, "bench", "routing", trace, *flags)
    assert result["rows"][0]["overfull"] == 0 < result["rows_without_kv"][0]["overfull"]


def test_a_prefix_that_running_requests_share_is_held_once(tmp_path, capsys):
    turn = {"input_length": 4096, "output_length": 1000, "hash_ids": list(range(8))}
    lines = (json.dumps(turn | {"timestamp": 1000 * n}) for n in range(4))
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    flags = "--ranks", 1, "--cache-tokens", 5000, "--output", tmp_path
    assert run_json(capsys, "bench", "routing", trace, *flags)["rows"][0]["overfull"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"), [(("--tenants", 2), "its own tenants"), (("--from-s", 5), "from 5 s on")]
)
def test_flags_that_do_not_suit_the_trace_are_refused(tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "bench", "routing", csv_of(tmp_path, "0,a,1,1,1"), *flags)


def test_a_line_that_lacks_a_field_is_named(tmp_path, capsys):
    (tmp_path / "trace.jsonl").write_text('{"timestamp": 0}')
    assert "line 1: input_length" in refusal(capsys, "bench", "routing", tmp_path / "trace.jsonl")


@pytest.mark.wide
def test_production_conversations_find_nearly_what_one_pooled_cache_would(tmp_path, capsys):
    trace = shared_data("mooncake/conversation_trace.jsonl.gz")
    rows = rows_by_name(run_json(capsys, "bench", "routing", trace, "--output", tmp_path))
    assert rows["cache_aware", 1]["cached"] >= 0.25
    assert rows["cache_aware", 1]["busiest_rank"] <= 1.2
    assert rows["cache_aware", 4]["cached"] >= 0.24


@pytest.mark.wide
def test_reasoning_traffic_fills_sixteen_ranks_evenly(tmp_path, capsys):
    trace = shared_data("tenants/r1_clients.csv.gz")
    result = run_json(capsys, "bench", "routing", trace, "--ranks", 16, "--output", tmp_path)
    assert all(row["heaviest_rank_kv"] <= 1.09 for row in result["rows"])
    assert all(row["heaviest_rank_kv"] > 1.12 for row in result["rows_without_kv"])
