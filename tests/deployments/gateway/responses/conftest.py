import pytest


@pytest.fixture(autouse=True)
def _with_the_store(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
