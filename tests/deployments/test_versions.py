"""Which deployments a redeploy replaces, as Serve itself decides from what the builder gives it."""

import shutil
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args
from ray.serve._private.replica import ReplicaMetricsManager
from ray.serve._private.version import DeploymentVersion
from ray.serve.config import AutoscalingConfig

from deployments import builder, graph, versions
from deployments.patches import serve_autoscaling
from deployments.problems import Problems
from deployments.settings import load
from tests.deployments.settings.reading import checked_plan
from tests.support.models import tiny_dense, tiny_moe

ALL = {"Gateway", "AdaptiveCompute", "Controller", "Engine"}


@pytest.fixture(autouse=True)
def context(monkeypatch):
    """Ray's, as in the task that builds a Serve config's application."""
    context = SimpleNamespace(get_job_id=lambda: "01", runtime_env={})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(graph, "ray", SimpleNamespace(**vars(ray) | {"is_initialized": lambda: 1}))
    return context


def deployed(settings, serves_version, admin_key="key"):
    """The version that Serve's controller would hold for each deployment."""
    base = {"model": tiny_moe(), "device": "gpu", "groups": 2, "engine.data_parallel_size": 2}
    return versions_of([checked_plan(load(base | settings))], serves_version, admin_key)


def versions_of(plans, serves_version, admin_key="key"):
    found = {}
    for each in build_app(graph.bind(plans, admin_key), name="app").deployments:
        sent = get_deploy_args(
            each.name,
            each._replica_config,
            deployment_config=each._deployment_config,
            version=serves_version,
        )
        config = DeploymentConfig.from_proto_bytes(sent["deployment_config_proto_bytes"])
        found[each.name] = DeploymentVersion(config.version, config, each.ray_actor_options)
    return found


def replaced(before, after):
    return {name for name in ALL if before[name].requires_actor_restart(after[name])}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"gateway.max_requests": 7}, {"Gateway"}),
        ({"gateway.replicas": 2}, {"Gateway"}),
        ({"gateway.streams_per_replica": 7}, {"Gateway", "AdaptiveCompute"}),
        ({"engine.api_key": "secret"}, {"Gateway"}),
        ({"engine.max_num_queued_tokens": 9, "engine.stream_interval": 2}, {"Gateway"}),
        ({"engine.chat_template": "{{ messages }}"}, {"Gateway"}),
        ({"engine.default_chat_template_kwargs.thinking": True}, {"Gateway"}),
        ({"scheduler.max_num_seqs": 4}, {"Controller"}),
        ({"autopilot.itl_ms": 50}, {"Controller"}),
        ({"adaptive_compute.max_changed": 0.05}, {"Controller"}),
        ({"groups": 3}, {"Controller"}),
        ({"cluster.max_groups": 3}, set()),
        ({"cluster.routing": "least_loaded"}, {"Gateway", "AdaptiveCompute"}),
        ({"cluster.queue_depth": 3, "cluster.stall_timeout_s": 9}, set()),
        ({"cluster.drain_timeout_s": 9}, set()),
        ({"cluster.probe_slots": 1}, {"Engine"}),
        ({"engine.max_model_len": 64}, ALL),
        ({"engine.enable_lora": True, "engine.lora_modules": ["a=/a"]}, ALL),
        ({"device": "cpu"}, ALL),
    ],
    ids=lambda each: ",".join(sorted(each)),
)
def test_a_redeploy_replaces_only_the_deployments_that_need_the_change(change, expected):
    assert replaced(deployed({}, "before"), deployed(change, "after")) == expected


def with_models(changes, serves_version):
    """A change of None removes that model."""
    models = {
        "first": {"model": tiny_dense()},
        "a/moe": {"model": tiny_moe(), "engine.data_parallel_size": 2, "cluster.max_groups": 2},
    }
    for name, change in changes.items():
        models[name] = None if change is None else models.get(name, {}) | change
    args = {"device": "gpu", "gateway.max_replicas": 3, "cluster.upscale_delay_s": 7}
    args["models"] = {name: each for name, each in models.items() if each}
    plans = builder.review(args, problems := Problems(), is_elsewhere=True)
    problems.refuse()
    return versions_of(plans, serves_version)


