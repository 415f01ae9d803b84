"""The Serve application: `serve run deployments:app [setting=value ...]`."""

from typing import Any


def app(args: dict[str, Any]) -> Any:
    """Build the application. docs/settings.md lists what `args` may hold."""
    from deployments.builder import build_or_exit

    return build_or_exit(args)
