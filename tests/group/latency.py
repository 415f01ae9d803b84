"""Times the tokens of a steady load on one layout. Call `measure` on a pretended host."""

import asyncio
import time
from collections import Counter
from dataclasses import replace
from statistics import median

import numpy as np

from deployments.adaptive.config import options_for
from deployments.adaptive.loop import AdaptiveLoop
from deployments.adaptive.reading.task import Task
from deployments.settings import load
from tests.deployments.settings.reading import checked_plan
from tests.group.clock import run_on_virtual_clock
from tests.group.driver import cache_output, collecting_garbage_last, first_ranks_config
from tests.group.figures import Latencies
from tests.group.layout import Layout
from tests.group.setups import LONG_PROMPT_TOKENS
from tests.group.workload import Workload
from tests.rehearsal import script
from tests.rehearsal.settings import Rehearsal
from tests.rehearsal.timing import kv_bytes_per_s, step_timer

_SETTLING_S = 2
"""Between the last first token of the chains that were under way, and the window."""


class LayoutBench:
    """A set-up's configs and workload. Early exit is on if its settings enable it."""

    def __init__(self, setup, timing, seed=0, counts_attention=True):
        self._rehearsal, self._timing = Rehearsal.from_environment(), (timing, counts_attention)
        self._plan = plan = checked_plan(load(setup.settings | {"device": "gpu"}))
        specs = [each.spec for each in (plan, plan.prefill) if each]
        self._configs = {spec.role: first_ranks_config(spec) for spec in specs}
        runs, adaptive = script.read_runs(self._rehearsal.traces), plan.settings.adaptive_compute
        self.workload = Workload(setup, self._configs[plan.spec.role], runs, seed)
        options = options_for(adaptive, runs[0].model, task=Task(runs[0].kind))
        self.options = options if adaptive.enabled else None

    def start(self):
        """A layout, and early exit over it."""
        plan = self._plan
        layout = Layout(plan, self._configs, self.workload.script, self._speeds_of)
        config, settings = self._configs[plan.spec.role], plan.settings.adaptive_compute
        return layout, AdaptiveLoop.from_vllm_config(layout.decode.pool(), config, settings)

    def _speeds_of(self, config):
        step_seconds = step_timer(config, self._rehearsal.kind, *self._timing)
        return step_seconds, kv_bytes_per_s(self._timing[0])


def measure(setup, seconds, *how):
    """`how` is as for `LayoutBench`."""
    bench = LayoutBench(setup, *how)
    clients = _Clients(*bench.start(), bench.workload.new_requests(bench.options))
    under_way = bench.workload.requests_under_way(setup.chains, bench.options)
    with collecting_garbage_last():
        return run_on_virtual_clock(clients.measure(under_way, seconds))


class _Clients:
    """Each sends its next request when its last has ended."""

    def __init__(self, layout, source, requests):
        self._layout, self._source, self._requests = layout, source, requests
        self._silent = set()
        self._reset()

    async def measure(self, under_way, seconds):
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(self._send_in_turn(r)) for r in self._placed(under_way)]
            running.append(tasks.create_task(self._layout.run()))
            while self._silent:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await asyncio.sleep(_SETTLING_S)
            self._reset()
            await asyncio.sleep(seconds)
            figures = self._figures(seconds)
            for task in running:
                task.cancel()
        return figures

    def _placed(self, under_way):
        """Each goes to the rank that holds least, with its tokens so far in that prefix cache."""
        groups = self._layout.decode.groups
        ranks = {engine: core.client for each in groups for engine, core in each.cores.items()}
        held = dict.fromkeys(ranks, 0)
        for request in under_way:
            engine = min(held, key=held.get)
            held[engine] += cache_output(ranks[engine], request)
            self._silent.add(request.id)
            yield replace(request, engine=engine)

    async def _send_in_turn(self, request):
        while True:
            await self._send(request)
            request = next(self._requests)

    async def _send(self, request):
        sent_at, heard_at = time.monotonic(), None
        is_long = len(request.core.prompt_token_ids) >= LONG_PROMPT_TOKENS

        def receive(delta):
            nonlocal heard_at
            if not (tokens := len(delta.output.new_token_ids)):
                return
            now = time.monotonic()
            self._generated += tokens
            if heard_at is not None:
                self._gaps[now - heard_at] += 1
            elif request.progress is None:
                self._first_tokens[is_long].append(now - sent_at)
            else:
                self._silent.remove(request.id)
            heard_at = now

        await self._source.generate(request, receive)

    def _reset(self):
        self._steps, self._prefills = self._layout.decode.steps, self._layout.prefills
        self._preemptions = self._count_preemptions()
        self._gaps, self._first_tokens, self._generated = Counter(), {False: [], True: []}, 0

    def _count_preemptions(self):
        return sum(group.counts["preemptions"] for group in self._layout.decode.groups)

    def _figures(self, seconds):
        layout, (short, long) = self._layout, self._first_tokens.values()
        gaps = np.repeat(list(self._gaps), list(self._gaps.values()))
        steps, ranks = layout.decode.steps - self._steps, layout.decode.ranks.values()
        return Latencies(
            *np.percentile(gaps, [50, 99, 99.9, 100]).tolist(),
            short_first_token_s=median(short) if short else None,
            long_first_token_s=median(long) if long else None,
            short_prompts=len(short),
            long_prompts=len(long),
            prefills=dict(layout.prefills - self._prefills),
            full_graph_share=sum(n for (graph, _), n in steps.items() if graph == "full")
            / steps.total(),
            tokens_per_s=self._generated / seconds,
            preemptions=self._count_preemptions() - self._preemptions,
            kv_tokens=sum(rank.kv_tokens for rank in ranks),
        )
