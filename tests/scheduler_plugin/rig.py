"""Drives vLLM's real schedulers as an engine core does, with no model behind them."""

import copy
import itertools
from collections import Counter, deque
from functools import cache

import torch
from vllm import SamplingParams
from vllm.config import (
    DeviceConfig,
    KVTransferConfig,
    LoRAConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from scheduler_plugin.boot import ProbeRoom
from scheduler_plugin.compose import live
from scheduler_plugin.config import SchedulerReconfigure
from scheduler_plugin.hints import with_hints
from scheduler_plugin.pacing import BEAT
from tests.scheduler_plugin.kv_contents import SAMPLED, KVContents
from tests.support.models import tiny_dense

BLOCK = 16
MAX_MODEL_LEN = 128


class Rig:
    """One scheduler. With an async base, each step's output comes back a step late."""

    def __init__(self, scheduler_cls, vllm_config, blocks=1000, window=None):
        vllm_config.cache_config.num_gpu_blocks = blocks
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
        layers = {"full": FullAttentionManager.layer_config(spec)}
        if window:
            layers["sliding"] = SlidingWindowManager.layer_config(spec, sliding_window=window)
        groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
        self.scheduler = scheduler_cls(
            vllm_config=vllm_config,
            kv_cache_config=KVCacheConfig(blocks, [], groups),
            structured_output_manager=StructuredOutputManager(vllm_config),
            block_size=BLOCK,
            collect_stats=True,
        )
        self.admitted = []
        self.generated = Counter()
        self.finished = []
        self.refused = {}
        self.last_output = {}
        self.preemptions = 0
        """As vLLM's metrics count them."""
        # What a connector loads, or a step drafts ahead of its output, is not followed.
        is_plain = not (vllm_config.kv_transfer_config or vllm_config.speculative_config)
        self._contents = KVContents(self.scheduler) if is_plain else None
        self._lag = int(bool(vllm_config.scheduler_config.async_scheduling))
        self._in_flight = deque()
        self._clock = itertools.count(1)
        init_none_hash(sha256)

    def add(
        self, name, prompt=4, tokens=50, *, priority=0, xargs=None, fill=None, adapter=0, **hints
    ):
        """Requests arrive a second apart. Those with the same `fill` share a prefix."""
        now = next(self._clock)
        extra_args = with_hints(xargs, **hints) if hints else xargs
        if isinstance(prompt, int):
            prompt = [now + 100 if fill is None else fill] * prompt
        request = Request(
            name,
            prompt,
            SamplingParams(max_tokens=tokens, ignore_eos=True, extra_args=extra_args),
            None,
            arrival_time=float(now),
            priority=priority,
            lora_request=LoRARequest("sql", adapter, f"/v{adapter}") if adapter else None,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self.scheduler.add_request(request)
        return request

    def branch(self, name, parent, at, suffix=5, **kwargs):
        """Add a request that has the first `at` tokens of `parent`, and then some of its own."""
        shared = self.scheduler.requests[parent].all_token_ids[:at]
        return self.add(name, [*shared, *[len(name) + 20] * suffix], parent=parent, **kwargs)

    def add_many(self, prefix, count, **kwargs):
        names = [f"{prefix}{i}" for i in range(count)]
        for name in names:
            self.add(name, **kwargs)
        return names

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def change(self, version=None, **fields):
        self.scheduler.reconfigure(SchedulerReconfigure(**fields), version)

    @property
    def status(self):
        return self.scheduler.live_status()

    @property
    def running(self):
        return [request.request_id for request in self.scheduler.running]

    def step(self, times=1):
        for _ in range(times):
            interval = self.scheduler.scheduler_config.prefill_schedule_interval
            output = self.scheduler.schedule(self.scheduler.current_step % interval != 0)
            if self._contents:
                self._contents.run(output)
            self.batch = self.running
            self.admitted += [new.req_id for new in output.scheduled_new_reqs]
            self._in_flight.append((output, self._run_model(output)))
            if len(self._in_flight) > self._lag:
                self._deliver(*self._in_flight.popleft())
        return output

    def run_until(self, done):
        for _ in range(10_000):
            if done():
                return
            self.step()
        raise AssertionError(f"stuck, with {list(self.scheduler.requests)} unfinished")

    def drain(self):
        self.run_until(lambda: not self.scheduler.requests)

    def _run_model(self, output):
        """One token for each request past its prompt. Drafts are rejected; KV loads complete."""
        requests = self.scheduler.requests
        names = list(output.num_scheduled_tokens)
        loads = output.kv_connector_metadata
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[
                [] if requests[name].is_prefill_chunk else [SAMPLED] for name in names
            ],
            kv_connector_output=KVConnectorOutput(finished_recving=loads) if loads else None,
        )

    def _deliver(self, output, model_output):
        for outputs in self.scheduler.update_from_output(output, model_output).values():
            if outputs.scheduler_stats:
                self.preemptions += outputs.scheduler_stats.num_preempted_reqs
            for update in outputs.outputs:
                self.last_output[update.request_id] = update
                if update.stop_reason:
                    self.refused[update.request_id] = update.stop_reason
                self.generated[update.request_id] += len(update.new_token_ids)
                if update.finished:
                    self.finished.append(update.request_id)
        if (drafts := self.scheduler.num_spec_tokens) and not self._lag:
            names = model_output.req_ids
            self.scheduler.update_draft_token_ids(
                DraftTokenIds(names, [[9] * drafts for _ in names])
            )


def stock_rig(blocks=1000, **settings):
    config = vllm_config(**settings)
    return Rig(config.scheduler_config.get_scheduler_cls(), config, blocks)


def live_rig(
    base=None, *, probe_slots=0, max_num_seqs=4, blocks=1000, window=None, pacing=None, **settings
):
    config = vllm_config(max_num_seqs=max_num_seqs + probe_slots, **settings)
    if pacing:
        config.scheduler_config.prefill_schedule_interval = BEAT
    base = base or config.scheduler_config.get_scheduler_cls()
    return Rig(live(base, ProbeRoom(slots=probe_slots, pacing=pacing)), config, blocks, window)


def vllm_config(
    drafts=0, remote_kv=False, additional_config=None, tally=False, max_loras=0, **settings
):
    """Set after validation, which on a CPU would switch async scheduling and drafts off."""
    config = copy.copy(_validated_config())
    config.cache_config = copy.copy(config.cache_config)
    config.additional_config = additional_config or {}
    config.observability_config = copy.copy(config.observability_config)
    config.observability_config.enable_logging_iteration_details = tally
    defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "async_scheduling": False}
    config.scheduler_config = SchedulerConfig(
        max_model_len=MAX_MODEL_LEN, is_encoder_decoder=False, **defaults | settings
    )
    if max_loras:
        config.lora_config = LoRAConfig(max_loras=max_loras)
    if drafts:
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
    if remote_kv:
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="RemoteKV", kv_connector_module_path=__name__, kv_role="kv_both"
        )
    return config


@cache
def _validated_config():
    model = ModelConfig(tiny_dense(), max_model_len=MAX_MODEL_LEN, skip_tokenizer_init=True)
    config = VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))
    config.cache_config.block_size = BLOCK
    config.cache_config.enable_prefix_caching = True
    config.cache_config.prefix_cache_retention_interval = None
    return config


class RemoteKV(KVConnectorBase_V1):
    """Loads the first block of every longer prompt, which puts all three queues to use."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._started = set()

    def may_load_async(self, request):
        return request.num_prompt_tokens > BLOCK

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        loads = self.may_load_async(request) and num_computed_tokens == 0
        return (BLOCK, True) if loads else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._started.add(request.request_id)

    def build_connector_meta(self, scheduler_output):
        started, self._started = self._started, set()
        return started

    def _on_a_worker(self, *args, **kwargs):
        raise AssertionError("the rig has no workers")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _on_a_worker
