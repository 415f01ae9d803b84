"""What limited the server during a saturated run, and reasons to doubt the run."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from thinkserve.bench.capacity.concurrency import LEAST_QUEUE
from thinkserve.bench.capacity.load import Tick
from thinkserve.bench.common.publishing import Result

_LEAST_QUEUED_SHARE = 0.25
_FULL_SLOTS = 0.9
_FULL_KV_CACHE = 0.8
"""Well below 1, because a long preempted request waits until all of it fits."""
_BUSY_CLIENT = 0.8
_MOST_OTHER_TRAFFIC = 0.05


def server_figures(ticks: Sequence[Tick], max_concurrency: int) -> Result:
    seconds = sum(tick.seconds for tick in ticks)
    steps = max(1, _increase(ticks, "steps"))
    return {
        "limit": _limit(ticks),
        "saturated_s": seconds,
        "tokens_per_s": sum(tick.work.tokens for tick in ticks) / seconds,
        "open_requests": fmean(tick.open_requests for tick in ticks),
        "running": fmean(tick.state.running for tick in ticks),
        "waiting": fmean(tick.state.waiting for tick in ticks),
        "kv_usage": fmean(tick.state.kv_usage for tick in ticks),
        "preemptions": round(_increase(ticks, "preemptions")),
        "full_graph_share": _increase(ticks, "full_graph_steps") / steps,
        "split_share": _increase(ticks, "split_steps") / steps,
        "warnings": list(_warnings(ticks, max_concurrency)),
    }


def with_a_queue(ticks: Sequence[Tick]) -> list[Tick]:
    """The ticks that began with requests waiting at the engines. Empty if that was rare."""
    found = [tick for before, tick in pairwise(ticks) if _has_a_queue(before)]
    return found if len(found) >= _LEAST_QUEUED_SHARE * len(ticks) else []


def _has_a_queue(tick: Tick) -> bool:
    """A few of those that wait may be probes."""
    return tick.state.waiting > LEAST_QUEUE * tick.state.running


def _limit(ticks: Sequence[Tick]) -> str:
    if not with_a_queue(ticks):
        return "neither"
    queued = [tick.state for tick in ticks if _has_a_queue(tick)]
    if fmean(state.running / state.slots for state in queued) >= _FULL_SLOTS:
        return "slots"
    return "kv_cache" if fmean(state.kv_usage for state in queued) >= _FULL_KV_CACHE else "neither"


def _warnings(ticks: Sequence[Tick], max_concurrency: int) -> Iterator[str]:
    busy = sum(tick.client_cpu_s for tick in ticks) / sum(tick.seconds for tick in ticks)
    if busy > _BUSY_CLIENT:
        yield (
            f"This client used {busy:.0%} of its one core, so it may have been the limit. "
            "Run it on a quicker machine, or measure fewer groups."
        )
    if not with_a_queue(ticks):
        cause = (
            f"Raise --max-concurrency above {max_concurrency:,}."
            if ticks[-1].open_requests == max_concurrency
            else "Something before them was the limit: this client, a proxy or the Gateways."
        )
        yield f"The engines rarely had a queue, so they can serve more. {cause}"
    # A request that ends during a scrape may be counted by us in one tick, and there in the next.
    ours = sum(tick.finished for tick in ticks[1:])
    others = _increase(ticks, "finished") - ours
    if others > _MOST_OTHER_TRAFFIC * ours + max(1, ticks[0].finished):
        yield (
            f"The server also finished about {others:,.0f} requests of other clients, "
            "so it can serve more than this."
        )
    if len({(tick.state.ranks, tick.state.prefill_ranks) for tick in ticks}) > 1:
        yield "The number of ranks changed during the run, so this rate is a mixture."
    if prefill_ranks := ticks[-1].state.prefill_ranks:
        yield (
            f"The server also has {prefill_ranks} prefill ranks. Count their GPUs in --gpus. "
            "The figures for queues, the KV cache and steps are of the ranks that decode."
        )
    if any(tick.state.has_autopilot for tick in ticks):
        yield "The autopilot is on. It changes limits under load, so the arms may have had others."


def _increase(ticks: Sequence[Tick], counter: str) -> float:
    """A sum over ranks falls when one of them restarts. Such a tick counts as nothing."""
    values = (getattr(tick.state, counter) for tick in ticks)
    return sum(max(0, after - before) for before, after in pairwise(values))
