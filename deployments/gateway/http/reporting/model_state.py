"""A model's state as a series."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deployments.gateway.availability import State


class StateSeries(Collector):
    def __init__(self, state: State) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        about = "1 for the state that the model is in, as this Gateway sees it."
        family = GaugeMetricFamily("thinkserve_model_state", about, labels=["state"])
        for state in get_args(State):
            family.add_metric([state], state == self._state)
        yield family
