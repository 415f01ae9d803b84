import json

from tests.support.shared_server import MAX_BODY_BYTES, MAX_REQUESTS
from tests.thinkserve.scripted_openai import refusal, run_json
from thinkserve.bench.speed import bodies

LIMITS = {"max_body_bytes": MAX_BODY_BYTES, "max_requests": MAX_REQUESTS}


def test_it_reports_the_status_and_the_gap_of_a_body_on_each_side_of_a_limit(
    server, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(bodies, "too_slow", lambda _: [])  # A test does not depend on speed.
    flags = ["--only", "vllm_xargs", "--repeats", 1, "--watch", 0, "--streams", 2]
    limits = json.dumps(LIMITS | {"max_n": 2})
    result = run_json(capsys, "bench", "bodies", *flags, "--limits", limits, "--output", tmp_path)
    assert [(row["body"], row["status"]) for row in result["rows"]] == [
        ("a small body", 200),
        ("n x vllm_xargs", 200),
        ("too large vllm_xargs", 400),
    ]
    assert all(row["gap_s"] > 0 for row in result["rows"])
    assert (tmp_path / "bodies.png").exists()


def test_a_long_gap_and_a_slow_refusal_fail_and_a_slow_answer_does_not():
    columns = "body", "past_a_limit", "answer_s", "gap_s"
    rows = [("gap", False, 0, 0.5), ("refusal", True, 1, 0), ("answer", False, 9, 0.4)]
    rows = [dict(zip(columns, row, strict=True)) for row in rows]
    assert bodies.too_slow({"rows": rows}) == ["gap", "refusal"]


def test_a_wrong_limit_is_named(capsys):
    assert "max_tools" in refusal(capsys, "bench", "bodies", "--limits", '{"max_tools": 0}')
