import io
import json
import re

import pytest

from tests.support.server import EXIT_AT_FIRST_PROBE, free_port
from tests.thinkserve.scripted_openai import early_exit, refusal, reply, run_json, scripted_openai
from thinkserve.cli import main


def test_chat_shows_the_thinking_the_exit_and_the_tokens(capsys):
    with scripted_openai(lambda _: reply("[b]4\x1b\u2028!", report=early_exit())) as (url, _):
        assert main(["chat", "2 + 2?", "--url", url]) == 0
    assert re.sub(r"in [\d.]+ s", "in 0 s", capsys.readouterr().out) == (
        "Thinking\nPerhaps \\boxed{0}.\n\nAnswer\n[b]4\u2028!\n\n"
        "Stopped thinking early after 2 probes, at confidence 0.9991.\n"
        "110 tokens in 0 s: 90 thinking, 10 answer, 7 probe, 3 discarded.\n"
    )


def test_chat_sends_its_deadline_and_says_which_cutoff_ended_the_thinking(capsys):
    report = early_exit() | {"reason": "deadline"}
    with scripted_openai(lambda _: reply("4", report=report)) as (url, bodies):
        assert main(["chat", "2 + 2?", "--url", url, "--deadline-ms", "900"]) == 0
    assert bodies[0]["deadline_ms"] == 900
    assert "Stopped thinking to meet the deadline, after 2 probes" in capsys.readouterr().out


def test_chat_shows_a_votes_tally(capsys):
    vote = {"started": 6, "finished": 5, "agreeing": 4, "answers": {"4": 4, "5\x1b": 1}}
    report = early_exit() | {"vote": vote}
    with scripted_openai(lambda _: reply("4", report=report)) as (url, _):
        assert main(["chat", "2 + 2?", "--url", url, "--adaptive-compute", '{"votes": 8}']) == 0
    assert "\n5 of 6 samples finished: 4 for 4, 1 for 5.\n" in capsys.readouterr().out


def test_a_conversation_keeps_answers_but_not_thinking_or_failed_turns(monkeypatch, capsys):
    keyboard = io.StringIO("one\nfail\n\ntwo\n/clear\nthree\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)

    def script(body):
        return 400 if body["messages"][-1]["content"] == "fail" else reply("yes")

    with scripted_openai(script) as (url, bodies):
        assert main(["chat", "--url", url]) == 0
    sent = [[message["content"] for message in body["messages"]] for body in bodies]
    assert sent == [["one"], ["one", "yes", "fail"], ["one", "yes", "two"], ["three"]]
    assert "400: no room" in capsys.readouterr().err


def test_the_api_key_comes_from_the_flag_or_the_environment(monkeypatch, capsys):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "right")
    with scripted_openai(lambda _: reply("yes"), api_key="right") as (url, _):
        assert run_json(capsys, "chat", "?", "--url", url)["content"] == "yes"
        assert "--api-key" in refusal(capsys, "chat", "?", "--url", url, "--api-key", "wrong")
        assert "serves scripted, not x" in refusal(
            capsys, "chat", "?", "--url", url, "--model", "x"
        )


@pytest.mark.parametrize(
    ("ending", "cause"),
    [([], "before the reply was finished"), ([{"error": {"message": "rank died"}}], "rank died")],
)
def test_a_broken_stream_is_an_error(capsys, ending, cause):
    with scripted_openai(lambda _: reply("yes")[:1] + ending) as (url, _):
        assert cause in refusal(capsys, "chat", "?", "--url", url)


def test_an_absent_server_is_named(capsys):
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot reach http://{address}" in refusal(capsys, "chat", "?", "--url", address)


def test_live_chat_shows_an_early_exit(server, capsys):
    words = ["--max-tokens", "64", "--temperature", "0"]
    assert main(["chat", "Hi", *words, "--adaptive-compute", json.dumps(EXIT_AT_FIRST_PROBE)]) == 0
    shown = r"Thinking\n.+\nAnswer\n.+\nStopped thinking early after 1 probe, .+ 20 probe, "
    assert re.match(shown, capsys.readouterr().out, re.DOTALL)
