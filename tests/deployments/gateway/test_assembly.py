import pytest

from tests.deployments.gateway.rig import gateway


@pytest.mark.parametrize("engines", [1, 2])
async def test_a_request_reaches_an_engine_and_returns_as_text(engines):
    async with gateway(engines=engines) as rig:
        reply = await rig.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3})
    assert reply.json()["choices"][0]["text"] == "aaa"
