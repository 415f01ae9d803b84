"""An adapter that is replaced under an open stream, on a real engine."""

import pytest
import torch

from tests.cpu_platform.test_adapters import PROMPT, write_adapter
from tests.end_to_end.test_several_models import Deployment
from tests.support.models import tiny_dense
from tests.support.server import SERVE_RUN, START_TIMEOUT_S, running, wait_until
from tests.support.streams import Stream, complete

pytestmark = pytest.mark.wide

TOKENS = 16


def is_greedy_for(reference, token_ids):
    logits = reference(torch.tensor([[*PROMPT, *token_ids[:-1]]])).logits[0]
    return logits[len(PROMPT) - 1 :].argmax(-1).tolist() == token_ids


def test_each_stream_matches_transformers_with_the_weights_that_it_began_with(tmp_path):
    model, folder = tiny_dense(), tmp_path / "sql"
    deployment = Deployment(tmp_path, model, model)
    environment = deployment.environment | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    environment |= {"THINKSERVE_ADMIN_KEY": "an-admin-key"}
    # A held stream keeps its place among `max_loras`.
    models = {"small": {"model": model, "engine": {"enable_lora": True, "max_loras": 2}}}
    models["idle"] = models["small"] | {"groups": 0}
    command = [*SERVE_RUN, deployment.write(models)]
    with running(command, deployment.port, tmp_path, environment=environment) as server:

        def load(base):
            body = {"lora_name": "sql", "lora_path": str(folder), "load_inplace": True}
            headers = {"Authorization": "Bearer an-admin-key"}
            path = f"/v1/load_lora_adapter?model={base}"
            return server.http.post(path, json=body, headers=headers)

        wait_until(lambda: server.http.get("/health?model=small").is_success, START_TIMEOUT_S)
        old = write_adapter(model, folder, seed=1)
        assert "asleep" in load("idle").text
        load("small").raise_for_status()
        stream = Stream(server, PROMPT, TOKENS, hold_at=2, model="sql")
        wait_until(lambda: len(stream.token_ids) == 2)
        new = write_adapter(model, folder, seed=2)
        load("small").raise_for_status()
        later, earlier = complete(server, PROMPT, TOKENS, model="sql")["token_ids"], stream.result()
    assert [is_greedy_for(each, earlier) for each in (old, new)] == [True, False]
    assert [is_greedy_for(each, later) for each in (old, new)] == [False, True]
