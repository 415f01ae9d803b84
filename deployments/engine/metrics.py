"""The Engines' Prometheus series."""

from collections import Counter as Tally
from collections.abc import Iterable, Mapping
from typing import get_args

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.messages import AdaptiveOutcome, ExitReason, FailoverCause
from cluster.routing.remote_prefill import Where
from scheduler_plugin.config import SchedulerStatus
from scheduler_plugin.hints import REFUSALS
from ubatch.steps import Graph, Unsplit

_PROBE_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class AdaptiveMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = self._counter("requests", "Finished choices, by how they ended.", "exit")
        self._exits = self._counter("early_exits", "Early exits, by their reason.", "reason")
        self._probes = self._counter("probes", "Probes sent.")
        self._probe_tokens = self._counter("probe_tokens", "Tokens that probes generated.")
        self._refused = self._counter(
            "refused_probes", "Probes that the scheduler refused, by reason.", "reason"
        )
        self._discarded = self._counter("discarded_tokens", "Tokens dropped at an early exit.")
        self._latency = Histogram(
            "thinkserve_adaptive_probe_latency_seconds",
            "Time from sending a probe to its verdict.",
            buckets=_PROBE_SECONDS,
            registry=self.registry,
        )
        for how in ("early", "natural", "length"):
            self._requests.labels(how)
        for reason in get_args(ExitReason):
            self._exits.labels(reason)
        for reason in REFUSALS:
            self._refused.labels(reason)

    def record_output(self, output: EngineCoreOutput) -> None:
        """Take an output of a probe, or of a question about a kind, and count it if refused."""
        if output.finish_reason == FinishReason.ABORT and output.stop_reason in REFUSALS:
            self._refused.labels(output.stop_reason).inc()

    def record(self, outcome: AdaptiveOutcome) -> None:
        self._requests.labels(outcome.exit).inc()
        if outcome.reason:
            self._exits.labels(outcome.reason).inc()
        self._probes.inc(outcome.probes)
        self._probe_tokens.inc(outcome.probe_tokens)
        self._discarded.inc(outcome.discarded_tokens)
        for seconds in outcome.probe_seconds:
            self._latency.observe(seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"thinkserve_adaptive_{name}", meaning, labels, registry=self.registry)


def vllm_metrics() -> list[Metric]:
    """The series that vLLM keeps in this process."""
    return [family for family in REGISTRY.collect() if family.name.startswith("vllm:")]


def scheduler_metrics(status: SchedulerStatus, seconds_since_answer: float) -> list[Metric]:
    config = status.config
    gauges = {
        "scheduler_config_version": (status.version, "The version of the settings in force."),
        "scheduler_max_num_seqs": (config.max_num_seqs, "The live max_num_seqs."),
        "scheduler_max_num_batched_tokens": (config.max_num_batched_tokens, "The live budget."),
        "scheduler_long_prefill_token_threshold": (
            config.long_prefill_token_threshold,
            "The live long_prefill_token_threshold.",
        ),
        "background_waiting": (status.background_waiting, "Background requests in the queue."),
        "engine_silence_seconds": (seconds_since_answer, "Time since the core last answered."),
    }
    policy = GaugeMetricFamily("thinkserve_scheduler_policy", "The live policy.", labels=["policy"])
    policy.add_metric([config.policy], 1)
    displaced = Tally({cause: status.displaced.get(cause, 0) for cause in ("share", "background")})
    return [
        policy,
        _tallied("displaced_requests", "Requests that gave way to others.", "cause", displaced),
        CounterMetricFamily(
            "thinkserve_adaptive_probe_prefill_tokens",
            "Prompt tokens computed for probes and continuations.",
            status.probe_prefill_tokens,
        ),
        *(GaugeMetricFamily(f"thinkserve_{n}", doc, value) for n, (value, doc) in gauges.items()),
    ]


def ubatch_metrics(rows: Iterable[tuple[int, str, int]]) -> list[Metric]:
    """`rows` hold a microbatch count, the reason for not splitting, and a number of steps."""
    by_count: Tally[str] = Tally({"1": 0})
    by_reason: Tally[str] = Tally({reason.value: 0 for reason in Unsplit})
    for count, reason, steps in rows:
        by_count[str(count)] += steps
        if reason:
            by_reason[reason] += steps
    return [
        _tallied("ubatch_steps", "Engine steps, by microbatch count.", "ubatches", by_count),
        _tallied(
            "ubatch_unsplit_steps", "Steps that did not split, by reason.", "reason", by_reason
        ),
    ]


def graph_metric(by_graph: Mapping[str, int]) -> Metric:
    tally = Tally({graph.value: by_graph.get(graph, 0) for graph in Graph})
    return _tallied("steps", "Engine steps, by their CUDA graph.", "graph", tally)


def failover_metric(by_cause: Mapping[str, int]) -> Metric:
    tally = Tally({cause: by_cause.get(cause, 0) for cause in get_args(FailoverCause)})
    return _tallied("failovers", "Streams that this rank took over, by cause.", "cause", tally)


def cache_metric(tokens: Tally[str]) -> Metric:
    meaning = "The tokens of clients' prompts, by whether the rank's cache had them."
    return _tallied("prompt_cache_tokens", meaning, "result", tokens)


def prefills_metric(by_place: Mapping[Where, int]) -> Metric:
    tally = Tally({where: by_place.get(where, 0) for where in get_args(Where)})
    return _tallied("prefills", "Prompts, by where they were computed.", "where", tally)


def held_metric(prompts: int) -> Metric:
    meaning = "Prompts whose KV blocks wait here for a decode rank to read them."
    return GaugeMetricFamily("thinkserve_prefills_held", meaning, prompts)


def _tallied(name: str, meaning: str, label: str, tally: Tally[str]) -> Metric:
    family = CounterMetricFamily(f"thinkserve_{name}", meaning, labels=[label])
    for value, count in tally.items():
        family.add_metric([value], count)
    return family
