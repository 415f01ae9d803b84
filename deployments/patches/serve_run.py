"""Choose the function with which the `serve run` command deploys an application."""

from collections.abc import Callable

from ray import serve
from ray.serve.handle import DeploymentHandle

DEPLOY_FAILED = "Deploying application"
"""How the `RuntimeError` of `serve.run` begins, when it is about a deployment that failed."""


def deploy_with(run: Callable[..., DeploymentHandle]) -> None:
    """The command looks `serve.run` up after it has called the builder."""
    serve.run = run
