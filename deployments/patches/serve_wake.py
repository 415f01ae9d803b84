"""Tell Serve's autoscaler of requests that it cannot see, and ask Serve how a start is going.

At zero replicas, Serve hears only from handles that have requests queued. A call that waits in a
handle would do, but it ends as soon as a replica is up, and cannot say that one is still needed.
"""

import time
import uuid
from typing import NamedTuple

import ray
from ray import serve
from ray.serve._private.application_state import StatusOverview
from ray.serve._private.common import (
    DeploymentHandleSource,
    DeploymentID,
    DeploymentStatus,
    DeploymentStatusInfo,
    DeploymentStatusTrigger,
    HandleMetricReport,
    TimeStampedValue,
)
from ray.serve.context import _get_global_client
from ray.serve.generated import serve_pb2

_AT_REST = DeploymentStatus.HEALTHY, DeploymentStatus.DOWNSCALING
_GAVE_UP = DeploymentStatusTrigger.REPLICA_STARTUP_FAILED, DeploymentStatusTrigger.INTERNAL_ERROR


class StartStatus(NamedTuple):
    is_starting: bool = False
    failure: str = ""
    """Serve's message, once several starts in a row have failed. A crash alone is no failure."""


class NeedReporter:
    """Reports as a handle would. Serve forgets a report after a while, or if its sender dies."""

    def __init__(self, deployment: str) -> None:
        self._deployment = DeploymentID(deployment, serve.get_replica_context().app_name)
        self._id = uuid.uuid4().hex

    async def __call__(self, is_needed: bool) -> None:
        actor = ray.get_runtime_context().get_actor_id() or ""
        report = handle_report(self._deployment, self._id, actor, is_needed)
        await _get_global_client()._controller.record_autoscaling_metrics_from_handle.remote(report)


def handle_report(
    deployment: DeploymentID, handle: str, actor: str, is_needed: bool
) -> HandleMetricReport:
    queued = [TimeStampedValue(now := time.time(), float(is_needed))]
    source = DeploymentHandleSource.REPLICA
    return HandleMetricReport(deployment, handle, actor, source, queued, {}, now)


async def start_statuses() -> dict[str, StartStatus]:
    """That of each deployment of this replica's application, by name."""
    application = serve.get_replica_context().app_name
    reply = await _get_global_client()._controller.get_serve_status.remote(application)
    overview = StatusOverview.from_proto(serve_pb2.StatusOverview.FromString(reply))
    return {each.name: start_status(each) for each in overview.deployment_statuses}


def start_status(info: DeploymentStatusInfo) -> StartStatus:
    if info.status_trigger in _GAVE_UP:
        return StartStatus(failure=info.message or info.status.value)
    return StartStatus(is_starting=info.status not in _AT_REST)
