import json
from types import SimpleNamespace

import pytest

from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.methods import Logprob, method_for
from deployments.adaptive.reading.task import Task
from tests.thinkserve.scripted_openai import run_json, write_problems
from thinkserve.bench.traces.format import read_traces
from thinkserve.bench.traces.recorder import Recorder
from thinkserve.bench.traces.thinking import find_thinking, tokens_before
from thinkserve.client.openai_api import Reply

CALL_OF_F = '[{"arguments": {}, "name": "f"}]'


def test_a_recorded_trace_replays_the_exit_that_the_live_loop_takes(server, tmp_path, capsys):
    record = [
        *("bench", "record", write_problems(tmp_path, 1), "--output", tmp_path),
        *("--max-tokens", 64, "--temperature", 0, "--instruction", "", "--cut-interval", 40),
        *("--method", "prompting", "--prompt", "Sum?", "--token-interval", 24),
    ]
    result = run_json(capsys, *record)
    (trace,) = read_traces(tmp_path / "traces.jsonl")
    assert (trace.tokens, trace.answer_tokens, trace.gold, trace.correct) == (64, 0, "0", False)
    assert [probe.position for probe in trace.probes] == [24, 48]
    assert [position for position, _ in trace.cuts] == [40]
    assert (trace.truncated, result["truncated"]) == (True, 1)
    assert run_json(capsys, *record) == result
    assert len(read_traces(tmp_path / "traces.jsonl")) == 1

    loop = {"method": "prompting", "prompt": "Sum?", "window": 1, "token_interval": 24}
    live = run_json(
        capsys,
        *("chat", "Say 0", "--max-tokens", 64, "--temperature", 0),
        *("--adaptive-compute", json.dumps(loop)),
    )["report"]
    replayed = run_json(
        capsys, "bench", "replay", result["traces"], "--window", 1, "--token-interval", 24
    )
    assert (live["exit"], replayed["exit_rate"]) == ("early", 1)
    assert replayed["tokens_saved"] == pytest.approx(1 - (24 + live["probe_tokens"]) / 64)
    assert replayed["fixed_budget"] is not None


def test_live_logprob_probes_are_asked_for_by_token_id(server, tmp_path, capsys):
    run_json(
        capsys,
        *("bench", "record", write_problems(tmp_path, 1), "--output", tmp_path, "--no-cuts"),
        *("--max-tokens", 12, "--token-interval", 8, "--method", f"{__name__}:Anywhere"),
    )
    (trace,) = read_traces(tmp_path / "traces.jsonl")
    (probe,) = trace.probes
    assert (probe.position, probe.cost, len(probe.logprobs), trace.cuts) == (8, 20, 20, [])
    assert "".join(probe.tokens) == probe.text


class Anywhere(Logprob):
    """The tiny model never says "Wait"."""

    is_rationed = False

    def is_probe_point(self, before, upcoming, waited):
        return True


class SureOfSeven:
    """A client whose token ids are the tokens' own text, and whose model always boxes 7."""

    model = SimpleNamespace(context=200)

    async def pieces(self, token_ids):
        return list(token_ids)

    async def decode(self, token_ids):
        return "".join(token_ids)

    async def encode(self, text):
        return [text]

    async def complete(self, prompt, **_):
        tokens = ["{", "7", "}\n", "</think>", "Seven"]
        logprobs = {"token_logprobs": [-0.5, -0.001, -0.002, -0.1, -2]}
        choice = {"text": "".join(tokens), "token_ids": tokens, "finish_reason": "length"}
        return choice | {"logprobs": logprobs}


@pytest.mark.parametrize(("model", "cost"), [("R1-Distill", 3), ("Qwen3", 4)])
async def test_probes_stand_at_wait_and_end_where_the_live_ones_would(model, cost):
    tokens = ["a"] * 260 + ["</think>", "7"]
    tokens[10] = tokens[130] = tokens[140] = tokens[250] = "Wait"  # Early, due, too soon, no room.
    recorder = Recorder(
        SureOfSeven(), Logprob(options_for(AdaptiveSettings(), model)), "</think>", 64
    )

    trace = await recorder.examine(Reply(thinking="a", token_ids=tokens))

    (probe,) = trace["probes"]
    assert (probe.position, probe.answer, probe.cost) == (130, "7", cost)
    assert probe.closed_thinking == (model == "Qwen3")
    assert (trace["answer_tokens"], trace["cuts"]) == (2, [(64, "7"), (128, "7")])


def test_a_marker_may_span_tokens():
    assert tokens_before("</think>", ["So", " 7", ".</", "think", ">", "7"]) == 2


class Calls(SureOfSeven):
    model = SimpleNamespace(context=2000)

    def __init__(self, *tokens):
        self.tokens, self.prompts, self.fields = tokens, [], []

    async def complete(self, prompt, max_tokens, **fields):
        self.prompts.append(prompt)
        self.fields.append(fields)
        tokens = self.tokens[:max_tokens]
        ending = "stop" if tokens == self.tokens else "length"
        logprobs = {"token_logprobs": [-1e-5] * len(tokens)}
        return {"token_ids": tokens, "finish_reason": ending, "logprobs": logprobs}


