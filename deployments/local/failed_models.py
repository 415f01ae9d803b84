"""Keep serving the other models when one fails to start.

`serve.run` raises as soon as any deployment has failed, and the `serve run` command then shuts all
of Serve down. Serve itself goes on running the other deployments.
"""

import logging
import threading
import time
from typing import Any

from ray import serve
from ray.serve import Application
from ray.serve.handle import DeploymentHandle

from deployments.local.applications import gateway_handle
from deployments.local.model_starts import ModelStarts
from deployments.patches import ray_start, serve_run

logger = logging.getLogger("ray.serve")

_POLL_S = 0.5
_serves_own_run = serve.run


def run(
    target: Application,
    blocking: bool = False,
    name: str = ray_start.DEFAULT_APPLICATION,
    **options: Any,
) -> DeploymentHandle:
    """As `serve.run`, but with a `models` section it raises only if nothing can be served."""
    try:
        return _serves_own_run(target, blocking=blocking, name=name, **options)
    except RuntimeError as error:
        if not str(error).startswith(serve_run.DEPLOY_FAILED):
            raise
        while (starts := _starts_in(name)) and not (starts.is_over or starts.failure):
            time.sleep(_POLL_S)
        if starts is None or starts.failure:
            raise
    for failed in starts.named("failed"):
        logger.error("%s failed to start. %s", failed, starts.models[failed].cause)
    if blocking:
        threading.Event().wait()
    return gateway_handle(name)


def _starts_in(name: str) -> ModelStarts | None:
    application = ray_start.serve_details()["applications"].get(name)
    return ModelStarts.of(application) if application else None
