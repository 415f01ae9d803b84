"""The autopilot's Prometheus series. Every rank that decodes exports the same values."""

from collections.abc import Mapping
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from cluster.messages import Effort
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.pilot import PilotState, Unmet


def series_of(settings: AutopilotSettings, state: PilotState | None) -> list[Metric]:
    """`state` is None while the Controller is silent. What is unset or unknown is 0."""
    state = state or PilotState(unmet={"stale": ""} if settings.enabled else {})
    efforts, cut = (None, *get_args(Effort)), state.cut
    unmet = {reason: float(reason in state.unmet) for reason in get_args(Unmet)}
    return [
        _gauge("enabled", "Whether the autopilot is on.", settings.enabled),
        _by("latency", "target_seconds", "The target.", _in_seconds(settings)),
        _by("latency", "observed_seconds", "The 90th percentile.", _in_seconds(state.observed)),
        _gauge("effort", "The effort for load, from 1 for light.", efforts.index(cut.effort)),
        _gauge("thinking_cap_tokens", "The cap on the thinking.", cut.thinking_cap or 0),
        _gauge("confidence", "The confidence that ends the thinking.", cut.confidence or 0),
        _gauge("max_changed", "The limit while requests queue.", state.allowance.max_changed or 0),
        _by("reason", "unmet", "Whether this keeps it from holding a target.", unmet),
    ]


def _in_seconds(latencies: Any) -> dict[str, float]:
    return {"itl": (latencies.itl_ms or 0) / 1000, "ttft": (latencies.ttft_ms or 0) / 1000}


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"thinkserve_autopilot_{name}", meaning, value)


def _by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"thinkserve_autopilot_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
