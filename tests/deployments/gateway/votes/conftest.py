from functools import partial

import pytest

from tests.deployments.gateway.votes.rig import voting


@pytest.fixture
def serve(model, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    monkeypatch.setenv("VLLM_ENABLE_COHERE_API", "1")
    return partial(voting, model("qwen3"))
