"""With the loop off, a client cannot tell the Gateway from `vllm serve`."""

import re

import pytest

from tests.support.models import tiny_moe
from tests.support.server import BIN, free_port, running
from tests.support.shared_server import engine_options
from tests.support.streams import events

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "temperature": 0}
NO_THINKING = CHAT | {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 60}
COMPLETION = {"model": "tiny", "prompt": "Once", "max_tokens": 12, "temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}

GENERATIONS = {
    "chat with no model": ("/v1/chat/completions", CHAT),
    "logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 3}),
    "seeded n=3": ("/v1/chat/completions", CHAT | {"n": 3, "seed": 7, "temperature": 1}),
    "json schema": ("/v1/chat/completions", NO_THINKING | {"response_format": JSON_FORMAT}),
    "named tool": ("/v1/chat/completions", NO_THINKING | {"tools": [TOOL], "tool_choice": TOOL}),
    "thinking budget": ("/v1/chat/completions", CHAT | {"thinking_token_budget": 4}),
    "loop refused": ("/v1/chat/completions", CHAT | {"adaptive_compute": False}),
    "two prompts": ("/v1/completions", COMPLETION | {"prompt": ["a", "b"], "echo": True}),
    "stop string": ("/v1/completions", COMPLETION | {"stop": list("aeio"), "max_tokens": 60}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 8, "temperature": 0}),
}
OTHERS = {
    "prompt logprobs": ("/v1/completions", COMPLETION | {"prompt_logprobs": 2}),
    "beam search": ("/v1/completions", COMPLETION | {"use_beam_search": True, "n": 2}),
    "tokenize": ("/tokenize", {"messages": CHAT["messages"]}),
    "detokenize": ("/detokenize", {"tokens": [40, 41, 42]}),
    "unknown model": ("/v1/completions", COMPLETION | {"model": "other"}),
    "bad temperature": ("/v1/completions", COMPLETION | {"temperature": -1}),
    "bad token id": ("/v1/completions", COMPLETION | {"prompt": [10**6]}),
    "too long": ("/v1/completions", COMPLETION | {"max_tokens": 10**6}),
    "no messages": ("/v1/chat/completions", {}),
}
_VOLATILE = {"id", "item_id", "created", "created_at", "completed_at", "system_fingerprint"}


@pytest.fixture(scope="module")
def vllm_serve(tmp_path_factory):
    """Stock `vllm serve` on one unsplit rank, which is also the plainest reference."""
    folder, port = tmp_path_factory.mktemp("vllm"), free_port()
    flags = [f"--{name}={value}" for name, value in engine_options(folder).items()]
    flags += ["--enable-auto-tool-choice", "--host=127.0.0.1", f"--port={port}"]
    with running([BIN / "vllm", "serve", tiny_moe(), *flags], port, folder) as server:
        yield server


def comparable(value, approximate=False):
    """`value` without ids and times. Logprobs differ in their last digits with the batch."""
    if isinstance(value, dict):
        return {
            key: key in _VOLATILE or comparable(item, approximate) for key, item in value.items()
        }
    if isinstance(value, list):
        return [comparable(item, approximate) for item in value]
    return pytest.approx(value, abs=1e-3) if approximate and isinstance(value, float) else value


def merged(chunks):
    """A stream with its chunk boundaries taken out: those depend on timing, in vLLM too."""
    choices, others = {}, []
    for chunk in chunks:
        if not chunk.get("choices"):
            if not re.search(r"\.delta$", chunk.get("type", "")):
                others.append(chunk | {"sequence_number": None})
            continue
        for choice in chunk["choices"]:
            choices[choice["index"]] = joined(choices.get(choice["index"]), choice)
    return [[choices[index] for index in sorted(choices)], others]


def joined(earlier, later, key=""):
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(later, dict):
        return {k: joined(earlier.get(k), later.get(k), k) for k in earlier | later}
    if key == "tool_calls":
        return [joined(earlier[0], later[0])]
    return earlier + later if isinstance(later, str | list) else later


def fresh(body):
    """Salted, so that usage never shows tokens cached by an earlier test."""
    return body | {"cache_salt": str(free_port())} if "max_output_tokens" in body else body


@pytest.mark.parametrize("case", GENERATIONS | OTHERS)
def test_plain_responses_are_the_same(server, vllm_serve, case):
    path, body = (GENERATIONS | OTHERS)[case]
    body = fresh(body)
    ours, theirs = (each.http.post(path, json=body) for each in (server, vllm_serve))
    assert ours.status_code == theirs.status_code
    assert theirs.is_success or case in OTHERS
    assert ours.headers["content-type"] == theirs.headers["content-type"]
    assert comparable(ours.json()) == comparable(theirs.json(), approximate=True)


@pytest.mark.parametrize("case", GENERATIONS)
def test_streams_are_the_same(server, vllm_serve, case):
    path, body = GENERATIONS[case]
    body = fresh(body) | {"stream": True}
    if path != "/v1/responses":
        body["stream_options"] = {"include_usage": True}
    ours, theirs = (each.http.post(path, json=body) for each in (server, vllm_serve))
    assert (ours.status_code, theirs.status_code) == (200, 200)
    assert ours.text.endswith("[DONE]\n\n") == theirs.text.endswith("[DONE]\n\n")
    expected = comparable(merged(events(theirs)), approximate=True)
    assert comparable(merged(events(ours))) == expected


def test_the_model_list_is_the_same(server, vllm_serve):
    ours, theirs = (each.http.get("/v1/models").json() for each in (server, vllm_serve))
    assert comparable(ours) == comparable(theirs)
