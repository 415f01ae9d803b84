import json
import threading

import pytest

from tests.support.server import free_port
from tests.thinkserve.scripted_openai import reply, scripted_openai
from thinkserve.client import openai_api
from thinkserve.client.completions import Completions
from thinkserve.errors import UserError

CHUNKS = reply("é\u2028", thinking=3, answer=2)
EVENTS = [*(json.dumps(chunk, ensure_ascii=False) for chunk in CHUNKS), "[DONE]"]
STREAM = "".join(f"data: {event}\n\n" for event in EVENTS).encode()


async def test_chunks_are_whole_when_the_stream_arrives_byte_by_byte():
    async def bytes_one_by_one():
        for byte in STREAM:
            yield bytes([byte])

    assert [chunk async for chunk in openai_api.chunks(bytes_one_by_one())] == CHUNKS


def test_a_stream_that_is_cut_off_counts_as_no_tokens():
    assert openai_api.tokens_delivered(STREAM) == 5
    assert openai_api.tokens_delivered(STREAM[:-20]) == 0


def test_an_adapter_has_the_source_and_context_of_its_base_model():
    base = {"id": "base", "root": "org/base", "max_model_len": 512}
    listing = json.dumps({"data": [base, {"id": "tuned", "root": "/lora", "parent": "base"}]})
    model = openai_api.choose_model("http://server", listing.encode(), "tuned")
    assert model == openai_api.Model("tuned", "org/base", 512)


@pytest.mark.parametrize(("key", "cause"), [("wrong", "--api-key"), ("right", "not a thinkserve")])
def test_the_blocking_client_says_why_it_cannot_use_a_server(key, cause):
    with scripted_openai(reply, api_key="right") as (url, _), pytest.raises(UserError, match=cause):
        Completions(url, key)


def test_a_blocking_client_that_fails_to_connect_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(UserError, match="Cannot reach"):
        Completions(f"127.0.0.1:{free_port()}")
    assert set(threading.enumerate()) <= before
