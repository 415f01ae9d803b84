"""Replaces the parts of a GPU worker that need CUDA or weights.

The worker's constructor, its choice of GPU, the ranks' rendezvous and their handshake before each
step remain vLLM's and ours. Only gloo stands in for NCCL.
"""

import json
import os
import time
from contextlib import suppress
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.distributed import init_distributed_environment
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.lora.peft_helper import PEFTHelper
from vllm.platforms import current_platform
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput
from vllm.v1.worker.gpu import dp_utils
from vllm.v1.worker.worker_base import CompilationTimes

from tests.rehearsal import memory, script
from tests.rehearsal.dispatch import GraphDispatch
from tests.rehearsal.scripted_model import RankBatch, ScriptedModel, script_for
from tests.rehearsal.settings import Rehearsal
from tests.rehearsal.timing import kv_bytes_per_s, step_timer
from tests.rehearsal.transfers import Transfers


class _NeedsCuda(Exception):
    pass


class _StepOutput(AsyncModelRunnerOutput):
    """As on a GPU, the engine schedules its next step while this one runs."""

    def __init__(self, worker, output, ready_at):
        self._worker, self._output, self._ready_at = worker, output, ready_at

    def get_output(self):
        time.sleep(max(0, self._ready_at - time.monotonic()))
        return self._worker.with_transfers(self._output)

    def get_kv_connector_output(self):
        return None


class Weightless:
    """What an engine core needs from its worker, apart from running a batch."""

    transfers = None
    """Set if the engine has a KV connector."""

    def begin_step(self, step):
        """Returns the batch to run, or None if it is empty."""
        if self.transfers:
            self.transfers.begin_step(step)
        return self._model.begin_step(step)

    def with_transfers(self, output, now=None):
        if self.transfers and (ended := self.transfers.results(now or time.perf_counter())):
            output = copy(output)
            output.kv_connector_output = ended
        return output

    def get_kv_cache_layer_configs(self):
        return memory.kv_cache_layers(self.vllm_config)

    def determine_available_memory(self):
        return memory.bytes_for_kv_cache(self.vllm_config)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC", "LBHNC"]  # NIXL asks for the second.

    def extensible_kv_cache_unsupported_reason(self):
        return "the GPUs are pretended"

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def _nothing(self, *args, **kwargs):
        return None

    notify_kv_cache_ready = update_max_model_len = set_kv_cache_layout = _nothing
    disable_extensible_kv_cache = reset_mm_cache = reset_encoder_cache = shutdown = _nothing
    next_kv_transfer_poll_time = probe_forward = _nothing


class Scripted(Weightless):
    def init_device(self):
        self._rehearsal = Rehearsal.from_environment()
        self._adapters = {}
        self._busy_until = 0
        # vLLM's own code runs up to the call that would open the GPU it has chosen.
        stop = patch("torch.accelerator.set_device_index", side_effect=_NeedsCuda)
        with stop, suppress(_NeedsCuda):
            super().init_device()
        current_platform.set_device = self._nothing  # The thread for async outputs calls it.
        self._join_other_ranks()

    def load_model(self, **_):
        config, rehearsal = self.vllm_config, self._rehearsal
        memory.add_state_layers(config)
        self._model = ScriptedModel(config, script_for(config, script.read_runs(rehearsal.traces)))
        self._dispatch = GraphDispatch(config)
        self._step_seconds = step_timer(config, rehearsal.kind, rehearsal.timing)
        self._leave_report()

    def initialize_from_config(self, kv_cache):
        if self.vllm_config.kv_transfer_config:
            bytes_per_s = kv_bytes_per_s(self._rehearsal.timing) * self._rehearsal.speed
            self.transfers = Transfers(self.vllm_config, kv_cache, bytes_per_s, self.rank)

    def get_kv_connector_handshake_metadata(self):
        """With this the scheduler opens its side channel, so two that share a port collide."""
        position = divmod(self.rank, self.parallel_config.tensor_parallel_size)
        return {position: NixlHandshakePayload("", b"")}

    def execute_model(self, step):
        for new in step.scheduled_new_reqs:
            self._note_adapter(new)
        if (batch := self.begin_step(step)) is None:
            return self.with_transfers(EMPTY_MODEL_RUNNER_OUTPUT)
        self._run(batch)
        return None

    def execute_dummy_batch(self):
        self._run(RankBatch.dummy(self.vllm_config))
        time.sleep(max(0, self._busy_until - time.monotonic()))

    def sample_tokens(self, grammar_output):
        return _StepOutput(self, self._model.sample(), self._busy_until)

    def take_draft_token_ids(self):
        return self._model.drafts()

    def add_lora(self, adapter):
        if not Path(adapter.lora_path).is_dir():
            raise FileNotFoundError(adapter.lora_path)
        if Path(adapter.lora_path, "adapter_config.json").exists():
            PEFTHelper.from_local_dir(adapter.lora_path, None).validate_legal(self.lora_config)
        self._adapters[adapter.lora_int_id] = adapter.lora_name
        self._leave_report()
        return True

    def remove_lora(self, adapter_id):
        was_there = self._adapters.pop(adapter_id, None) is not None
        self._leave_report()
        return was_there

    def _note_adapter(self, request):
        """A real worker would find the weights by their id, or read them from their path again."""
        if (adapter := request.lora_request) and self._rehearsal.reports:
            name = self._adapters[adapter.lora_int_id]
            weights = [each.read_text() for each in Path(adapter.lora_path).glob("adapter_model.*")]
            with Path(self._rehearsal.reports, "adapters-used.txt").open("a") as used:
                print(request.req_id, name, *weights, file=used)

    def _join_other_ranks(self):
        parallel = self.parallel_config
        size = parallel.world_size
        init_distributed_environment(
            size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        if parallel.data_parallel_size > 1:
            workers = range(size * parallel.data_parallel_size)
            groups = [torch.distributed.new_group(list(workers[i::size])) for i in range(size)]

            def all_reduce(tensor):
                torch.distributed.all_reduce(tensor, group=groups[self.rank])

            dp_utils.get_dp_group = lambda: SimpleNamespace(cpu_all_reduce_=all_reduce)

    def _run(self, batch):
        descriptor = self._dispatch.agree(batch, self.parallel_config.data_parallel_rank)
        seconds = self._step_seconds(batch, descriptor) / self._rehearsal.speed
        self._busy_until = max(self._busy_until, time.monotonic()) + seconds

    def _leave_report(self):
        parallel = self.parallel_config
        report = {
            "node": os.environ.get("PRETEND_NODE", ""),
            "gpu": self.device.index,
            "given": parallel.assigned_physical_gpu_ids,
            "rank": parallel.data_parallel_rank,
            "backend": parallel.all2all_backend,
            "adapters": sorted(self._adapters.values()),
            "worker": type(self).__name__,
            "async_scheduling": self.scheduler_config.async_scheduling,
            "compile_cache": os.environ.get("VLLM_CACHE_ROOT"),
            "loading_threads": torch.get_num_threads(),
        }
        if self._rehearsal.reports:
            Path(self._rehearsal.reports, f"worker-{os.getpid()}.json").write_text(
                json.dumps(report)
            )
