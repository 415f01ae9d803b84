"""A data-parallel group in one process: vLLM's real engine cores, stepped together."""

import asyncio
import copy
import time
import uuid
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput
from vllm.v1.worker.gpu import dp_utils

from deployments.engine.core import Core
from scheduler_plugin.hints import Lane, read_hints
from tests.rehearsal.dispatch import GraphDispatch
from tests.rehearsal.scripted_model import RankBatch, ScriptedModel
from tests.rehearsal.transfers import Transfers
from tests.rehearsal.worker import Weightless
from ubatch.patches.handshake import watch_handshake

_IDLE_S = 0.001


class _SampledStep(AsyncModelRunnerOutput):
    def __init__(self, worker, output):
        self._worker, self._output = worker, output
        self.ends_at = None

    def get_output(self):
        """A real core would block here. This one goes on, and the group holds its outputs back."""
        self._worker.awaited = self
        return self._worker.with_transfers(self._output, self.ends_at)

    def get_kv_connector_output(self):
        return None


class _LockstepWorker(Weightless):
    """Leaves each batch for the group to time, and counts whom its tokens were computed for."""

    def __init__(self, config, script, counts, kv_bytes_per_s):
        self.vllm_config, self._kv_bytes_per_s = config, kv_bytes_per_s
        self.batch = self.sampled = self.awaited = None
        self._model, self._counts = ScriptedModel(config, script), counts
        self._lanes, self._preempted = {}, set()

    def initialize_from_config(self, kv_caches):
        if self.vllm_config.kv_transfer_config:
            self.transfers = Transfers(self.vllm_config, kv_caches[0], self._kv_bytes_per_s)

    def execute_model(self, step):
        self._counts["preemptions"] += sum(
            self._lanes[each] is not Lane.PROBE for each in step.preempted_req_ids or ()
        )
        self._preempted.update(step.preempted_req_ids or ())
        for new in step.scheduled_new_reqs:
            self._lanes[new.req_id] = read_hints(new.sampling_params.extra_args).lane
        self.batch = self.begin_step(step)
        if self.batch is None:
            return self.with_transfers(EMPTY_MODEL_RUNNER_OUTPUT)
        self._count(step.num_scheduled_tokens, self.batch.prefills)
        return None

    def sample_tokens(self, grammar_output):
        self.sampled = _SampledStep(self, self._model.sample())
        return self.sampled

    def take_draft_token_ids(self):
        return self._model.drafts()

    def _count(self, sizes, prefills):
        counts, lanes = self._counts, self._lanes
        counts["computed"] += sum(sizes.values())
        counts["probe_decode"] += sum(
            size for key, size in sizes.items() if lanes[key] is Lane.PROBE and key not in prefills
        )
        for key, size in prefills.items():
            if key in self._preempted and lanes[key] is not Lane.PROBE:
                counts["recomputed"] += size
            elif lanes[key] is not Lane.NORMAL:
                counts["probe_prefill"] += size


class LockstepRank:
    """An engine core, and the client through which our `Core` reaches it."""

    def __init__(self, config, script, counts, kv_bytes_per_s, new_request):
        self.vllm_config, self._new_request = config, new_request
        if transfer := config.kv_transfer_config:
            transfer.engine_id = uuid.uuid4().hex
        self.worker = worker = _LockstepWorker(config, script, counts, kv_bytes_per_s)

        class Executor(UniProcExecutor):
            def _init_executor(self):
                self.driver_worker = worker

            def get_kv_connector_handshake_metadata(self):
                return None  # So the scheduler opens no side channel.

        with patch("vllm.v1.engine.core.freeze_gc_heap"):  # It is slow, and would leak the core.
            # A decode rank times prefills by the events that come with the statistics.
            self.engine = EngineCore(config, Executor, collect_stats=bool(transfer))
        self.scheduler = self.engine.scheduler
        self._outputs = asyncio.Queue()
        self._counts = counts

    @property
    def has_work(self):
        return self.scheduler.has_requests() or bool(self.engine.batch_queue)

    async def add_request_async(self, request):
        self._new_request.set()
        self._counts["probes"] += read_hints(request.sampling_params.extra_args).lane is Lane.PROBE
        self.engine.add_request(*self.engine.preprocess_add_request(copy.copy(request)))

    async def abort_requests_async(self, request_ids):
        self.engine.abort_requests(request_ids)

    async def call_utility_async(self, method, *args):
        return getattr(self.engine, method)(*args)

    async def get_output_async(self):
        return await self._outputs.get()

    def step(self, throttles_prefills):
        """Schedule a batch. With async scheduling, the outputs are those of the batch before."""
        self.worker.batch = self.worker.awaited = None
        if throttles_prefills is not None:
            self.engine._should_throttle_prefills = lambda: throttles_prefills
        outputs, executed = self.engine.step_fn()
        self.engine.post_step(executed)
        return list(outputs.values()) if outputs else []

    def send(self, outputs):
        for each in outputs:
            each.timestamp = time.monotonic()
            self._counts.update(out.stop_reason for out in each.outputs if out.stop_reason)
            self._outputs.put_nowait(each)


