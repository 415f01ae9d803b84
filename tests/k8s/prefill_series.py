"""The page of a server with prefill groups and models, from the code that exports each series."""

from collections import Counter as Tally
from functools import partial
from unittest.mock import Mock

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import (
    NixlKVConnectorStats,
    NixlPromMetrics,
)

from cluster.transport.fleet import Member
from deployments.engine import metrics
from deployments.engine.prefill_time import PrefillTime
from deployments.gateway.http.reporting.model_state import StateSeries
from deployments.gateway.http.reporting.page import exposition
from deployments.gateway.http.reporting.series import labelled

OF_EVERY_RANK = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "thinkserve_scheduler_max_num_seqs",
)


class PrefillSeries:
    def __init__(self):
        self._registry, self._prefills = CollectorRegistry(), Tally()
        kinds = {k: partial(k, registry=self._registry) for k in (Counter, Gauge, Histogram)}
        self._nixl = NixlPromMetrics(Mock(), kinds, ["engine"], {0: ["0"]})

    def page(self):
        """Each scrape finds one more prompt transferred."""
        stats = NixlKVConnectorStats()
        stats.record_transfer(Mock(xferDuration=9e3, postDuration=9, totalBytes=9, descCount=9))
        self._nixl.observe(stats.data)
        self._prefills["remote"] += 1
        by_role = {
            "decode": [metrics.prefills_metric(self._prefills), *self._registry.collect()],
            "prefill": [metrics.held_metric(0), *PrefillTime().series()],
        }
        gauges = [GaugeMetricFamily(name, "", 1) for name in OF_EVERY_RANK]
        ranks = {Member(r, None, r, role=r): own + gauges for r, own in by_role.items()}
        states = [
            labelled(family, model)
            for model, state in (("big", "ready"), ("small", "asleep"))
            for family in StateSeries(state).collect()
        ]
        return exposition(ranks, {}, states).decode()
