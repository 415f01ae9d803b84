"""The Engine deployment: an actor for each rank on each of its nodes, from boot to drain."""

import argparse
import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import psutil
import ray
from huggingface_hub import is_offline_mode
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.executor import Executor

from cluster import autoscaling
from cluster.config import engine_kind
from cluster.services import EngineService
from cluster.transport import discovery
from cluster.transport.fleet import Fleet, Member
from cluster.transport.handle import Handle
from cluster.transport.rpc import Endpoint
from deployments.controller.adapters.service import AdapterStore, KnownModules
from deployments.controller.joining import join
from deployments.engine import boot, compile_cache, gang, lora
from deployments.engine.adapter_files import AdapterFiles
from deployments.engine.core import Core
from deployments.engine.dense_rank import dense_rank_of
from deployments.engine.drain import wait_until_drained
from deployments.engine.failed_start import naming_the_cause, not_repeating_a_wrong_setting
from deployments.engine.follower import Follower
from deployments.engine.prefill_groups import PrefillGroups, prepare_nixl
from deployments.engine.rank import Rank
from deployments.engine.rank_adapters import RankAdapters
from deployments.engine.rank_nodes import NodeLost, RankNodes
from deployments.engine.raylet_watch import exit_with_raylet
from deployments.engine.spec import RankLimits, RankSpec
from deployments.engine.watchdog import Stalled, watch_steps
from deployments.hub import repos
from deployments.hub.waiting import wait_for_files
from deployments.patches import child_main
from deployments.patches.coordinator import run_coordinator_on_a_thread
from deployments.patches.serve_autoscaling import report_load_once_autoscaled
from deployments.patches.worker_stderr import stderr_file
from deployments.replica import WrongSetting, preempt_as_usual, starting, stop_preempting
from deployments.settings import vllm_options
from deployments.versions import version_of

logger = logging.getLogger("ray.serve")

_PROGRESS_PERIOD_S = 15
_LOAD_PERIOD_S = 0.1
_SHUTDOWN_TIMEOUT_S = 5
_FLUSH_S = 0.05
_RETRY_S = 1

Started = TypeVar("Started")