class _NeedsOtherRanks(Exception):
    pass


class LockstepGroup:
    """A `TokenSource`. A request goes to the rank that it names, or to the one with the fewest."""

    def __init__(self, config, script, step_seconds, kv_bytes_per_s=None, name=""):
        self.counts = Counter()
        """Tokens by what they were computed for, and probes and preemptions."""
        self.steps = Counter()
        """By CUDA graph and number of microbatches."""
        size = config.parallel_config.data_parallel_size
        self._new_request = wake = asyncio.Event()
        self.ranks = [
            LockstepRank(copy.deepcopy(config), script, self.counts, kv_bytes_per_s, wake)
            for _ in range(size)
        ]
        self.cores = {f"{name}{i}": Core(rank, f"{name}{i}") for i, rank in enumerate(self.ranks)}
        self._streams = Counter(dict.fromkeys(self.cores, 0))
        self._dispatch, self._dummy = GraphDispatch(config), RankBatch.dummy(config)
        self._step_seconds, self._descriptors = step_seconds, {}
        self._prefill_interval = config.scheduler_config.prefill_schedule_interval
        self._steps_in_wave = 0
        self._busy_until = 0
        watch_handshake()

    async def generate(self, request, deliver):
        engine = request.engine or min(self._streams, key=self._streams.get)
        is_stream = request.lane is not Lane.PROBE
        self._streams[engine] += is_stream
        try:
            await self.cores[engine].generate(request, deliver)
        finally:
            self._streams[engine] -= is_stream

    async def run(self, after_step):
        """Step until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for core in self.cores.values():
                tasks.create_task(core.run(lambda stats: None))
            while True:
                await self._step()
                after_step()

    async def _step(self):
        """Each core schedules its next batch as soon as it has sent its outputs, as a real one
        does. So a request that reacts to a token joins the second batch after that token's."""
        # As `DPEngineCoreProc`, a group counts its steps together.
        is_off_beat = self._steps_in_wave % self._prefill_interval != 0
        outputs = [rank.step(is_off_beat if len(self.ranks) > 1 else None) for rank in self.ranks]
        workers = [rank.worker for rank in self.ranks]
        has_requests = any(rank.scheduler.has_unfinished_requests() for rank in self.ranks)
        self._steps_in_wave = self._steps_in_wave + 1 if has_requests else 0
        if running := [worker for worker in workers if worker.batch]:
            self._run([worker.batch or self._dummy for worker in workers])
            for worker in running:
                worker.sampled.ends_at = self._busy_until

        if awaited := [worker.awaited.ends_at for worker in workers if worker.awaited]:
            await asyncio.sleep(max(awaited) - time.monotonic())
        elif not running:
            await asyncio.sleep(_IDLE_S)
        for rank, each in zip(self.ranks, outputs, strict=True):
            rank.send(each)
        if not running and not any(rank.has_work for rank in self.ranks):
            self._new_request.clear()
            await self._new_request.wait()

    def _run(self, batches):
        # The handshake is slow here, and most steps have the shapes of the one before.
        shapes = tuple(
            (len(b.sizes), sum(b.sizes), max(b.sizes), b.is_like_decode) for b in batches
        )
        if (descriptor := self._descriptors.get(shapes)) is None:
            descriptor = self._descriptors[shapes] = agree_in_turn(self._dispatch, batches)
        self.steps[descriptor.cg_mode.name.lower(), descriptor.num_ubatches] += 1
        seconds = max(self._step_seconds(batch, descriptor) for batch in batches)
        self._busy_until = max(self._busy_until, time.monotonic()) + seconds


def agree_in_turn(dispatch, batches):
    """Run the ranks' handshake in one thread, and return the descriptor of the largest batch.

    Every other rank stops once it has given its part of the all-reduce.
    """
    last = max(range(len(batches)), key=lambda rank: sum(batches[rank].sizes))
    parts = []

    def all_reduce(tensor):
        parts.append(tensor)
        if len(parts) < len(batches):
            raise _NeedsOtherRanks
        tensor.copy_(torch.stack(parts).sum(0))

    with patch.object(
        dp_utils, "get_dp_group", lambda: SimpleNamespace(cpu_all_reduce_=all_reduce)
    ):
        for rank, batch in enumerate(batches):
            if rank != last:
                with suppress(_NeedsOtherRanks):
                    dispatch.agree(batch, rank)
        return dispatch.agree(batches[last], last)
