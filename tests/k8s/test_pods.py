"""What the pods need in order to start, stay up, keep their keys and stop cleanly."""

import json
import os
from pathlib import Path

from ray.serve.schema import ServeDeploySchema

from deployments.gateway import admin_key
from deployments.gateway.config import GatewaySettings
from tests.k8s.manifests import K8S, render
from thinkserve.bench.speed.contenders import CONTENDERS
from thinkserve.bench.speed.serve_config import config_for

GPU = "nvidia.com/gpu"


def test_the_head_offers_ray_nothing_to_place_engines_on(overlay):
    assert overlay.head.limit(GPU) == 0
    assert overlay.head.start_params == {"num-cpus": "0", "num-gpus": "0"}


def test_only_pods_that_asked_for_gpus_see_any(overlay):
    for pods in overlay.pods:
        hidden = pods.environment.get("NVIDIA_VISIBLE_DEVICES") == "void"
        assert hidden == (pods.limit(GPU) == 0)


def test_kuberay_will_not_clamp_the_number_of_workers(overlay):
    (workers,) = overlay.cluster["workerGroupSpecs"]
    assert workers["minReplicas"] <= workers["replicas"] <= workers["maxReplicas"]


def test_ray_needs_a_token(overlay):
    assert overlay.cluster["authOptions"] == {"mode": "token"}


def test_keys_come_from_secrets_and_no_pod_starts_without_them(overlay):
    for pods in overlay.pods:
        for name in (admin_key.VARIABLE, "VLLM_API_KEY"):
            assert not pods.environment[name]["secretKeyRef"].get("optional")
        assert pods.environment["HF_TOKEN"]["secretKeyRef"]["optional"]
    assert not any({"api_key", "hf_token"} & each.engine.keys() for each in overlay.models.values())
    assert render(overlay.folder, "Secret") == []


def test_a_tenants_file_is_on_every_pod_and_follows_its_secret(overlay):
    named = overlay.settings.gateway.tenants_file
    assert named or overlay.folder != "overlays/tenants"
    for pods in overlay.pods if named else []:
        mounts = {Path(mount["mountPath"]): mount for mount in pods.container["volumeMounts"]}
        mount = mounts[Path(named).parent]
        assert not {"subPath", "subPathExpr"} & mount.keys()  # The kubelet never updates those.
        (volume,) = [each for each in pods.spec["volumes"] if each["name"] == mount["name"]]
        assert [item["path"] for item in volume["secret"]["items"]] == [Path(named).name]
        assert not volume["secret"].get("optional")


def test_downloads_land_on_a_volume_that_every_worker_can_mount(overlay):
    workers = overlay.workers
    mounts = {mount["mountPath"]: mount["name"] for mount in workers.container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in workers.spec["volumes"]}
    claim = volumes[mounts[workers.environment["HF_HOME"]]].get("persistentVolumeClaim")

    claims = render(overlay.folder, "PersistentVolumeClaim")
    assert [c["metadata"]["name"] for c in claims] == ([claim["claimName"]] if claim else [])
    most = overlay.cluster["workerGroupSpecs"][0]["maxReplicas"]
    if claim and (most > 1 or overlay.service["spec"]["upgradeStrategy"]["type"] != "None"):
        assert claims[0]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_no_probe_that_kills_a_pod_waits_for_the_model(overlay):
    from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT

    ray_itself = {"path": "/api/healthz", "port": DEFAULT_DASHBOARD_AGENT_LISTEN_PORT}
    for pods in overlay.pods:
        assert pods.container["startupProbe"]["httpGet"] == ray_itself
        assert pods.container["livenessProbe"]["httpGet"] == ray_itself
    assert overlay.head.container["readinessProbe"]["httpGet"] == ray_itself


