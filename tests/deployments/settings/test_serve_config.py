"""Serve configs and RayService manifests, as a dry run reads them."""

import pytest
import yaml

from deployments.problems import Problems, SettingsError
from deployments.settings import load, serve_config

ARGS = {"model": "a/b", "groups": 2, "engine": {"tensor-parallel-size": 4, "max_num_seqs": 8}}
OURS = {"name": "ours", "import_path": "deployments:app", "args": ARGS}
OTHER = {"name": "other", "route_prefix": "/other", "import_path": "other:app"}


def read(tmp_path, *documents, encoding="utf-8"):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump_all(documents), encoding, newline="\r\n")
    return serve_config.read(str(path))


def test_our_application_is_found_among_others_in_a_file_from_windows(tmp_path):
    assert read(tmp_path, {"applications": [OTHER, OURS]}, encoding="utf-8-sig").args == ARGS


def test_flags_override_the_file(tmp_path):
    flags = {"groups": "1", "engine": {"model": "c/d", "tensor_parallel_size": "8"}}
    settings = load(read(tmp_path, {"applications": [OURS]}).under(flags, Problems()))
    assert (settings.model, settings.groups) == (None, 1)
    assert settings.engine == {"model": "c/d", "tensor_parallel_size": "8", "max_num_seqs": 8}


def test_a_manifest_gives_its_settings_and_its_workers_variables(tmp_path):
    env = [{"name": "NVSHMEM_QP_DEPTH", "value": "4096"}, {"name": "KEY", "valueFrom": {}}]
    workers = [{"template": {"spec": {"containers": [{"env": env}]}}}]
    spec = {
        "serveConfigV2": yaml.safe_dump({"applications": [OURS]}),
        "rayClusterConfig": {"workerGroupSpecs": workers},
    }
    config = read(tmp_path, {"kind": "Secret"}, {"kind": "RayService", "spec": spec})
    assert (config.args, config.variables) == (ARGS, {"NVSHMEM_QP_DEPTH": "4096"})


def test_a_file_of_options_is_left_to_its_own_reader(tmp_path):
    assert read(tmp_path, {"model": "a/b"}) is None


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"applications": [OTHER]}, "deployments:app, and found 0"),
        ({"applications": [OURS, OTHER | {"import_path": "deployments:app"}]}, "and found 2"),
        ({"applications": None}, "not a valid Serve config"),
        ({"applications": [OURS | {"args": [1]}]}, r"applications\.0\.args"),
        ({"kind": "RayService", "spec": None}, r"no spec\.serveConfigV2"),
        ({"kind": "RayService", "spec": {"serveConfigV2": "a: ["}}, "serveConfigV2 of .*, line"),
    ],
)
def test_a_file_that_cannot_be_planned_is_refused_with_the_reason(tmp_path, document, reason):
    with pytest.raises(SettingsError, match=reason):
        read(tmp_path, document)
