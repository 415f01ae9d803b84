"""How far each model under `models` has come in a start, from what Serve says of its deployments.

Serve has one status for a whole application, which a single model's failure would decide.
"""

from dataclasses import dataclass
from typing import Any, Literal

from cluster.config import (
    ADAPTIVE_COMPUTE,
    CONTROLLER,
    ENGINE,
    GATEWAY,
    PREFILL_ENGINE,
    deployment_name,
)
from deployments.replica import WrongSetting
from deployments.tracebacks import cause_in

State = Literal["loading", "ready", "asleep", "failed"]


@dataclass(frozen=True)
class ModelStart:
    state: State
    cause: str = ""
    """Its last failure. A model that is ready may have one too, as of its prefill groups."""


@dataclass(frozen=True)
class ModelStarts:
    models: dict[str, ModelStart]
    shared: ModelStart
    """The Gateways and the Controller, which all models need."""

    @classmethod
    def of(cls, application: dict[str, Any]) -> "ModelStarts | None":
        """None if the application has no `models`, or has not been built."""
        deployments = application["deployments"]
        config = deployments.get(GATEWAY, {}).get("deployment_config", {}).get("user_config") or {}
        if not (names := [each["name"] for each in config.get("models", ())]):
            return None
        shared = [_start_of(deployments.get(name)) for name in (GATEWAY, CONTROLLER)]
        worst = min(shared, key=lambda it: ("failed", "loading", "ready").index(it.state))
        return cls({name: _model_start(deployments, name) for name in names}, worst)

    def named(self, state: State) -> list[str]:
        return [name for name, start in self.models.items() if start.state == state]

    @property
    def is_over(self) -> bool:
        return self.shared.state == "ready" and not self.named("loading")

    @property
    def failure(self) -> str:
        """Why nothing can be served, or "" if something can, or may yet."""
        if self.shared.state == "failed":
            return self.shared.cause
        if len(self.named("failed")) < len(self.models):
            return ""
        causes = (f"{name}: {start.cause}" for name, start in self.models.items())
        return "\n  - ".join(["Every model failed:", *causes])


def _model_start(deployments: dict[str, Any], name: str) -> ModelStart:
    engines = _start_of(deployments.get(deployment_name(ENGINE, name)))
    if engines.state != "ready":
        return engines
    for kind in (PREFILL_ENGINE, ADAPTIVE_COMPUTE):
        if helper := deployments.get(deployment_name(kind, name)):
            if (start := _start_of(helper)).state == "failed":
                engines = ModelStart("ready", f"Its {kind} deployment failed. {start.cause}")
            elif start.state == "loading":
                return start
    return engines


def _start_of(deployment: dict[str, Any] | None) -> ModelStart:
    if deployment is None:
        return ModelStart("loading")
    status, message = deployment["status"], deployment["message"]
    # Serve tries a failed constructor again, whatever the cause.
    if status == "DEPLOY_FAILED" or WrongSetting.__name__ in message:
        return ModelStart("failed", cause_in(message) or " ".join(message.split()))
    if deployment["target_num_replicas"] == 0:
        return ModelStart("asleep")
    # Once a deployment has been healthy, it may scale, and that is no part of its start.
    is_up = any(replica["state"] == "RUNNING" for replica in deployment["replicas"])
    if status == "HEALTHY" or (is_up and status in ("UPSCALING", "DOWNSCALING")):
        return ModelStart("ready")
    return ModelStart("loading", cause_in(message))