class Engine:
    _core: Core | None = None
    _gang: Fleet[EngineService] | None = None
    _prefill: PrefillGroups | None = None
    _follower: Follower | None = None
    _adapter_files: AdapterFiles | None = None
    _is_stopping = False

    async def __init__(  # type: ignore[misc]
        self,
        spec: RankSpec,
        config_hash: str,
        *,
        controller: DeploymentHandle,
        limits: RankLimits,
        ranks: int,
        data_parallel_ranks: int,
        model: str,
    ) -> None:
        """`ranks` counts those of every role. It and `data_parallel_ranks` matter only at boot."""
        self._spec, self._limits = spec, limits
        exit_with_raylet()
        report_load_once_autoscaled()
        self._nodes = nodes = RankNodes() if spec.nnodes > 1 else None
        self._adapter_files = AdapterFiles()
        if nodes:
            nodes.also_serve(self._adapter_files)
        async with not_repeating_a_wrong_setting(version_of(spec, config_hash, ranks)):
            with starting():
                args = vllm_options.parse(spec.options)
                await asyncio.to_thread(_wait_for_model, args)
                # The ranks meet only now: once booted, they wait just minutes for a slow download.
                placement = await gang.find_placement(nodes)
                if nodes and placement.node_rank:
                    await self._follow(Follower(nodes), placement, ranks)
                    return
                dense_rank = await dense_rank_of(spec.nnodes) % data_parallel_ranks
                config, client = await self._boot(
                    placement, ranks, lambda config: self._start_core(config, dense_rank)
                )
                adapters = RankAdapters(client, self._adapter_files, nodes)
                known = await _known_modules(args, Handle(controller), model, config_hash)
                await _load_adapters(adapters, args, known)
        await gang.forget_arrival()
        stop_preempting()
        envs.enable_envs_cache()  # vLLM would read its variables anew for each step.

        self._core = Core(client, discovery.replica_id(), adapters)
        if routing := limits["prefill"]:
            self._prefill = PrefillGroups(self._core, routing, model)
        log_stats = not spec.options.get("disable_log_stats")
        self._rank = Rank(self._core, config, log_stats, spec.role, self._prefill)
        await self._rank.read_status()
        self._endpoint = Endpoint[EngineService](self._rank)
        self._endpoint.also_serve(self._rank.autopilot)
        self._endpoint.also_serve(self._rank.prefill_time)
        self._endpoint.also_serve(adapters)
        await self._endpoint.start(discovery.node_ip())
        self._member = Member(
            discovery.replica_id(),
            self._endpoint.address,
            placement.group,
            placement.rank,
            spec.group_size,
            config_hash,
            dense_rank,
            spec.role,
            model,
        )
        if spec.group_size > 1:
            self._gang = discovery.follow(serve.get_replica_context().deployment, placement.group)
        self._supervisor = asyncio.create_task(self._supervise(self._core))

        # Serve sends no traffic until this returns, so no request runs with old settings.
        await join(controller, engine_kind(spec.role), self._member)
        if nodes:
            nodes.announce_ready()
        logger.info("Rank %d of group %s is ready.", placement.rank, placement.group)

    async def reconfigure(self, limits: RankLimits) -> None:
        self._limits.update(limits)
        if self._prefill and limits["prefill"]:
            self._prefill.follow(limits["prefill"])

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {} if self._follower else discovery.metadata_of(self._member)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # Serve counts replicas, so a leader reports for its followers too.
        return autoscaling.report(0 if self._follower else self._demand() * self._spec.nnodes)

    def _demand(self) -> float:
        """How many ranks this one's work would fill. Background work counts for nothing."""
        if self._spec.role == "prefill":
            return autoscaling.prefill_demand(self._rank.is_busy)
        status = self._rank.status
        running = status.running - status.background_running
        return autoscaling.rank_demand(
            running,
            status.waiting - status.background_waiting,
            max_num_seqs=status.config.max_num_seqs,
            kv_cache_usage=self._rank.kv_cache_usage * running / max(1, status.running),
            queue_depth=self._limits["queue_depth"],
            is_thinking_less=self._rank.autopilot.hides_demand,
        )

    async def __del__(self) -> None:
        """Wait for our requests: they came over links, so Serve does not wait for them."""
        self._is_stopping = True
        if self._follower:
            await self._supervisor  # The leader needs these workers until it has drained.
        elif (core := self._core) is not None:
            await wait_until_drained(lambda: self._rank.is_idle, self._has_all_ranks)
            self._supervisor.cancel()
            self._endpoint.close()
            await asyncio.to_thread(core.client.shutdown, _SHUTDOWN_TIMEOUT_S)
            if self._nodes:  # Serve ends no replica of a gang until its followers have stopped too.
                self._nodes.close()
        _kill_children()
        if self._adapter_files:
            self._adapter_files.close()

    def _has_all_ranks(self) -> bool:
        gang = self._gang
        return gang is None or len(gang.linked) + len(gang.relinking) == self._spec.group_size

    async def _follow(self, follower: Follower, placement: gang.Placement, ranks: int) -> None:
        await self._boot(placement, ranks, follower.start)
        await gang.forget_arrival()

        async def supervise() -> None:
            cause = await follower.until_rank_ends()
            if not (self._is_stopping and isinstance(cause, NodeLost)):
                logger.error("Node %d failed; its group restarts. %s", placement.node_rank, cause)
                _exit()

        self._supervisor = asyncio.create_task(supervise())
        self._follower = follower
        logger.info("Node %d of group %s is ready.", placement.node_rank, placement.group)

    def _start_core(self, config: VllmConfig, dense_rank: int) -> tuple[VllmConfig, Any]:
        if self._spec.group_size == 1:
            boot.offset_event_ports(config, dense_rank)
        run_coordinator_on_a_thread()
        executor = Executor.get_class(config)
        with naming_the_cause(stderr_file()):
            return config, EngineCoreClient.make_async_mp_client(config, executor, True)

    async def _boot(
        self, placement: gang.Placement, ranks: int, launch: Callable[[VllmConfig], Started]
    ) -> Started:
        os.environ.setdefault("VLLM_HOST_IP", discovery.node_ip())
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        child_main.use_for_spawned_processes()
        if self._spec.role != "both":
            prepare_nixl(placement.rank)
        options = dict(placement.options)
        on_gpus = self._spec.device == "gpu"
        if on_gpus:
            options["device_ids"] = boot.device_ids([str(gpu) for gpu in ray.get_gpu_ids()])
            boot.choose_loading_threads(self._spec.gpus_per_replica)
        else:
            boot.choose_cpu_threads(self._spec, ranks)

        def start() -> Started:
            preempt_as_usual()
            if not on_gpus:
                return launch(checked_config())
            place_in_gang = placement.rank or placement.node_rank
            with compile_cache.reserved(options["device_ids"], place_in_gang):
                return launch(checked_config())

        def checked_config() -> VllmConfig:
            config = boot.engine_config(self._spec, options)
            boot.check_nodes(config, placement.nodes)
            return config

        model, began = self._spec.options["model"], time.monotonic()
        loading = asyncio.create_task(asyncio.to_thread(start))
        while not loading.done():
            logger.info(
                "Rank %d is loading %s (%.0f s).", placement.rank, model, time.monotonic() - began
            )
            await asyncio.wait([loading], timeout=_PROGRESS_PERIOD_S)
        return loading.result()

    async def _supervise(self, core: Core) -> None:
        self._rank.trials.announce_tenants_with(self._endpoint.publish)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(core.run(self._rank.record_step))
                tasks.create_task(watch_steps(self._rank.read_counters, self._limits))
                tasks.create_task(self._rank.log_throughput())
                tasks.create_task(self._publish_load())
                if self._nodes:
                    tasks.create_task(self._nodes.watch())
        except ExceptionGroup as failures:
            cause = failures.exceptions[0]
            logger.error("Rank %d failed; its group restarts. %s", self._member.rank, cause)
            # A request that kills a follower's worker shows here as the loss of that node.
            if failures.subgroup((EngineDeadError, Stalled, NodeLost)):
                self._endpoint.publish(self._rank.trials.crash_report())
                self._endpoint.close()
                await asyncio.sleep(_FLUSH_S)
            _exit()

    async def _publish_load(self) -> None:
        self._rank.on_new_load = self._endpoint.publish
        while True:
            await asyncio.sleep(_LOAD_PERIOD_S)
            self._rank.announce_load()


