import json
from argparse import Namespace

import pytest

from tests.support.server import free_port
from tests.thinkserve.scripted_openai import reply, scripted_openai
from thinkserve.client import openai_api
from thinkserve.client.openai_client import connect_to_thinkserve, find_model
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
async def test_a_server_that_cannot_be_used_is_refused_with_the_cause(key, cause):
    with scripted_openai(reply, api_key="right") as (url, _), pytest.raises(UserError, match=cause):
        await find_model(connect_to_thinkserve(Namespace(url=url, api_key=key, model=None)))


async def test_a_server_that_is_not_there_is_named():
    url = f"127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match=f"cannot reach http://{url}"):
        await find_model(connect_to_thinkserve(Namespace(url=url, api_key=None, model=None)))
