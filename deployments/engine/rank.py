"""One data-parallel rank's answers to the calls of `EngineService`."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client.core import Metric
from ray import cloudpickle
from vllm import envs
from vllm.config import KVEventsConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.metrics.stats import IterationStats

from cluster.config import Role
from cluster.messages import AdaptiveOutcome, Failover, ProfilerCall, RankLoad, Rejection
from cluster.routing.load import Load, room_of
from cluster.routing.prefixes import PrefixIndex, PromptKeys
from cluster.routing.remote_prefill import RemotePrefill
from cluster.services import UsageEntry
from cluster.stream import Deliver, Delta, GenerationRequest
from deployments.engine import metrics
from deployments.engine.autopilot import PilotedRank
from deployments.engine.cached_prefixes import CachedPrefixes
from deployments.engine.core import Core
from deployments.engine.kept_config import without_secrets
from deployments.engine.prefill_time import PrefillTime
from deployments.engine.trials import Trials
from deployments.engine.vllm_stats import VllmStats
from scheduler_plugin.client import read_status, reconfigure, release_prefill, take_steps
from scheduler_plugin.config import LiveConfig, SchedulerStatus
from scheduler_plugin.hints import Lane

_FRESH_METRICS_WAIT_S = 1


class Rank:
    status: SchedulerStatus
    """The scheduler status that the engine core last reported."""

    def __init__(
        self,
        core: Core,
        config: VllmConfig,
        log_stats: bool,
        role: Role = "both",
        prefill: RemotePrefill | None = None,
    ) -> None:
        self._load = Load()
        self.on_new_load: Callable[[RankLoad], None] = lambda _: None
        self._announced: RankLoad | None = None
        self.kv_cache_usage = 0.0
        self.autopilot = PilotedRank(partial(take_steps, core.client))
        self.prefill_time = PrefillTime()
        if prefill:
            prefill.while_away = self.autopilot.away
        self._core = core
        self._config = config
        self._role, self._prefill = role, prefill
        self.trials = Trials(prefill or core)
        self._prefixes = CachedPrefixes(_cache_capacity(config))
        (self._index,) = core.client.engine_ranks_managed
        self._vllm_stats = VllmStats(config, self._index, log_stats)
        self._adaptive = metrics.AdaptiveMetrics()
        self._failovers: Counter[str] = Counter()
        self._ubatch_steps: list[tuple[int, str, int]] = []
        self._graph_steps: dict[str, int] = {}
        self._counts_steps = True
        self._answered_at = time.monotonic()

    @property
    def is_idle(self) -> bool:
        """A request that is away at a prefill group counts, as do blocks yet to be read."""
        return self._core.is_idle and not self._has_work

    @property
    def is_busy(self) -> bool:
        """Whether it has a request that is not background work."""
        return bool(self._load.ordinary)

    @property
    def _has_work(self) -> bool:
        return bool(self._load.requests or self.status.held_for_transfer)

    async def generate(self, request: GenerationRequest, pool: str, deliver: Deliver) -> None:
        if request.failover:
            await self.record_usage([Failover(request.failover)])
        if request.keys:
            self._prefixes.add(request.keys)

        def receive(delta: Delta) -> None:
            if not share.is_prefilled:
                share.note_prefilled()
                self.autopilot.note_token(request.id)
            if request.lane is not Lane.NORMAL:
                self._adaptive.record_output(delta.output)
            elif prefill := delta.output.prefill_stats:
                self._prefixes.count(prefill)
            deliver(delta)

        timed = self.prefill_time.computing if self._role == "prefill" else self.autopilot.expecting
        with (
            self._load.add(pool, request.new_prompt_tokens, request.account, request.lane) as share,
            timed(request),
        ):
            await self.trials.generate(request, receive)

    def report_load(self) -> RankLoad:
        # An idle core sends no statistics, and a rank that looked full would get no more requests.
        usage = self.kv_cache_usage if self._has_work else 0
        load = self._load.report(room_of(self.status, usage, _kv_tokens(self._config)))
        return load._replace(missing_adapters=self._core.adapters.missing)

    def announce_load(self) -> None:
        if (load := self.report_load()) != self._announced:
            self._announced = load
            self.on_new_load(load)

    async def cached_prefixes(self, deliver: Callable[[PrefixIndex | PromptKeys], None]) -> None:
        await self._prefixes.follow(deliver)

    async def release_prefill(self, request_id: str) -> None:
        await release_prefill(self._core.client, request_id)

    async def pickled_config(self) -> bytes:
        return cloudpickle.dumps(self._config)

    async def config_to_keep(self) -> bytes:
        return without_secrets(self._config)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        await self._core.adapters.add(lora_request)
        return True

    async def reset_prefix_cache(
        self, of_running: bool = False, of_connector: bool = False
    ) -> bool:
        is_reset = await self._core.client.reset_prefix_cache_async(of_running, of_connector)
        if is_reset:
            self._prefixes.clear()
        return is_reset

    async def reset_encoder_cache(self) -> None:
        await self._core.client.reset_encoder_cache_async()

    async def profile(self, call: ProfilerCall) -> None:
        await self._core.client.profile_async(**vars(call))

    async def probe_forward(self) -> None:
        await self._core.client.check_health_generate_async(self._index)

    async def kv_event_source(self) -> KVEventsConfig | None:
        return next(iter(self._core.client.get_kv_event_sources().values()), None)

    async def read_status(self) -> SchedulerStatus:
        return self._remember(*await read_status(self._core.client))

    async def last_status(self) -> SchedulerStatus:
        return self.status

    async def reconfigure(self, config: LiveConfig, version: int) -> SchedulerStatus:
        # During a redeploy, the settings are those of the new engines, which may be larger.
        config = self.status.limits.within_ceiling(config)
        status = self._remember(*await reconfigure(self._core.client, config, version))
        # A rank that still showed its old slots would draw every request from those that do not.
        self.announce_load()
        return status

    async def read_counters(self) -> None:
        await self.read_status()
        if not self._counts_steps:
            return
        try:
            self._ubatch_steps, *_ = await self._core.client.collective_rpc_async("ubatch_steps")
            self._graph_steps, *_ = await self._core.client.collective_rpc_async("graph_steps")
        except Exception:
            # A user's own worker may lack the method. If the core died, `Core.run` reports it.
            self._counts_steps = False

    async def metrics(self) -> list[Metric]:
        with suppress(TimeoutError):  # During a long step, the scrape gets the last values.
            await asyncio.wait_for(self.read_counters(), _FRESH_METRICS_WAIT_S)
        self._vllm_stats.flush()
        return [
            *metrics.vllm_metrics(),
            *self._adaptive.registry.collect(),
            *metrics.scheduler_metrics(self.status, time.monotonic() - self._answered_at),
            *metrics.ubatch_metrics(self._ubatch_steps),
            metrics.graph_metric(self._graph_steps),
            metrics.failover_metric(self._failovers),
            *self._series_of_the_role(),
        ]

    async def record_usage(self, usage: list[UsageEntry]) -> None:
        for entry in usage:
            if isinstance(entry, IterationStats):
                self._vllm_stats.add_usage(entry)
            elif isinstance(entry, AdaptiveOutcome):
                self._adaptive.record(entry)
            elif isinstance(entry, Failover):
                self._failovers[entry.cause] += 1
            elif isinstance(entry, Rejection):
                self._vllm_stats.loggers.record_admission_rejection(entry.reason)

    def record_step(self, scheduler_stats: Any) -> None:
        self.kv_cache_usage = scheduler_stats.kv_cache_usage
        self._vllm_stats.add_step(scheduler_stats)

    async def log_throughput(self) -> None:
        while True:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            self._vllm_stats.loggers.log()

    def _series_of_the_role(self) -> list[Metric]:
        """A client's prompt counts where it decodes, so that no sum has it twice."""
        if self._role == "prefill":
            return [metrics.held_metric(self.status.held_for_transfer), *self.prefill_time.series()]
        return [
            metrics.cache_metric(self._prefixes.prompt_tokens),
            *self.autopilot.series(),
            *([metrics.prefills_metric(self._prefill.counts)] if self._prefill else []),
        ]

    def _remember(self, status: SchedulerStatus) -> SchedulerStatus:
        self.status = status
        self._answered_at = time.monotonic()
        return status


def _kv_tokens(config: VllmConfig) -> int:
    cache = config.cache_config
    return cache.kv_cache_size_tokens or (cache.num_gpu_blocks or 0) * cache.block_size


def _cache_capacity(config: VllmConfig) -> int:
    return _kv_tokens(config) if config.cache_config.enable_prefix_caching else 0
