"""The policy for `groups: 0`, inside Serve's own autoscaler, on a clock that the test moves."""

import time
from types import SimpleNamespace

import pytest
from ray.serve._private.autoscaling_state import DeploymentAutoscalingState
from ray.serve._private.common import (
    DeploymentID,
    ReplicaID,
    ReplicaMetricReport,
    TimeStampedValue,
)
from ray.serve.config import AutoscalingConfig

from cluster.config import ClusterSettings
from deployments.graph import _scaling
from deployments.patches.serve_wake import handle_report

ENGINES = DeploymentID("Engine-small", "app")


class Autoscaler:
    def __init__(self, gang, monkeypatch):
        self.now, self.target, self.gang = 1000.0, 0, gang
        monkeypatch.setattr(time, "time", lambda: self.now)
        settings = ClusterSettings(upscale_delay_s=30, downscale_delay_s=100)
        config = SimpleNamespace(
            autoscaling_config=AutoscalingConfig(
                **_scaling(0, 3 * gang, settings)["autoscaling_config"]
            ),
            gang_scheduling_config=SimpleNamespace(gang_size=gang),
        )
        info = SimpleNamespace(
            deployment_config=config, target_capacity=None, target_capacity_direction=None
        )
        self._state = DeploymentAutoscalingState(ENGINES)
        assert self._state.register(info, 0) == 0

    def run(self, seconds, is_needed, work=0.0, starts=True):
        """`work` is how many groups it would fill. Returns the groups that Serve then wants."""
        state = self._state
        for _ in range(seconds):
            self.now += 1
            running = [ReplicaID(str(n), ENGINES) for n in range(self.target * starts)]
            state.update_running_replica_ids(running)
            state.record_request_metrics_for_handle(handle_report(ENGINES, "a", "", is_needed))
            state.record_request_metrics_for_handle(handle_report(ENGINES, "idle", "", False))
            for replica in running:
                demand = [TimeStampedValue(self.now, work * self.gang / len(running))]
                report = ReplicaMetricReport(replica, {"demand": demand}, self.now)
                state.record_request_metrics_for_replica(report)
            before, self.target = self.target, state.get_decision_num_replicas(self.target)
            if self.target > before:
                state.record_scale_up()
        return self.target / self.gang


@pytest.fixture(params=[1, 4], ids=["dense", "gang"])
def serve(request, monkeypatch):
    return Autoscaler(request.param, monkeypatch)


def test_it_wakes_at_once_and_sleeps_a_delay_after_the_last_request(serve):
    for _ in range(2):
        assert serve.run(500, is_needed=False) == 0
        assert serve.run(1, is_needed=True) == 1
        assert serve.run(300, is_needed=True, starts=False) == 1
        assert serve.run(300, is_needed=True) == 1  # As with flex work, which is no demand.
        assert serve.run(99, is_needed=False) == 1
        assert serve.run(1, is_needed=True) == 1
        assert serve.run(99, is_needed=False) == 1
        assert serve.run(3, is_needed=False) == 0


def test_further_groups_come_after_their_delay_and_all_sleep_after_one_delay(serve):
    assert serve.run(29, is_needed=True, work=0.9) == 1
    assert serve.run(28, is_needed=True, work=2.5) == 1
    assert serve.run(5, is_needed=True, work=2.5) == 3
    assert serve.run(90, is_needed=False) == 3
    assert serve.run(14, is_needed=False) == 0


def test_a_start_that_nobody_needs_ends_soon_so_that_serve_forgets_its_failures(serve):
    serve.run(500, is_needed=False)
    assert serve.run(60, is_needed=True, starts=False) == 1
    assert serve.run(2, is_needed=False, starts=False) == 1
    assert serve.run(5, is_needed=False, starts=False) == 0
