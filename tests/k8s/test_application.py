"""The CRD sees `serveConfigV2` as a string. Here it goes through Ray's schema and our builder."""

from copy import deepcopy

import pytest

from tests.deployments.settings.reading import checked_plan
from tests.k8s.manifests import Overlay

GPU = "nvidia.com/gpu"

# model, GPUs, microbatches
PROMISED = {
    "cpu": ("ibm-granite/granite-3.1-1b-a400m-instruct", 0, 2),
    "one-gpu": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", 1, 0),
    "tenants": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", 1, 0),
    "tensor-parallel": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", 4, 0),
    "expert-parallel": ("deepseek-ai/DeepSeek-R1", 16, 2),
    "prefill-groups": ("deepseek-ai/DeepSeek-R1", 24, 2),
    "several-models": ("Qwen/Qwen3-30B-A3B and Qwen/Qwen3-8B", 1, 0),
}


def planned(overlay):
    """The builder's plans on a head that cannot read the models, so that nothing is downloaded."""
    plans = []
    for name, settings in overlay.models.items():
        engine = {"reasoning_parser": "deepseek_r1"} | settings.engine  # Or it reads the tokenizer.
        changes = {"model": "/models/only-on-the-workers", "engine": engine}
        plans.append(checked_plan(settings.model_copy(update=changes), name=name))
    return plans


def reservations(overlay):
    """For each deployment, its most replicas and what each asks Ray for.

    A model that sleeps counts for none, as the autoscaler adds its pods.
    """
    from ray.serve._private.build_app import build_app

    from deployments.graph import bind

    built = build_app(bind(planned(overlay), ""), name="thinkserve")
    found = {}
    for deployment in built.deployments:
        scaling = deployment._deployment_config.autoscaling_config
        most = scaling.max_replicas if scaling else deployment.num_replicas
        most = 0 if scaling and scaling.min_replicas == 0 else most
        found[deployment.name] = most, deployment.ray_actor_options
    return found


def test_ray_accepts_the_serve_config_and_ignores_none_of_it(overlay):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    parsed = ServeDeploySchema.model_validate(overlay.serve_config)
    assert set(overlay.serve_config) <= set(ServeDeploySchema.model_fields)
    (given,), (application,) = overlay.serve_config["applications"], parsed.applications
    assert set(given) <= set(type(application).model_fields)
    assert callable(import_attr(application.import_path))


def test_no_setting_depends_on_the_machine_that_runs_the_builder(overlay):
    for settings in overlay.models.values():
        assert settings.model is not None
        assert settings.device == ("gpu" if overlay.workers.limit(GPU) else "cpu")


@pytest.mark.parametrize("name", PROMISED)
def test_the_overlay_serves_what_the_manual_says(name):
    overlay = Overlay(name)
    plans, models = planned(overlay), " and ".join(it.model for it in overlay.models.values())
    assert (models, sum(plan.gpus for plan in plans), plans[0].args.ubatch_size) == PROMISED[name]


def test_the_engines_fill_the_workers_gpus_with_each_rank_in_one_pod(overlay):
    asked = [(most, each.get("num_gpus", 0)) for most, each in reservations(overlay).values()]
    per_pod = overlay.workers.limit(GPU)
    assert sum(ranks * per_rank for ranks, per_rank in asked) == overlay.workers.count * per_pod
    assert all(per_pod % per_rank == 0 for _, per_rank in asked if per_rank)


def test_the_workers_have_the_cpus_that_the_deployments_reserve(overlay):
    reserved = sum(most * each["num_cpus"] for most, each in reservations(overlay).values())
    assert 0 < reserved <= overlay.workers.count * overlay.workers.limit("cpu")


@pytest.mark.parametrize("name", ["expert-parallel", "prefill-groups"])
def test_deepep_and_nixl_span_nodes_over_rdma(name):
    overlay = Overlay(name)
    workers, (plan,) = overlay.workers, planned(overlay)
    assert plan.args.all2all_backend.startswith("deepep_")
    assert plan.spec.group_size > workers.limit(GPU) == 8
    assert workers.limit("rdma/ib") == 1
    assert "IPC_LOCK" in workers.container["securityContext"]["capabilities"]["add"]
    assert workers.environment["NVSHMEM_IB_ENABLE_IBGDA"] == "1"


def test_rays_autoscaler_may_add_the_pods_of_eight_groups(overlay):
    from ray.autoscaler._private.kuberay import autoscaling_config

    if not overlay.workers.limit(GPU):
        return
    assert overlay.cluster["enableInTreeAutoscaling"]
    cluster = {"metadata": {"name": "thinkserve", "namespace": "any"}, "spec": overlay.cluster}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(deepcopy(cluster))
    pods = config["available_node_types"]["engines"]
    gpus = pods["max_workers"] * pods["resources"]["GPU"]
    specs = [each.spec for plan in planned(overlay) for each in plan.roles]
    assert gpus >= 8 * sum(spec.group_size * spec.gpus_per_rank for spec in specs)
    assert pods["min_workers"] == overlay.workers.count
