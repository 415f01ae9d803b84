"""vLLM's own OpenAI app, over an EnginePool."""

import argparse
from functools import partial
from types import SimpleNamespace

from fastapi import FastAPI
from prometheus_fastapi_instrumentator.middleware import (
    PrometheusInstrumentatorMiddleware as VllmsHttpSeries,
)
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.platforms import current_platform
from vllm.renderers import BaseRenderer, ChatParams, renderer_from_config
from vllm.renderers.chat_utils import load_chat_template

from cluster.stream import TokenSource
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.startup import obstacles
from deployments.engine.spec import READ_ONLY_BY_A_GATEWAY
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.availability import Availability, Waking
from deployments.gateway.config import GatewaySettings
from deployments.gateway.early_exit.counted import Counted
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.openai import failures, large_replies, thinking_parser
from deployments.gateway.openai.every_rank import EveryRank
from deployments.gateway.openai.extensions import Extensions
from deployments.gateway.openai.front_end import FrontEnd
from deployments.gateway.openai.logprob_chunks import ShortChunksCollector
from deployments.gateway.openai.pacing import ChunkBudget
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.openai.voting import Voting
from deployments.gateway.spec import ModelSpec
from deployments.gateway.threads import SharedThread
from deployments.patches import (
    async_llm,
    decode_seed,
    error_messages,
    logprob_storage,
    media_names,
    parser_globals,
    parser_history,
    platform_checks,
    tokenizer_copies,
)

_TASKS = ("generate",)
_builds = SharedThread("model-builds")
"""A build takes seconds, and other models' streams must go on."""


async def build_openai_app(
    args: argparse.Namespace,
    spec: ModelSpec,
    config: VllmConfig,
    limits: GatewaySettings,
    source: TokenSource,
    ranks: AllRanks,
    engines: Availability,
    usage: UsageReporter,
    chunks: ChunkBudget,
) -> FastAPI:
    init_parser_plugin(args)
    parser_globals.keep_harmony_parsers_apart()
    parser_history.read_only_new_tokens()
    decode_seed.shorten_decode_seeds()
    error_messages.shorten_messages()
    logprob_storage.store_compactly()
    tokenizer_copies.share_vocabularies()
    pool = ranks.decode
    _adapt_to_gateway(config, args, limits)

    renderer = await _builds.run("", partial(_warm_renderer, config, args))
    model = _served_model(config, args, pool.config_hash)
    loop = LiveLoop(AdaptiveSettings(), model)  # The Controller sends the real settings.
    source = Counted(Waking(source, engines) if spec.may_sleep else source, loop)
    core = EveryRank(source, config.model_config.served_model_name, ranks, limits)
    voting = Voting(source, config)
    is_only_gateway = not limits.may_be_several
    front_end = FrontEnd(
        config,
        renderer,
        core,
        pool,
        usage,
        chunks,
        args.enable_log_requests,
        is_only_gateway,
        voting,
        engines,
    )
    async_llm.collect_outputs_with(ShortChunksCollector)
    media_names.make_unique(front_end.renderer)
    app = await _builds.run("", partial(_build_app, args, config.model_config))
    await init_app_state(front_end, app.state, args, _TASKS)
    parser_globals.count_by_requested_model()
    failures.install(app)
    thinking_parser.install(app.state, config, spec.starts_with_early_exit)
    large_replies.build_in_a_thread(app.state)
    app.middleware_stack = None  # Built already. Starlette builds it again on first use.

    app.state.live_loop = loop
    Extensions(
        loop.options_for, loop.options_for_an_adapter, loop.settings_of, usage, loop.record
    ).install(app.state)
    large_replies.serialise_in_a_thread(app.state)
    return app


def build_app_with_no_model(args: argparse.Namespace) -> FastAPI:
    """For the routes and the middleware that a server with several models has only once."""
    app = _build_app(args, None)
    app.state.log_stats = False
    app.state.enable_server_load_tracking = args.enable_server_load_tracking
    app.middleware_stack = None
    return app


def _warm_renderer(config: VllmConfig, args: argparse.Namespace) -> BaseRenderer:
    renderer = renderer_from_config(config)
    renderer.warmup(ChatParams(chat_template=load_chat_template(args.chat_template)))
    return renderer


def _build_app(args: argparse.Namespace, model: ModelConfig | None) -> FastAPI:
    app = build_app(args, _TASKS, model)
    app.root_path = ""  # `http/mounting.py` applies it, ahead of the route check.
    # `http/reporting/` keeps the HTTP series, as it also sees what is refused before this app.
    app.user_middleware = [m for m in app.user_middleware if m.cls is not VllmsHttpSeries]
    app.state.server = SimpleNamespace(should_exit=False)
    return app


def _served_model(config: VllmConfig, args: argparse.Namespace, config_hash: str) -> ServedModel:
    model, reasoning = config.model_config, config.reasoning_config
    conflict = obstacles.conflicting_option(
        model.logprobs_mode, model.return_sampling_mask, config.aux_output_config.enabled
    )
    name = f"{args.model} {model.hf_text_config.model_type}"
    return ServedModel(name, reasoning is not None and reasoning.enabled, config_hash, conflict)


def _adapt_to_gateway(
    config: VllmConfig, args: argparse.Namespace, limits: GatewaySettings
) -> None:
    """`config` is one rank's. The Gateway serves all ranks, perhaps from a node with no GPU."""
    parallel = config.parallel_config
    parallel.data_parallel_external_lb = False
    parallel.data_parallel_size = parallel.data_parallel_size_local = args.data_parallel_size
    config.scheduler_config.max_num_queued_reqs = limits.max_requests
    for option, part in READ_ONLY_BY_A_GATEWAY.items():
        setattr(getattr(config, part), option, getattr(args, option))
    # vLLM copies this while it builds the config. Without it, reasoning goes unparsed.
    args.structured_outputs_config = config.structured_outputs_config
    if current_platform.is_cpu() and config.device_config.device_type != "cpu":
        platform_checks.skip_platform_checks()
