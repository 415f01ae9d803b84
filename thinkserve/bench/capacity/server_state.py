"""What a server's metrics say about how full it is."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from thinkserve.client.admin import takes_requests
from thinkserve.errors import UserError

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_KV_USAGE = "vllm:kv_cache_usage_perc"
_PREEMPTIONS = "vllm:num_preemptions_total"
_FINISHED = "vllm:request_success_total"
_SLOTS = "thinkserve_scheduler_max_num_seqs"
_STEPS = "thinkserve_steps_total"
_UBATCH_STEPS = "thinkserve_ubatch_steps_total"
_AUTOPILOT = "thinkserve_autopilot_enabled"
_SERIES = (
    *(_RUNNING, _WAITING, _KV_USAGE, _PREEMPTIONS, _FINISHED),
    *(_SLOTS, _STEPS, _UBATCH_STEPS, _AUTOPILOT),
)


@dataclass(frozen=True, slots=True)
class ServerState:
    """Sums over the ranks that decode, except for `kv_usage`, which is their mean."""

    ranks: int
    slots: float
    running: float
    waiting: float
    kv_usage: float
    has_autopilot: bool
    preemptions: float
    """This and the fields below count from the start of each rank."""
    finished: float
    steps: float
    full_graph_steps: float
    split_steps: float
    prefill_ranks: int = 0

    @classmethod
    def parse(cls, metrics: str) -> Self:
        # Most lines are histograms. Parsing those of a large server would hold up our streams.
        wanted = "\n".join(line for line in metrics.splitlines() if line.startswith(_SERIES))
        every = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        samples = [each for each in every if takes_requests(each.labels)]

        def values(name: str, **labels: str) -> list[float]:
            found = (each for each in samples if each.name == name)
            return [each.value for each in found if labels.items() <= each.labels.items()]

        if not values(_SLOTS):
            raise UserError("no thinkserve engine reports to the server's /metrics")
        if not values(_KV_USAGE):
            raise UserError(f"/metrics lacks {_KV_USAGE}: start without --disable-log-stats")
        return cls(
            ranks=len(values(_SLOTS)),
            slots=sum(values(_SLOTS)),
            running=sum(values(_RUNNING)),
            waiting=sum(values(_WAITING)),
            kv_usage=fmean(values(_KV_USAGE)),
            has_autopilot=any(values(_AUTOPILOT)),
            preemptions=sum(values(_PREEMPTIONS)),
            finished=sum(values(_FINISHED)),
            steps=sum(values(_STEPS)),
            full_graph_steps=sum(values(_STEPS, graph="full")),
            split_steps=sum(values(_UBATCH_STEPS)) - sum(values(_UBATCH_STEPS, ubatches="1")),
            prefill_ranks=sum(each.name == _SLOTS for each in every) - len(values(_SLOTS)),
        )
