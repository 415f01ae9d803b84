"""Choose the function with which the `serve run` command deploys an application."""

from collections.abc import Callable

from ray import serve


def deploy_with(run: Callable[..., None]) -> None:
    """The command looks `serve.run` up after it has called the builder, and ignores its result."""
    serve.run = run
