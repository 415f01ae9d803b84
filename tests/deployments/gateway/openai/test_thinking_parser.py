"""Replies whose thinking vLLM's parser would put in the wrong place, on each route."""

import pytest

from tests.deployments.adaptive.startup.families import write_model
from tests.deployments.adaptive.startup.scripted_gateway import (
    DOUBTS,
    DRAFT,
    END,
    QUESTION,
    TOOL,
    serve,
)

TEXT = DRAFT + DOUBTS
CALL = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
PREFILL = {"role": "assistant", "content": "The sum"}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
TOOLS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
BOTH = (False, True)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tuned", "qwen3")


async def split(client, output, *messages, **fields):
    """The reasoning and the content, which must be the same whole and streamed."""
    parts = set()
    for stream in BOTH:
        client.model.script(output + END, "42." + END)
        reply = await client.chat(*messages, stream=stream, **fields)
        parts.add((reply.reasoning, reply.content))
    (only,) = parts
    return only


async def test_with_the_loop_off_a_reply_keeps_vllms_faults_unless_it_asks_for_the_loop(qwen3):
    """If the first two change, vLLM has mended them, and our parser has less to do."""
    quote = "<think>Is it <tool_call>?</think>No."
    async with serve(qwen3, {"enabled": False}, reasoning_parser="qwen3") as client:
        assert await split(client, TEXT, PREFILL, **CONTINUE) == (TEXT, "")
        client.model.script(quote + END)
        assert (await client.chat()).reasoning == "Is it "
        assert await split(client, TEXT, PREFILL, **CONTINUE, adaptive_compute=True) == ("", TEXT)
        assert await split(client, quote, adaptive_compute=True) == ("Is it <tool_call>?", "No.")


async def test_text_that_is_no_thinking_is_the_answer_and_is_never_closed(qwen3):
    mention = {"role": "assistant", "content": "The <think> tag"}
    async with serve(qwen3) as client:
        for messages, fields in [
            ([PREFILL], CONTINUE | {"adaptive_compute": False}),
            ([mention], CONTINUE),
            ([], {"add_generation_prompt": False}),
        ]:
            assert await split(client, TEXT, *messages, **fields) == ("", TEXT)
            assert len(client.model.requests) == 1
        for stream in BOTH:
            client.model.script(TEXT + END)
            details = (await client.chat(stream=stream)).usage["completion_tokens_details"]
            assert details["reasoning_tokens"] == 0

        output = "<|im_start|>assistant\n<think>" + TEXT + "</think>Never sent."
        reasoning, content = await split(client, output, add_generation_prompt=False)
        assert reasoning.endswith(DRAFT)
        assert content == "42."

        client.model.script("Hm.</think>42." + END)
        reply = await client.chat()
        assert (reply.reasoning, reply.content) == ("Hm.", "42.")


async def test_a_prefill_is_answered_on_the_other_routes(qwen3):
    partial = {"type": "message", "id": "m", "role": "assistant", "status": "in_progress"}
    partial["content"] = [{"type": "output_text", "text": "The sum", "annotations": []}]
    async with serve(qwen3) as client:
        for stream in BOTH:
            client.model.script(TEXT + END)
            events = await client.post("/v1/responses", input=[QUESTION, partial], stream=stream)
            assert client.model.decode(client.model.requests[0].core.prompt_token_ids).endswith(
                "sum"
            )
            (item,) = events[-1].get("response", events[-1])["output"]
            assert (item["type"], item["content"][0]["text"]) == ("message", TEXT)
            assert not any("reasoning" in event.get("type", "") for event in events)

            client.model.script(TEXT + END)
            body = {"messages": [QUESTION, PREFILL], "max_tokens": 500, "stream": stream}
            events = await client.post("/v1/messages", **body)
            blocks = events[0].get("content") or [event.get("delta", {}) for event in events]
            assert "".join(block.get("text", "") for block in blocks) == TEXT

        client.model.script(TEXT + END)
        (batch,) = await client.post(
            "/v1/chat/completions/batch", messages=[[QUESTION, PREFILL]], **CONTINUE
        )
        assert batch["choices"][0]["message"]["content"] == TEXT


async def test_a_call_ends_the_thinking_only_if_the_model_may_make_one(qwen3):
    thought = f"Not {CALL}, nor <|im_start|>. "
    async with serve(qwen3, **TOOLS) as client:
        for stream in BOTH:
            client.model.script("<think>Hm." + CALL + END)
            reply = await client.chat(
                tools=[TOOL], stream=stream, adaptive_compute={"kind": "open"}
            )
            assert (reply.reasoning, reply.calls[0]["function"]["name"]) == ("Hm.", "add")
            assert reply.report["exit"] == "natural"

            client.model.script(CALL + END)
            reply = await client.chat(tools=[TOOL], stream=stream)
            assert (reply.reasoning, reply.calls[0]["function"]["name"]) == ("", "add")

        for fields in ({}, {"tools": [TOOL], "tool_choice": "none"}):
            reasoning, content = await split(client, f"<think>{thought}{TEXT}</think>", **fields)
            assert (CALL in reasoning, reasoning.endswith(DRAFT), content) == (True, True, "42.")


async def test_an_object_that_leaves_no_room_for_thinking_is_the_answer(tmp_path):
    fields = {"include_reasoning": False, "response_format": {"type": "json_object"}}
    async with serve(write_model(tmp_path / "tuned", "qwen3.5")) as client:
        assert await split(client, '{"sum": 42}', **fields) == ("", '{"sum": 42}')
