import asyncio

import httpx
import pytest
from starlette.responses import Response

from deployments.gateway.gcs_watch import follow_replies
from deployments.gateway.http.drain import Drain


async def statuses_after(replies):
    """Of /health, /health_generate and a request, once the GCS has answered (.) or not (x)."""
    drain, left = Drain(Response()), list(replies)

    async def ask():
        if not left:
            raise EOFError
        if left.pop(0) == "x":
            raise ConnectionError

    with pytest.raises(EOFError):
        await follow_replies(ask, drain, pause_s=0)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(drain), base_url="http://a") as http:
        calls = http.get("/health"), http.get("/health_generate"), http.post("/v1/completions")
        return [reply.status_code for reply in await asyncio.gather(*calls)]


async def test_a_silent_gcs_fails_the_health_checks_and_requests_are_still_served():
    assert await statuses_after(".xxx") == [503, 503, 200]


@pytest.mark.parametrize("replies", ["xx.xx", "xxxxx."])
async def test_a_gcs_that_was_only_slow_leaves_the_server_healthy(replies):
    assert await statuses_after(replies) == [200, 200, 200]