def test_the_variables_that_pods_set_are_ones_that_ray_and_vllm_read(overlay):
    from ray import _raylet
    from ray._private import log_monitor, ray_constants
    from ray.dashboard import consts
    from ray.dashboard.modules.reporter import reporter_consts
    from ray.serve._private import constants as serve_constants
    from ray.serve._private import haproxy
    from vllm.envs import environment_variables

    names = [name for pods in overlay.pods for name in pods.environment]
    sources = _raylet, ray_constants, serve_constants, log_monitor, consts, reporter_consts, haproxy
    read_by_ray = b"".join(Path(source.__file__).read_bytes() for source in sources)
    for name in {name for pods in overlay.pods for name in pods.ray_variables}:
        assert f'"{name}"'.encode() in read_by_ray or f"{name}\0".encode() in read_by_ray
    assert all(name in environment_variables for name in names if name.startswith("VLLM_"))
    assert int(overlay.workers.environment["VLLM_ENGINE_READY_TIMEOUT_S"]) >= 3600


def test_bench_overhead_measures_the_settings_that_are_shipped(overlay):
    measured = dict(CONTENDERS["thinkserve-k8s"].environment)
    assert measured.pop("RAY_AUTH_MODE") == overlay.cluster["authOptions"]["mode"]
    assert measured.pop("VLLM_API_KEY")
    for pods in overlay.pods:
        assert pods.ray_variables == measured
    assert overlay.serve_config.keys() == {"applications"}
    assert not any("deployments" in each for each in overlay.serve_config["applications"])
    alone = {"replicas": 1, "max_replicas": 1, "tenants_file": None}
    one_gateway = overlay.settings.gateway.model_copy(update=alone)
    command = CONTENDERS["thinkserve-k8s"].command({"model": "any", "port": 8000})
    config = ServeDeploySchema(**config_for(json.loads(command[-1])))
    shipped = ServeDeploySchema(**overlay.serve_config)
    assert dict(config.http_options) == dict(shipped.http_options)
    assert dict(one_gateway) == dict(GatewaySettings(**config.applications[0].args["gateway"]))


def test_a_gateway_is_full_before_a_pods_haproxy_is(overlay):
    connections = int(overlay.workers.environment["RAY_SERVE_HAPROXY_MAXCONN"])
    assert connections > overlay.settings.gateway.max_requests


def test_a_stopping_pod_outlasts_its_streams(overlay):
    for pods in overlay.pods:
        ray_drains_for = int(pods.environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        killed_after = pods.spec["terminationGracePeriodSeconds"]
        longest = max(each.cluster.drain_timeout_s for each in overlay.models.values())
        assert longest < ray_drains_for < killed_after


def test_an_upgrade_never_needs_twice_the_gpus(overlay):
    # The CRD takes any string here.
    expected = "None" if overlay.workers.limit(GPU) else "NewCluster"
    assert overlay.service["spec"]["upgradeStrategy"] == {"type": expected}


def test_the_deployment_is_scraped_once_and_ray_on_every_pod(overlay):
    scraped = []
    for monitor in render("monitoring", "PodMonitor"):
        wanted = monitor["spec"]["selector"]["matchLabels"]
        for role, pods in (("head", overlay.head), ("worker", overlay.workers)):
            labels = pods.template["metadata"]["labels"] | {"ray.io/node-type": role}
            if wanted.items() <= labels.items():
                endpoints = monitor["spec"]["podMetricsEndpoints"]
                scraped += [(role, pods.ports[endpoint["port"]]) for endpoint in endpoints]
    assert sorted(scraped) == [("head", 8000), ("head", 8080), ("worker", 8080)]


def test_compiled_code_is_kept_on_the_volume(overlay):
    (volume,) = (m for m in overlay.workers.container["volumeMounts"] if m["name"] == "models")
    assert Path(overlay.workers.environment["VLLM_CACHE_ROOT"]).is_relative_to(volume["mountPath"])


def test_with_one_worker_any_storage_will_do(tmp_path):
    parts = {"resources": "overlays/one-gpu", "components": "components/one-worker"}
    overlay = {key: [os.path.relpath(K8S / folder, tmp_path)] for key, folder in parts.items()}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    (claim,), (service,) = render(tmp_path, "PersistentVolumeClaim"), render(tmp_path, "RayService")
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplicas"] == 1
