"""Replaces the parts of a GPU worker that need CUDA or weights.

The worker's constructor, its choice of GPU, the ranks' rendezvous and their handshake before each
step remain vLLM's and ours. Only gloo stands in for NCCL.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers.utils import cached_file
from vllm.distributed import init_distributed_environment
from vllm.platforms import current_platform
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu import dp_utils, model_runner
from vllm.v1.worker.worker_base import CompilationTimes

from tests.rehearsal import memory, script
from tests.rehearsal.settings import Rehearsal


class _NeedsCuda(Exception):
    pass


@dataclass
class _Request:
    reply: list[tuple[int, float]]
    prompt_length: int
    written: int
    to_prefill: int
    top_logprobs: int | None
    scores: list[tuple[int, float]]
    """Of its `logprob_token_ids`, which take the place of the top tokens."""


class _StepOutput(AsyncModelRunnerOutput):
    """As on a GPU, the engine schedules its next step while this one runs."""

    def __init__(self, output, ready_at):
        self._output, self._ready_at = output, ready_at

    def get_output(self):
        time.sleep(max(0, self._ready_at - time.monotonic()))
        return self._output

    def get_kv_connector_output(self):
        return None


class Scripted:
    def init_device(self):
        self._rehearsal = Rehearsal.from_environment()
        self._requests, self._adapters = {}, {}
        self._busy_until = 0
        self._drafts = self.vllm_config.num_speculative_tokens
        # vLLM's own code runs up to the call that would open the GPU it has chosen.
        stop = patch("torch.accelerator.set_device_index", side_effect=_NeedsCuda)
        with stop, suppress(_NeedsCuda):
            super().init_device()
        current_platform.set_device = self._nothing  # The thread for async outputs calls it.
        self._join_other_ranks()

    def load_model(self, **_):
        tokenizer = Tokenizer.from_file(cached_file(self.model_config.tokenizer, "tokenizer.json"))
        self._script = script.Script(tokenizer, script.read_runs(self._rehearsal.traces))
        self._leave_report()

    def execute_model(self, step):
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._note_adapter(new)
            prompt, known = new.prompt_token_ids, len(new.prefill_token_ids)
            wanted = new.sampling_params.logprob_token_ids
            self._requests[new.req_id] = _Request(
                self._script.reply_to(prompt),
                len(prompt),
                written=known - len(prompt),
                to_prefill=known - new.num_computed_tokens,
                top_logprobs=new.sampling_params.num_logprobs,
                scores=self._script.scores(prompt, wanted) if wanted else [],
            )
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._step = step
        sizes = step.num_scheduled_tokens
        prefills = [size for key, size in sizes.items() if self._requests[key].to_prefill]
        self._run(len(sizes), step.total_num_scheduled_tokens, prefills)
        return None

    def execute_dummy_batch(self):
        self._run(1, 1 + self._drafts, prefills=[])
        _StepOutput(None, self._busy_until).get_output()

    def sample_tokens(self, grammar_output):
        request_ids = list(self._step.num_scheduled_tokens)
        written = [self._write(request_id) for request_id in request_ids]
        requests = [self._requests[request_id] for request_id in request_ids]
        asked = [each.top_logprobs for each in requests if each.top_logprobs is not None]
        output = ModelRunnerOutput(
            req_ids=request_ids,
            sampled_token_ids=[[token for token, _ in pairs] for pairs in written],
            logprobs=_logprobs(written, requests, 1 + max(asked)) if asked else None,
        )
        return _StepOutput(output, self._busy_until)

    def take_draft_token_ids(self):
        decoding = [key for key, request in self._requests.items() if not request.to_prefill]
        return DraftTokenIds(decoding, [[0] * self._drafts for _ in decoding])

    def get_kv_cache_layer_configs(self):
        return memory.kv_cache_layers(self.vllm_config)

    def determine_available_memory(self):
        return memory.bytes_for_kv_cache(self.vllm_config)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def extensible_kv_cache_unsupported_reason(self):
        return "the GPUs are pretended"

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def add_lora(self, adapter):
        if not Path(adapter.lora_path).is_dir():
            raise FileNotFoundError(adapter.lora_path)
        self._adapters[adapter.lora_int_id] = adapter.lora_name
        self._leave_report()
        return True

    def _note_adapter(self, request):
        """A real worker would find the weights by their id."""
        if (adapter := request.lora_request) and self._rehearsal.reports:
            with Path(self._rehearsal.reports, "adapters-used.txt").open("a") as used:
                print(request.req_id, self._adapters[adapter.lora_int_id], file=used)

    def _nothing(self, *args, **kwargs):
        return None

    initialize_from_config = update_max_model_len = set_kv_cache_layout = _nothing
    disable_extensible_kv_cache = reset_mm_cache = reset_encoder_cache = shutdown = _nothing
    next_kv_transfer_poll_time = probe_forward = _nothing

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

    def _run(self, requests, tokens, prefills):
        parallel = self.parallel_config
        model_runner.dispatch_cg_and_sync_dp(
            None,
            requests,
            tokens,
            None if prefills else 1 + self._drafts,
            parallel.data_parallel_size,
            parallel.data_parallel_rank,
            need_eager=True,
            parallel_config=parallel,
            allow_ubatching=parallel.use_ubatching,
            uniform_decode=not prefills,
        )
        seconds = self._rehearsal.step_seconds(requests - len(prefills), sum(prefills))
        self._busy_until = max(self._busy_until, time.monotonic()) + seconds

    def _write(self, request_id):
        request = self._requests[request_id]
        scheduled = self._step.num_scheduled_tokens[request_id]
        request.to_prefill = max(0, request.to_prefill - scheduled)
        if request.to_prefill:
            return []
        drafted = len(self._step.scheduled_spec_decode_tokens.get(request_id, ()))
        start = request.written
        request.written += 1 + (start * 7 // 3) % (drafted + 1)  # From none of them to all.
        return [
            request.reply[i]
            if i < len(request.reply)
            else self._script.past_the_end(request.prompt_length + i)
            for i in range(start, request.written)
        ]

    def _leave_report(self):
        parallel = self.parallel_config
        report = {
            "node": os.environ.get("PRETEND_NODE", ""),
            "gpu": self.device.index,
            "given": parallel.assigned_physical_gpu_ids,
            "rank": parallel.data_parallel_rank,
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


def _logprobs(written, requests, width):
    """Each token has no rival, so it fills its row, but for the scores that were asked for."""
    pairs = [pair for pairs in written for pair in pairs]
    token_ids = np.array([token for token, _ in pairs], np.int32)[:, None]
    logprobs = np.array([logprob for _, logprob in pairs], np.float32)[:, None]
    token_ids, logprobs = token_ids.repeat(width, axis=1), logprobs.repeat(width, axis=1)
    starts = np.cumsum([0, *map(len, written)]).tolist()
    for request, (start, end) in zip(requests, pairwise(starts), strict=True):
        for column, (token, logprob) in enumerate(request.scores, start=1):
            token_ids[start:end, column], logprobs[start:end, column] = token, logprob
    return LogprobsLists(token_ids, logprobs, np.ones(len(pairs), np.int32), starts)
