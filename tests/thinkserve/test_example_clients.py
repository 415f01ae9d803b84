import json
import runpy
from functools import partialmethod
from pathlib import Path

from openai.resources.chat import AsyncCompletions, Completions

from tests.support.server import EXIT_AT_FIRST_PROBE

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, argument, server, monkeypatch):
    for api in (Completions, AsyncCompletions):  # A sampled token may end the thinking at once.
        monkeypatch.setattr(api, "create", partialmethod(api.create, temperature=0))
    words = ["--base-url", f"{server.url}/v1", "--max-tokens", "64"]
    words += ["--adaptive-compute", json.dumps(EXIT_AT_FIRST_PROBE | {"answer_reserve": 0})]
    monkeypatch.setattr("sys.argv", [name, str(argument), *words])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_streaming_client_prints_the_thinking_and_the_report(server, monkeypatch, capsys):
    run_example("streaming_client.py", "Hi", server, monkeypatch)
    out = capsys.readouterr().out
    assert out.startswith("\n[thinking]\n")
    assert json.loads(out.rpartition("[adaptive compute]")[2])["probes"] >= 1


def test_the_batch_client_answers_in_the_files_order(server, monkeypatch, capsys, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n\n{"prompt": "two"}\n')
    run_example("batch_client.py", tmp_path / "prompts.jsonl", server, monkeypatch)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["prompt"] for line in lines] == ["one", "two"]
    assert all(line["tokens"] <= 64 and line["adaptive_compute"]["probes"] for line in lines)
