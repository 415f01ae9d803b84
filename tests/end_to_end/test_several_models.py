"""Several real engines behind one port, with the official clients, through two redeploys."""

from pathlib import Path

import anthropic
import openai
import pytest
import yaml

from tests.support.actors import processes_titled
from tests.support.models import tiny_dense, tiny_moe, tiny_qwen2
from tests.support.reference import reference_logits, reference_model
from tests.support.server import (
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.streams import Stream, complete
from thinkserve.client.admin import AdminClient

GRANITE, SMOLLM2 = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
BIG = "team/big.v1"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS, HELD_AT = 40, 5


class Deployment:
    def __init__(self, folder, big, small):
        self.folder, self.port = folder, free_port()
        self.environment = server_environment(folder, offline=False)
        self.models = {
            BIG: {"model": big},
            "small": {"model": small, "scheduler": {"policy": "deadline"}},
        }

    def write(self, models):
        defaults = {"engine": {"max_model_len": 256}, "cluster": {"drain_timeout_s": 60}}
        config = {
            "http_options": {"host": "127.0.0.1", "port": self.port},
            "applications": [
                {"import_path": "deployments:app", "args": defaults | {"models": models}}
            ],
        }
        (path := self.folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return path

    def redeploy(self, models):
        self.server.deploy(self.write(models), self.environment)

    def cards(self):
        return {card["id"]: card for card in self.server.http.get("/v1/models").json()["data"]}

    def wait_for(self, *names):
        def states():
            return {name: card["state"] for name, card in self.cards().items()}

        wait_until(lambda: states() == dict.fromkeys(names, "ready"), START_TIMEOUT_S, names)

    def admin(self, model):
        return AdminClient(self.server.url, self.environment["THINKSERVE_ADMIN_KEY"], model)

    def pids(self, *deployments):
        found = (processes_titled(self.server, f":default:{each}") for each in deployments)
        return [[process.pid for process in processes] for processes in found]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(lambda: (tiny_moe(), tiny_dense()), marks=pytest.mark.slow, id="tiny"),
        pytest.param(lambda: (GRANITE, SMOLLM2), marks=pytest.mark.wide, id="real"),
    ],
)
def deployment(request, tmp_path_factory):
    deployment = Deployment(Path(tmp_path_factory.mktemp("models")), *request.param())
    environment = deployment.environment
    environment["THINKSERVE_ADMIN_KEY"] = "an-admin-key"
    command = [*SERVE_RUN, deployment.write(deployment.models)]
    with running(command, deployment.port, deployment.folder, environment=environment) as server:
        deployment.server = server
        deployment.wait_for(BIG, "small")
        yield deployment


def test_both_clients_get_each_models_own_tokens(deployment):
    url = deployment.server.url
    ours, theirs = (
        openai.OpenAI(base_url=f"{url}/v1", api_key="-"),
        anthropic.Anthropic(base_url=url, api_key="-"),
    )
    assert [model.id for model in ours.models.list()] == list(deployment.models)
    for name, settings in deployment.models.items():
        asked = {"model": name, "messages": QUESTION, "max_tokens": 8}
        chat = ours.chat.completions.create(
            **asked, temperature=0, extra_body={"return_token_ids": True}
        )
        prompt, tokens = chat.prompt_token_ids, chat.choices[0].token_ids
        logits = reference_logits(settings["model"], [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
        reference_model.cache_clear()
        assert (chat.model, tokens) == (name, logits.argmax(-1).tolist())

        with theirs.messages.stream(**asked, extra_body={"temperature": 0}) as stream:
            assert "".join(stream.text_stream) == chat.choices[0].message.content
    with pytest.raises(openai.NotFoundError):
        ours.completions.create(model="other", prompt="Hi")
    with pytest.raises(anthropic.NotFoundError):
        theirs.messages.create(model="other", messages=QUESTION, max_tokens=1)


def test_each_model_has_its_own_live_settings_and_series(deployment):
    big, small = deployment.admin(BIG), deployment.admin("small")
    big.set_scheduler({"max_num_seqs": 3})
    small.set_adaptive({"audit_share": 0.5})
    configs = [each.get_scheduler()["config"] for each in (big, small)]
    assert [(each["max_num_seqs"] == 3, each["policy"]) for each in configs] == [
        (True, "fcfs"),
        (False, "deadline"),
    ]
    assert [each.get_adaptive()["config"]["audit_share"] for each in (big, small)] == [0, 0.5]
    assert deployment.server.metric("thinkserve_scheduler_max_num_seqs", model_name=BIG) == 3
    assert [labels["model_name"] for labels, _ in small.metric("thinkserve_engine_up")] == ["small"]


def test_adding_changing_and_removing_models_leaves_another_and_its_stream_alone(deployment):
    server, big = deployment.server, {BIG: deployment.models[BIG]}
    untouched = "Gateway", "Engine-team-big", "AdaptiveCompute-team-big"
    before, expected = deployment.pids(*untouched), complete(server, "Once", TOKENS, model=BIG)
    deployment.admin(BIG).set_scheduler({"max_num_seqs": 5})
    stream = Stream(server, "Once", TOKENS, hold_at=HELD_AT, model=BIG)
    stream.advance()

    changed = deployment.models["small"] | {"engine": {"max_model_len": 128}}
    deployment.redeploy(big | {"small": changed, "third": {"model": tiny_qwen2()}})
    wait_until(lambda: deployment.cards()["small"]["max_model_len"] == 128, START_TIMEOUT_S)
    deployment.wait_for(BIG, "small", "third")
    stream.advance()
    for name in ("small", "third"):
        assert len(complete(server, "Once", 2, model=name)["token_ids"]) == 2

    deployment.redeploy(big)
    deployment.wait_for(BIG)
    wait_until(lambda: deployment.pids("Engine-small", "Engine-third") == [[], []])
    assert stream.result() == expected["token_ids"]
    assert all(before) and deployment.pids(*untouched) == before
    assert deployment.admin(None).get_scheduler()["config"]["max_num_seqs"] == 5
