"""What the builder refuses, and what it asks Serve for. Nothing here starts Ray."""

import json
import re
import shutil
import socket
import subprocess
import sys

import pytest
from ray.serve._private.build_app import build_app

from deployments import builder, graph
from deployments.builder import build
from deployments.local import machine
from deployments.problems import Problems, SettingsError
from deployments.settings import load
from tests.deployments.settings.reading import checked_plan
from tests.support.models import tiny_dense, tiny_moe
from tests.support.server import SERVE_RUN, THINKING_TEMPLATE, free_port, server_environment

EXPERT_PARALLEL = {"engine.data_parallel_size": "2", "engine.enable_expert_parallel": "true"}
TWO_NODES = {"engine.tensor_parallel_size": "2", "engine.nnodes": "2"}


@pytest.fixture(autouse=True)
def _local_start(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def deployments_of(args):
    plan = checked_plan(load(args))
    built = build_app(graph.bind([plan], "key"), name="app")
    return {deployment.name: deployment for deployment in built.deployments}


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (tiny_dense, EXPERT_PARALLEL, "enable_expert_parallel needs experts"),
        (tiny_dense, {"engine.api_key": ""}, "api_key is blank"),
        (tiny_dense, {"engine.api_key": []}, "api_key is blank"),
        (tiny_moe, {"engine.ubatch_size": "2"}, "ubatch_size=2 could never split"),
        (tiny_moe, {**EXPERT_PARALLEL, "engine.ubatch_size": 3, "engine.enable_dbo": True}, "dbo"),
        (tiny_moe, {"device": "gpu", **EXPERT_PARALLEL}, "data_parallel_size=2 needs 2 GPUs"),
        (tiny_dense, {"groups": "900"}, "groups=900 needs at least .* GiB of free memory"),
        (tiny_dense, {"prefill.groups": "900"}, "prefill.groups=900 needs at least .* free memory"),
        (tiny_dense, {"device": "gpu", "prefill.groups": 2}, "prefill.groups=2 needs 3 GPUs"),
        (
            tiny_dense,
            {"prefill": {"groups": 1, "engine": {"max_num_seqs": 8, "max_num_batched_tokens": 4}}},
            "In the prefill groups: .*max_num_batched_tokens",
        ),
        (tiny_dense, {"engine.max_model_len": "99999"}, "max_model_len"),
        (tiny_dense, {"engine.max_num_seqs": "-4"}, "max_num_seqs"),
        (tiny_dense, {"engine.max_num_seqs": 8, "scheduler.max_num_seqs": 9}, "ceiling of 8"),
        (tiny_dense, {"scheduler.policy": "lottery"}, "scheduler.policy='lottery'"),
        (tiny_dense, {"engine.data_parallel_rank": "1"}, "data_parallel_rank is not supported"),
        (tiny_dense, {"engine.nnodes": "0"}, "nnodes=0: must be at least 1"),
        (tiny_dense, {"engine.nnodes": "2"}, "nnodes=2 must divide the 1 worker"),
        (tiny_moe, {**TWO_NODES, **EXPERT_PARALLEL}, "nnodes=2 does not combine with engine.data"),
        (tiny_dense, {**TWO_NODES, "engine.node_rank": 1}, "node_rank is not supported"),
        (tiny_dense, {**TWO_NODES, "engine.master_port": 1}, "Drop engine.master_port"),
        (tiny_dense, {**TWO_NODES, "engine.distributed_executor_backend": "ray"}, "mp executor"),
        (tiny_moe, {"engine.pp": 2, "engine.enable_dbo": True}, "microbatches in a pipeline"),
        (tiny_dense, {"engine.data_parallel_size": "0"}, "data_parallel_size=0"),
        (tiny_dense, {"adaptive_compute.method": "no.such:Rule"}, "adaptive_compute.method"),
        (
            tiny_dense,
            {"adaptive_compute.enabled": True, "engine.logprobs_mode": "raw_logits"},
            "logprobs_mode=raw_logits",
        ),
        (tiny_dense, {"engine.reasoning_parser": "no_such_parser"}, "no_such_parser"),
        (lambda: "/no/such/folder", {}, "model='/no/such/folder'"),
        (lambda: "not a name", {}, "model='not a name' does not exist"),
    ],
)
def test_an_impossible_start_is_refused_by_name(model, args, message):
    if args.get("device") == "gpu" and machine.gpu_count():
        pytest.skip("This machine has GPUs.")
    with pytest.raises(SettingsError, match=message):
        build({"model": model(), "engine.port": free_port(), **args})


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (
            (2, 2),
            r"never sleep need 8.\d GiB of memory \(m0 4.\d, m1 4.\d\), and this machine has 7.0",
        ),
        ((3, 0), r"models.m1 could never wake. It needs 2.\d GiB of memory, the models that never"),
        ((2, 0, 0, 0), None),
    ],
)
def test_a_local_start_counts_the_models_together_and_those_that_sleep_one_by_one(
    monkeypatch, groups, message
):
    """A rank of the tiny model counts for little more than its processes' 2 GiB."""
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 7 * 2**30)
    args = {"model": tiny_dense(), "device": "cpu", "engine.port": free_port()}
    args["engine.kv_cache_memory_bytes"] = 2**24
    args["models"] = {f"m{index}": {"groups": count} for index, count in enumerate(groups)}
    builder.review(args, problems := Problems())
    assert [bool(re.search(message, each)) for each in problems.found] == [True] * bool(message)


