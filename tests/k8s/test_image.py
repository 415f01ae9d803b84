"""The image is not built here. These keep it and the manifests in step with pyproject.toml."""

import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

from packaging.specifiers import SpecifierSet

from tests.k8s.tools import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PINS = dict(entry.split("==") for entry in PROJECT["dependencies"] if "==" in entry)

# From docker/Dockerfile in vLLM's repository, at each tag. A new base needs its own row.
BASES = {"vllm/vllm-openai:v0.35.0": {"python": "3.14", "driver": "R580"}}


def base_image():
    (base,) = re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    return base


def test_the_base_image_holds_the_pinned_vllm():
    assert base_image() == f"vllm/vllm-openai:v{PINS['vllm']}"


def test_the_base_images_python_can_install_us():
    assert BASES[base_image()]["python"] in SpecifierSet(PROJECT["requires-python"])


def test_the_manual_states_the_driver_that_the_base_image_needs():
    assert BASES[base_image()]["driver"] in (ROOT / "docs/guides/gpus.md").read_text()


def test_the_image_and_the_lock_hold_a_nixl_that_vllm_accepts():
    vllm = Path(find_spec("vllm").origin).parent
    worker = vllm / "distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py"
    (least,) = re.findall(r'check_nixl_version\("(.+)"\)', worker.read_text())
    (extra,) = PROJECT["optional-dependencies"]["nixl"]
    assert extra.removeprefix("nixl==") in SpecifierSet(f">={least}")
    assert extra in (ROOT / "requirements.lock").read_text().splitlines()
    assert f">= Version('{least}')" in (ROOT / "Dockerfile").read_text()


def test_the_build_context_is_exactly_what_the_wheel_needs():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", PROJECT["readme"], *PROJECT["license-files"], *packages}
    assert "*" in lines
    assert {line[1:] for line in lines if line.startswith("!")} == needed


def test_every_pod_runs_this_release_and_kuberay_is_told_its_ray(overlay):
    images = {pods.container["image"].rpartition("/")[2] for pods in overlay.pods}
    assert images == {f"thinkserve:{PROJECT['version']}"}
    assert overlay.cluster["rayVersion"] == PINS["ray[serve]"]
