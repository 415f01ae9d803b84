"""Serves one set-up's requests with early exit off and on. Call `compare` on a pretended host."""

import asyncio
import gc
import itertools
import time
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from deployments.adaptive.config import options_for
from deployments.adaptive.loop import AdaptiveLoop
from deployments.adaptive.reading.task import Task
from deployments.adaptive.splice import remainder
from deployments.engine import boot, gang
from deployments.settings import load
from scheduler_plugin.hints import NO_ROOM, NOT_CACHED
from tests.deployments.settings.reading import checked_plan
from tests.group.clock import run_on_virtual_clock
from tests.group.figures import Comparison, Figures
from tests.group.lockstep import LockstepGroup
from tests.group.workload import Workload
from tests.rehearsal import memory, script
from tests.rehearsal.settings import Rehearsal
from tests.rehearsal.timing import step_timer

_SETTLING_STEPS = 20
"""Between the last first token of the chains that were under way, and the window."""
_STALL_S = 600


class Bench:
    """A set-up's config and workload, from which to start a fresh group for each arm."""

    def __init__(self, setup, timing, seed):
        rehearsal = Rehearsal.from_environment()
        adaptive = setup.settings.get("adaptive_compute", {}) | {"enabled": True}
        self._settings = load(setup.settings | {"device": "gpu", "adaptive_compute": adaptive})
        self._config = config = first_ranks_config(checked_plan(self._settings).spec)
        runs = script.read_runs(rehearsal.traces)
        self.workload = Workload(setup, config, runs, seed)
        if setup.kv_fill:
            chains = setup.chains / config.parallel_config.data_parallel_size
            needed = chains * self.workload.mean_kv_bytes()
            config.cache_config.kv_cache_memory_bytes = int(needed / setup.kv_fill)
        self._step_seconds = step_timer(config, rehearsal.kind, timing)
        # The threshold is that of the model whose probes were recorded.
        self.options = options_for(
            self._settings.adaptive_compute, runs[0].model, task=Task(runs[0].kind)
        )

    def start(self):
        """A group, and early exit over it."""
        group = LockstepGroup(self._config, self.workload.script, self._step_seconds)
        settings = self._settings.adaptive_compute
        return group, AdaptiveLoop.from_vllm_config(group, self._config, settings)


def compare(setup, timing="low", seed=0):
    bench = Bench(setup, timing, seed)

    @collecting_garbage_last()
    def serve(options, arrivals=None):
        clients = _Clients(setup, bench.workload, options, *bench.start(), arrivals)
        return run_on_virtual_clock(clients.measure()), clients.arrivals

    off, arrivals = serve(None)
    return Comparison(off, on=serve(bench.options, arrivals if setup.same_arrivals else None)[0])


@contextmanager
def collecting_garbage_last():
    """Each collection would walk every token of every chain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.collect()


def first_ranks_config(spec):
    """vLLM's config, as an Engine builds it and as loading the model leaves it."""
    arrivals = [
        gang.Arrival(f"node-{rank // 8}", [rank % 8], f"{rank:03}", "127.0.0.1", 29550)
        for rank in range(spec.group_size)
    ]
    placement = gang.placement_of("000", "", arrivals).options if spec.group_size > 1 else {}
    config = boot.engine_config(spec.rank, placement)
    memory.add_state_layers(config)
    return config


def cache_output(rank, request):
    """Put a request's prompt and its tokens so far in a rank's prefix cache. Returns how many."""
    cached, _ = rank.engine.preprocess_add_request(remainder(request).core)
    rank.scheduler.kv_cache_manager.allocate_slots(cached, cached.num_tokens)
    rank.scheduler.kv_cache_manager.free(cached)
    return cached.num_tokens