BAD_OPTIONS = {
    "engine.no_such_option": "1",
    "engine.seed": "many",
    "engine.max_num_seqs": "0",
    "engine.enable_expert_parallel": "true",
}
BAD_STARTING_VALUES = {"scheduler.max_num_seqs": "99999", "scheduler.policy": "lottery"}


@pytest.mark.parametrize(
    "more", [BAD_OPTIONS, {"engine.quantization": "nope"}, BAD_STARTING_VALUES]
)
def test_a_refusal_lists_the_problems_that_every_stage_finds(more):
    args = {
        "grups": "2",
        "adaptive_compute.threshold": "7",
        "adaptive_compute.method": "no.such:Rule",
        "engine.headless": "true",
        **more,
    }
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingsError) as refusal:
        build(args | {"model": tiny_dense(), "engine.port": taken.getsockname()[1]})
    named = [name.removeprefix("engine.") for name in [*args, "port"]]
    problems = refusal.value.problems
    assert [name for name in named if name not in " ".join(problems)] == []
    assert len(problems) == len(named)
    assert str(refusal.value).splitlines()[1:] == [f"  - {problem}" for problem in problems]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({**EXPERT_PARALLEL, "engine.data_parallel_size": "two", "engine.ubatch_size": 2}, "'two'"),
        ({"model": "/no/such/folder", "adaptive_compute.enabled": True}, "no such folder"),
        ({"engine.ubatch_size": 2}, "could never split"),
        ({"engine.max_num_batched_tokens": 0}, "max_num_batched_tokens=0"),
        ({"engine.chat_template": "/no/such.jinja"}, "/no/such.jinja"),
        ({"engine.enable_auto_tool_choice": True, "engine.tool_call_parser": "nope"}, "nope"),
    ],
)
def test_one_mistake_is_one_problem(args, message):
    with pytest.raises(SettingsError, match=message) as refusal:
        build({"model": tiny_moe(), "engine.port": free_port(), **args})
    assert len(refusal.value.problems) == 1


def test_other_versions_of_ray_and_vllm_are_refused(monkeypatch):
    monkeypatch.setattr("ubatch.pins.version", {"ray": "2.60.1", "vllm": "0.36.0"}.get)
    with pytest.raises(
        SettingsError, match=r"2.60.1 is installed.*ray==2.61.0.*\n.*0.36.0 is inst"
    ):
        build({"model": tiny_dense()})