@pytest.mark.parametrize(
    "change",
    [
        {"first": None},
        {"new": {"model": "/on/the/workers", "engine.reasoning_parser": "qwen3", "groups": 8}},
        {"first": {"groups": 0}},
        {"first": {"device": "cpu", "cluster.cpu_threads": 3}},
        {"first": {"engine.max_model_len": 64, "engine.served_model_name": "alias"}},
        {"first": {"engine.chat_template": "{{ messages }}", "prefill.groups": 1}},
        {
            "first": {
                "cluster": {"upscale_delay_s": 1, "downscale_delay_s": 1, "drain_timeout_s": 9}
            }
        },
    ],
    ids=str,
)
def test_a_change_of_one_model_replaces_neither_the_gateways_nor_another_model(change):
    before, after = with_models({}, "before"), with_models(change, "after")
    others = [name for name in before if "moe" in name]
    assert len(others) == 2
    assert not any(
        before[name].requires_actor_restart(after[name]) for name in [*others, "Gateway"]
    )
    assert not any(before[name].requires_actor_reconfigure(after[name]) for name in others)
    assert after["Gateway"].deployment_config.autoscaling_config.upscale_delay_s == 7


def test_a_change_of_one_model_replaces_its_own_engines():
    before, after = with_models({}, ""), with_models({"first": {"engine.seed": 1}}, "")
    assert before["Engine-first"].requires_actor_restart(after["Engine-first"])


def test_rays_dashboard_shows_no_secret_among_the_models():
    secrets = {"engine.hf_token": "secret", "engine.model_loader_extra_config.key": "secret"}
    shown = str(with_models({"first": secrets}, "")["Gateway"].deployment_config.user_config)
    assert "first" in shown and "secret" not in shown


def test_more_replicas_of_a_dense_model_leave_the_running_ones():
    before = deployed({"model": tiny_dense()}, "before")
    after = deployed({"model": tiny_dense(), "engine.data_parallel_size": 3}, "after")
    assert "Engine" not in replaced(before, after)


def test_another_admin_key_replaces_the_gateways():
    assert replaced(deployed({}, "before"), deployed({}, "after", "other")) == {"Gateway"}


def test_an_engine_that_failed_to_start_is_tried_again_and_one_that_runs_is_not_disturbed():
    before, after = deployed({}, "before")["Engine"], deployed({}, "after")["Engine"]
    assert before != after  # Serve keeps a failure for as long as these are equal.
    assert not before.requires_actor_reconfigure(after)


def test_the_applications_runtime_env_reaches_the_deployments_that_have_their_own(context):
    before = deployed({}, "before")
    context.runtime_env = {"env_vars": {"HF_HOME": "/models"}}
    after = deployed({}, "after")
    assert replaced(before, after) >= {"Gateway", "Engine"}
    for name in ("Gateway", "Engine"):
        variables = after[name].ray_actor_options["runtime_env"]["env_vars"]
        assert (variables["HF_HOME"], len(variables)) == ("/models", 2)


def test_a_change_of_our_code_changes_every_version(tmp_path, monkeypatch):
    (package := tmp_path / "ours").mkdir()
    shutil.copy(versions.__file__, package / "__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(versions, "_PACKAGES_IN_REPLICAS", ["ours"])
    monkeypatch.setattr(versions, "_hash_of_our_code", versions._hash_of_our_code.__wrapped__)
    before = deployed({}, "the same")
    (package / "new.py").write_text("FIXED = True")
    assert replaced(before, deployed({}, "the same")) == ALL


def test_a_rank_gets_every_option_that_its_engine_reads():
    options = {"engine.disable_log_stats": True, "engine.compilation_config.mode": 0}
    options |= {"engine.enable_lora": True, "engine.lora_modules": ["a=/a"], "engine.api_key": "k"}
    spec = checked_plan(load({"model": tiny_dense(), **options})).spec
    assert spec.options.keys() - spec.rank.options.keys() == {"api_key"}


def test_serve_still_needs_to_be_told_to_report_the_load_of_a_replica_that_becomes_autoscaled():
    started = []

    class Manager(ReplicaMetricsManager):
        _is_direct_ingress = False

        def start_metrics_pusher(self):
            started.append(True)

    manager = object.__new__(Manager)
    manager.set_autoscaling_config(AutoscalingConfig())
    assert not started
    serve_autoscaling._set_autoscaling_config(manager, AutoscalingConfig())
    assert started


def test_after_a_change_of_the_runtime_env_new_gateways_do_not_use_the_old_engines(context):
    """That is how weights that changed under the same path are loaded."""

    def hash_of_the_engines():
        plan = checked_plan(load({"model": tiny_dense()}))
        found = {
            each.name: each for each in build_app(graph.bind([plan], ""), name="a").deployments
        }
        assert (
            found["Gateway"].init_args[0].only_model.routing.config_hash
            == found["Engine"].init_args[1]
        )
        return found["Engine"].init_args[1]

    before = hash_of_the_engines()
    context.runtime_env = {"env_vars": {"WEIGHTS": "2"}}
    assert hash_of_the_engines() != before