class _Clients:
    def __init__(self, setup, workload, options, group, source, planned_arrivals):
        self.arrivals = []
        """The step of the window at which each of its new requests was sent."""
        self._planned_arrivals = planned_arrivals
        self._follows_plan = False
        self._setup, self._group, self._source = setup, group, source
        self._requests = itertools.islice(workload.new_requests(options), setup.requests or None)
        self._under_way = workload.requests_under_way(setup.chains, options)
        self._heard_at = 0
        self._silent = set()
        self._stepped = asyncio.Event()
        self._reset()

    async def measure(self):
        async with asyncio.TaskGroup() as tasks:
            first = self._resumed() if self._setup.window else [None] * self._setup.chains
            clients = [tasks.create_task(self._send_in_turn(each)) for each in first]
            stepping = tasks.create_task(self._group.run(self._after_step))
            await (self._window(tasks, clients) if self._setup.window else asyncio.wait(clients))
            figures = self._figures()
            for task in (*clients, stepping):
                task.cancel()
        return figures

    def _resumed(self):
        """Requests that are under way, each with its tokens so far in its rank's prefix cache."""
        ranks = itertools.cycle(enumerate(self._group.ranks))
        for request, (index, rank) in zip(self._under_way, ranks, strict=False):
            cache_output(rank, request)
            self._silent.add(request.id)
            yield replace(request, engine=str(index))

    async def _window(self, tasks, clients):
        while self._silent:
            await self._steps(1)
        await self._steps(_SETTLING_STEPS)
        self._reset()
        self._follows_plan = self._planned_arrivals is not None
        for step in self._planned_arrivals or ():
            await self._steps(step - self._group.steps.total())
            clients.append(tasks.create_task(self._send(next(self._requests))))
        await self._steps(self._setup.window - self._group.steps.total())

    async def _steps(self, count):
        until = self._group.steps.total() + count
        while self._group.steps.total() < until:
            self._stepped.clear()
            await self._stepped.wait()

    async def _send_in_turn(self, first):
        if first:
            await self._send(first)
        while not self._follows_plan:
            if (request := next(self._requests, None)) is None:
                self._is_loaded = False
                return
            self.arrivals.append(self._group.steps.total())
            await self._send(request)

    async def _send(self, request):
        sent_at, heard_at = time.monotonic(), None

        def receive(delta):
            nonlocal heard_at
            self._heard_at = now = time.monotonic()
            self._generated += len(delta.output.new_token_ids)
            if heard_at is None:
                self._silent.discard(request.id)
                if request.progress is None:
                    self._first_tokens.append(now - sent_at)
            elif now - heard_at > self._pauses.get(request.id, 0):
                self._pauses[request.id] = now - heard_at
            heard_at = now

        await self._source.generate(request, receive)
        self._finished += 1

    def _after_step(self):
        if time.monotonic() - self._heard_at > _STALL_S:
            raise RuntimeError(f"No client has had a token for {_STALL_S} s.")
        if self._is_loaded:
            managers = (rank.scheduler.kv_cache_manager for rank in self._group.ranks)
            self._kv_usage.append(fmean(each.usage for each in managers))
        self._stepped.set()

    def _reset(self):
        self._began_at = self._heard_at
        self._group.steps.clear()
        self._group.counts.clear()
        self.arrivals.clear()
        self._generated = self._finished = 0
        self._first_tokens, self._pauses, self._kv_usage = [], {}, []
        self._is_loaded = True

    def _figures(self):
        counts, pauses = self._group.counts, list(self._pauses.values()) or [0]
        first_tokens = np.percentile(self._first_tokens or [np.nan], [50, 95]).tolist()
        return Figures(
            steps=dict(self._group.steps),
            seconds=self._heard_at - self._began_at,
            finished=self._finished,
            generated=self._generated,
            computed=counts["computed"],
            probes=counts["probes"],
            no_room=counts[NO_ROOM],
            not_cached=counts[NOT_CACHED],
            probe_prefill=counts["probe_prefill"],
            probe_decode=counts["probe_decode"],
            preemptions=counts["preemptions"],
            recomputed=counts["recomputed"],
            kv_usage=fmean(self._kv_usage),
            first_token_s=first_tokens[0],
            first_token_p95_s=first_tokens[1],
            median_pause_s=median(pauses),
            longest_pause_s=max(pauses),
        )
