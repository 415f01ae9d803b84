"""Endings that a test cannot bring about over a socket."""

import asyncio
from contextlib import suppress

import pytest

from deployments.gateway.http.reporting.observer import Observer

START = {"type": "http.response.start", "status": 200, "headers": []}
END = {"type": "http.response.body", "body": b""}


def chunk(body):
    return {"type": "http.response.body", "body": body, "more_body": True}


@pytest.mark.parametrize(
    ("messages", "ending", "expected"),
    [
        ([], asyncio.CancelledError, (499, None, True)),
        ([START, chunk(b"data: {}\n\n")], asyncio.CancelledError, (200, None, True)),
        ([START, chunk(b"data: [DONE]\n\n")], asyncio.CancelledError, (200, None, False)),
        ([START, END], asyncio.CancelledError, (200, None, False)),
        ([], RuntimeError, (500, "internal", False)),
        ([START, chunk(b"data: {}\n\n")], RuntimeError, (200, "internal", False)),
    ],
)
async def test_a_cancellation_is_an_abort_and_a_crash_is_an_error(messages, ending, expected):
    async def app(scope, receive, send):
        for message in messages:
            await send(message)
        raise ending

    outcomes = []
    with suppress(ending):
        await Observer(app, [outcomes.append])({"type": "http"}, None, asyncio.Queue().put)
    assert [(each.status, each.error, each.aborted) for each in outcomes] == [expected]