def _wait_for_model(args: argparse.Namespace) -> None:
    """A core that failed in its own download would take its group down, and use up a try."""
    wait_for_files(repos.of_an_engine(args), args.hf_token)
    if is_offline_mode():
        os.environ["HF_HUB_OFFLINE"] = "1"  # For the core and its workers.


async def _known_modules(
    args: argparse.Namespace, controller: Handle[AdapterStore], model: str, config_hash: str
) -> KnownModules:
    """This never gives up, as a failed constructor would have the rank load its model again."""
    while args.lora_modules and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        try:
            return await controller.call(AdapterStore.known_modules, model, config_hash)
        except RayError as error:
            logger.warning("Waiting for the Controller, to load lora_modules. %s", error)
            await asyncio.sleep(_RETRY_S)
    return KnownModules()


async def _load_adapters(
    adapters: RankAdapters, args: argparse.Namespace, known: KnownModules
) -> None:
    """A worker would load each on its first use, where a failure ends the core."""
    for adapter in lora.named_at_start(args):
        try:
            await adapters.load_at_start(adapter, known)
        except Exception as error:  # vLLM's client raises no finer class.
            _kill_children()
            kind = RuntimeError if isinstance(error, EngineDeadError) else WrongSetting
            raise kind(f"engine.lora_modules: {adapter.lora_name}: {error}") from None


def _exit() -> NoReturn:
    """Exit at once: the links close, so streams fail over, and Serve replaces the gang.

    A failing health check would take three rounds, each with a traceback.
    """
    _kill_children()
    os._exit(1)


def _kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