def test_a_reasoning_parser_may_come_from_a_plugin(tmp_path):
    from deployments.engine.boot import engine_config

    (plugin := tmp_path / "mine.py").write_text(
        "from vllm.reasoning import ReasoningParserManager as parsers\n"
        "parsers.register_module('mine', module=parsers.get_reasoning_parser('deepseek_r1'))\n"
    )
    engine = {"reasoning_parser": "mine", "reasoning_parser_plugin": str(plugin)}
    plan = checked_plan(load({"model": tiny_dense(), "engine": engine}))
    assert engine_config(plan.spec.rank, {}).reasoning_config.natural_reasoning_end_token_ids


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SettingsError, match=f"port {port}.*in use.*engine.port"):
            build({"model": tiny_dense(), "engine.port": port})


@pytest.mark.parametrize(
    ("command", "owns_serve"),
    [
        ("/venv/bin/serve run deployments:app groups=2", True),
        ("/venv/bin/serve run --route-prefix /llm deployments:app", False),
        ("/venv/bin/serve build deployments:app", False),
        ("/venv/bin/serve run my_module:app", False),
        ("my_program.py", False),
    ],
)
def test_only_a_plain_serve_run_may_go_without_the_proxy(monkeypatch, command, owns_serve):
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(builder, "build", lambda _, owns_serve: owns_serve)
    assert builder.build_or_exit({}) is owns_serve


def test_serve_run_prints_a_refusal_without_a_traceback(tmp_path):
    command = [*SERVE_RUN, "deployments:app", "grups=2"]
    run = subprocess.run(command, env=server_environment(tmp_path), capture_output=True, text=True)
    assert run.returncode == 1
    assert "thinkserve: grups is not a setting" in run.stderr
    assert "Traceback" not in run.stderr


def test_on_a_cluster_each_rank_asks_for_its_gpus_and_each_group_is_a_gang():
    sizes = {"engine.tensor_parallel_size": 2, "engine.pipeline_parallel_size": 2, "groups": 3}
    found = deployments_of({"model": tiny_moe(), "device": "gpu", **EXPERT_PARALLEL, **sizes})
    assert found.keys() == {"Gateway", "AdaptiveCompute", "Controller", "Engine"}
    engine = found["Engine"]
    assert (engine.num_replicas, engine.ray_actor_options["num_gpus"]) == (6, 4)
    assert engine._deployment_config.gang_scheduling_config.gang_size == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"engine.max_num_seqs": 8, "scheduler.max_num_seqs": 9}, "ceiling of 8"),
        ({"scheduler.policy": "lottery"}, "scheduler.policy='lottery'"),
        ({"engine.max_model_len": 64, "scheduler.long_prefill_token_threshold": 65}, "above"),
    ],
)
def test_on_a_cluster_a_scheduler_value_is_refused_if_the_options_rule_it_out(
    monkeypatch, args, message
):
    monkeypatch.setattr(machine, "is_local_start", lambda: False)
    unchecked = {"scheduler.max_num_seqs": 5000, "scheduler.max_num_batched_tokens": 10**6}
    build({"model": tiny_dense(), **unchecked})
    with pytest.raises(SettingsError, match=message):
        build({"model": tiny_dense(), **args})


def test_a_rank_across_nodes_is_a_gang_with_an_equal_share_of_its_gpus_on_each():
    sizes = {"engine.pipeline_parallel_size": 2, "groups": 3, "cluster.max_groups": 4}
    args = {"model": tiny_dense(), "device": "gpu", **TWO_NODES, **sizes}
    engine = deployments_of(args)["Engine"]
    config = engine._deployment_config
    gang, scaling = config.gang_scheduling_config, config.autoscaling_config
    assert (gang.gang_size, gang.gang_placement_strategy) == (2, "SPREAD")
    assert engine.ray_actor_options["num_gpus"] == 2
    assert (scaling.min_replicas, scaling.max_replicas) == (6, 8)


def test_on_a_cluster_a_rank_of_sixteen_gpus_must_say_how_many_nodes_it_spans(monkeypatch):
    monkeypatch.setattr(machine, "is_local_start", lambda: False)
    args = {"model": tiny_dense(), "device": "gpu", "engine.tensor_parallel_size": 16}
    with pytest.raises(SettingsError, match=r"needs 16 GPUs.* Set engine.nnodes=2"):
        build(args)
    for nnodes in (1, 2):
        build(args | {"engine.nnodes": nnodes})


