"""What a start makes of Serve's status when there are several models."""

import json
import shlex

import pytest

from cluster.config import deployment_name
from deployments.gateway.ingress import Greeting
from deployments.local import failed_models
from deployments.local.model_starts import ModelStarts
from deployments.local.ready_message import ready_message
from deployments.patches import ray_start

TRACEBACK = "Traceback (most recent call last):\n  ...\n"
UP, LOADING, ASLEEP = ("HEALTHY", "", 1), ("UPDATING", "", 1), ("HEALTHY", "", 0)
RETRIED = "UPDATING", f"{TRACEBACK}OSError: busy", 1
WRONG = "UPDATING", f"{TRACEBACK}deployments.replica.WrongSetting: no such kernel", 1
FAILED = "DEPLOY_FAILED", f"{TRACEBACK}OSError: no memory", 1


def application(engines, **others):
    found = {"Gateway": UP, "Controller": UP} | others
    found |= {deployment_name("Engine", name): each for name, each in engines.items()}
    deployments = {
        name: {"status": status, "message": message, "target_num_replicas": count, "replicas": []}
        for name, (status, message, count) in found.items()
    }
    models = [{"name": name} for name in engines]
    deployments["Gateway"]["deployment_config"] = {"user_config": {"models": models}}
    return {"deployments": deployments}


@pytest.mark.parametrize(
    ("engines", "others", "is_over", "failure"),
    [
        ({"a": UP, "b": LOADING}, {}, False, ""),
        ({"a": RETRIED, "b": FAILED}, {}, False, ""),
        ({"a": UP, "b": WRONG}, {"AdaptiveCompute-b": LOADING}, True, ""),
        ({"a": UP}, {"AdaptiveCompute-a": LOADING}, False, ""),
        ({"a": UP}, {"PrefillEngine-a": FAILED}, True, ""),
        ({"a": ASLEEP, "b": FAILED}, {}, True, ""),
        ({"a": UP}, {"Gateway": LOADING}, False, ""),
        ({"a": UP}, {"Gateway": WRONG}, False, "no such kernel"),
        (
            {"a": WRONG, "b": FAILED},
            {},
            True,
            "Every model failed:\n  - a: no such kernel\n  - b: OSError: no memory",
        ),
    ],
)
def test_a_start_fails_only_if_nothing_can_be_served(engines, others, is_over, failure):
    starts = ModelStarts.of(application(engines, **others))
    assert (starts.is_over, starts.failure) == (is_over, failure)


def test_the_ready_message_lists_the_models_and_its_request_names_one_that_is_served():
    starts = ModelStarts.of(application({"bad": FAILED, "odd": UP, "a/b": UP, "idle": ASLEEP}))
    greeting = Greeting("a/b", "Direct.", False, True, failures={"odd": "No tokenizer."})
    lines = ready_message(greeting, "http://h/", "", 5, starts).strip().splitlines()
    assert lines[:5] == [
        "thinkserve is ready at http://h/, after 5 s.",
        "  bad   failed. OSError: no memory",
        "  odd   failed. No tokenizer.",
        "  a/b   ready",
        "  idle  asleep. The first request starts it.",
    ]
    assert json.loads(shlex.split(lines[-1])[1])["model"] == "a/b"


@pytest.mark.parametrize(("last", "raises"), [(UP, False), (FAILED, True)])
def test_a_deploy_waits_for_the_other_models_after_one_has_failed(monkeypatch, last, raises):
    def fail(*_, **__):
        raise RuntimeError("Deploying application default failed")

    steps = [application({"a": FAILED, "b": each}) for each in (LOADING, last)]
    monkeypatch.setattr(failed_models, "_serves_own_run", fail)
    monkeypatch.setattr(
        ray_start, "serve_details", lambda: {"applications": {"default": steps.pop(0)}}
    )
    monkeypatch.setattr(failed_models, "gateway_handle", lambda name: f"a handle to {name}")
    if raises:
        with pytest.raises(RuntimeError, match="default failed"):
            failed_models.run(None)
    else:
        assert failed_models.run(target=None) == "a handle to default"
    assert steps == []