@pytest.mark.parametrize(
    ("tokens", "cost", "answer"),
    [
        (("\n", "<tool_call>", '{"name": "f"}', "</tool_call>", "<eos>"), 5, CALL_OF_F),
        (("\n", "No", " call", " fits", "<eos>"), 2, ""),
    ],
)
async def test_with_tools_a_probe_closes_the_thinking_and_reads_the_call(tokens, cost, answer):
    options = options_for(AdaptiveSettings(), "any", task=Task("tool_call"))
    client, run = Calls(*tokens), ["a"] * 70 + ["\n\n", "b", "</think>"]
    trace = await Recorder(client, method_for(options), "</think>", 64).examine(
        Reply(token_ids=run)
    )
    (probe,) = trace["probes"]
    assert (probe.position, probe.cost, probe.answer, trace["cuts"]) == (71, cost, answer, [])
    assert client.prompts[-1] == [*run[:71], "</think>"]


async def examined(client, kind, run, prompt=(), **fields):
    method = method_for(options_for(AdaptiveSettings(), "any", task=Task(kind)))
    reply = Reply(token_ids=run, prompt_token_ids=list(prompt))
    return await Recorder(client, method, "</think>", 0, **fields).examine(reply)


THINKS = ["<think>", *["a"] * 70, "\n\n", "b", "</think>", "{}", "<eos>"]


async def test_a_draft_and_a_whole_probe_keep_the_requests_sampling_and_grammar():
    own = {"seed": 0, "temperature": 0.6, "response_format": {"type": "json_object"}}
    client = Calls("{", "}", "<eos>")
    trace = await examined(client, "json", THINKS, ["Go"], request=own | {"messages": []})
    draft = trace["draft"]
    assert (draft.answer, draft.tokens, draft.closed_thinking) == ("{}", ["{", "}", "<eos>"], True)
    assert (trace["thinking_start"], len(trace["probes"]), "guess" in trace) == (1, 1, False)
    assert ["Go", "<think>", "\n\n</think>"] in client.prompts
    assert all(own.items() <= sent.items() and "messages" not in sent for sent in client.fields)


async def test_a_short_answer_gets_a_greedy_guess_where_the_prompt_opened_the_thinking():
    client = Calls("{", "7", "}", "<eos>")
    trace = await examined(client, "short", ["a", "</think>", "7"], ["<think>", "\n"])
    assert (trace["guess"].position, trace["guess"].answer, trace["draft"].cost) == (0, "7", 4)
    assert [prompt[2:] for prompt in client.prompts] == [[Logprob.default_prompt], ["\n</think>"]]
    assert client.fields[0]["temperature"] == 0


@pytest.mark.parametrize(
    ("tokens", "max_tokens", "cost"),
    [(["1"] * 600, None, 512), (["1"] * 600, 10, 8), (["{}", "<think>", "So", "<eos>"], None, 2)],
)
async def test_a_draft_that_runs_out_or_thinks_again_has_not_ended(tokens, max_tokens, cost):
    trace = await examined(Calls(*tokens), "json", THINKS, request={"max_tokens": max_tokens})
    assert (trace["draft"].cost, trace["draft"].closed_thinking) == (cost, False)


@pytest.mark.parametrize(
    ("kind", "run", "fields"),
    [
        ("open", THINKS, {}),
        ("json", THINKS, {"records_draft": False}),
        ("tool_call", ["No", " call", "<eos>"], {}),
    ],
)
async def test_no_draft_is_recorded_where_a_server_would_write_none(kind, run, fields):
    assert "draft" not in await examined(Calls("{}", "<eos>"), kind, run, **fields)


@pytest.mark.parametrize(
    ("prompt", "pieces", "has_tools", "is_marked", "found"),
    [
        ("", ["\n", "<th", "ink>", "a", "</think>", "7"], False, True, (3, 4)),
        ("<think>\n", ["a", "b"], False, True, (0, 2)),
        ("", ["<think>", "a", "<tool_call>", "{}"], True, True, (1, 2)),
        ("", ["<think>", "a", "<tool_call>", "b", "</think>"], False, True, (1, 4)),
        ("", ["<tool_call>", "{}"], True, True, (None, 0)),
        ("<think>\n\n</think>\n", ["It", " is", " 7"], False, True, (None, 0)),
        ("", ["It", " is", " 7"], False, False, (None, 3)),
    ],
)
def test_the_thinking_is_found_in_a_run(prompt, pieces, has_tools, is_marked, found):
    thinking = find_thinking(prompt, pieces, ("<think>", "</think>"), has_tools, is_marked)
    assert (thinking.start, thinking.end) == found


def test_a_log_of_requests_is_recorded_and_replayed_with_no_gold(server, tmp_path, capsys):
    messages = [{"role": "user", "content": "Go"}]
    schema = {"response_format": {"type": "json_object"}}
    lines = [{"messages": messages}, {"custom_id": "a", "body": {"messages": messages, **schema}}]
    lines.append({"messages": messages, "adaptive_compute": {"kind": "short"}})
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = ("bench", "record", tmp_path / "log.jsonl", "--output", tmp_path, "--max-tokens", 8)
    result = run_json(capsys, *words)
    traces = read_traces(tmp_path / "traces.jsonl")
    assert [trace.kind for trace in traces] == ["open", "json", "short"]
    assert ({trace.gold for trace in traces}, result["open"]) == ({None}, 1)
    replayed = run_json(capsys, "bench", "replay", result["traces"], "--output", tmp_path)
    assert "accuracy" not in result.keys() | replayed.keys()
    assert replayed["uncomparable"] == 3