def test_a_dense_model_runs_as_independent_replicas():
    found = deployments_of({"model": tiny_dense(), "engine.data_parallel_size": 2, "groups": 2})
    assert found["Engine"].num_replicas == 4
    assert found["Engine"]._deployment_config.gang_scheduling_config is None


def test_each_deployment_scales_within_its_own_bounds():
    limits = {"cluster.max_groups": 3, "gateway.max_replicas": 5}
    found = deployments_of({"model": tiny_moe(), **EXPERT_PARALLEL, **limits})
    bounds = {
        name: (scaling.min_replicas, scaling.max_replicas)
        for name, deployment in found.items()
        if (scaling := deployment._deployment_config.autoscaling_config)
    }
    assert bounds == {"Engine": (2, 6), "Gateway": (1, 5), "AdaptiveCompute": (1, 5)}


@pytest.mark.parametrize(("delay_s", "window_s"), [(0, 3), (12, 12), (600, 30)])
def test_load_is_averaged_over_no_longer_than_the_delay_to_scale_up(delay_s, window_s):
    args = {"model": tiny_dense(), "cluster.max_groups": 2, "cluster.upscale_delay_s": delay_s}
    scaling = deployments_of(args)["Engine"]._deployment_config.autoscaling_config
    assert scaling.metrics_interval_s < scaling.look_back_period_s == window_s


@pytest.mark.parametrize(("enabled", "parser"), [(True, "qwen3"), (False, "")])
def test_a_thinking_model_gets_its_markers_but_a_parser_only_with_the_loop_on(
    tmp_path, enabled, parser
):
    from deployments.engine.boot import engine_config

    model = shutil.copytree(tiny_dense(), tmp_path / "thinker")
    (model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    plan = checked_plan(load({"model": str(model), "adaptive_compute.enabled": enabled}), True)
    config = engine_config(plan.spec.rank, {})
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    end = [token["id"] for token in added if token["content"] == "</think>"]
    assert config.reasoning_config.natural_reasoning_end_token_ids == end
    assert config.structured_outputs_config.reasoning_parser == parser


def test_a_change_to_the_prefill_groups_replaces_only_them():
    args = {"model": str(tiny_moe()), **EXPERT_PARALLEL, "prefill.groups": 1}
    change = {"groups": 3, "max_groups": 5, "min_tokens": 9, "engine": {"max_num_seqs": 4}}
    changed = args | {f"prefill.{name}": value for name, value in change.items()}
    before, after = deployments_of(args), deployments_of(changed)
    old, new = (
        {(name, each._deployment_config._own_version) for name, each in built.items()}
        for built in (before, after)
    )
    replaced = {name for name, _ in new - old}
    assert replaced == {"PrefillEngine", "Controller"}
    retries = after["PrefillEngine"]._deployment_config.max_constructor_retry_count
    assert retries == 3 * after["Engine"]._deployment_config.max_constructor_retry_count
    # CPU engines share the cores among this many.
    assert after["Engine"].init_kwargs["ranks"] == after["PrefillEngine"].init_kwargs["ranks"] == 8


def test_prefill_groups_need_nixl(monkeypatch):
    monkeypatch.setattr("deployments.local.preflight.is_nixl_available", lambda: False)
    with pytest.raises(SettingsError, match=r"needs NIXL.*pip install '\.\[nixl\]'"):
        build({"model": str(tiny_dense()), "prefill.groups": 1})


def test_cpu_engines_share_the_cores_with_other_cpu_models_that_never_sleep():
    models = {"a": {"groups": 2}, "asleep": {"groups": 0}, "gpu": {"device": "gpu"}}
    args = {"model": tiny_dense(), "device": "cpu", "models": models}
    plans = builder.review(args, Problems(), is_elsewhere=True)
    built = {each.name: each for each in build_app(graph.bind(plans, ""), name="a").deployments}
    assert [built[f"Engine-{name}"].init_kwargs["ranks"] for name in ("a", "asleep")] == [2, 3]
