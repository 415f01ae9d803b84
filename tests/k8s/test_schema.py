"""Every overlay against KubeRay's CRD, with unknown fields rejected."""

import jsonschema
import pytest
import yaml

from tests.k8s.manifests import Overlay
from tests.k8s.tools import crd_file


def closed(schema):
    """`schema`, refusing the fields that an API server would refuse or silently drop."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(s) for name, s in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.fixture(scope="module")
def problems_in():
    crd = yaml.load(crd_file().read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    versions = {f"{crd['spec']['group']}/{v['name']}": v["schema"] for v in crd["spec"]["versions"]}

    def problems_in(service):
        schema = closed(versions[service["apiVersion"]]["openAPIV3Schema"])
        errors = jsonschema.Draft4Validator(schema).iter_errors(service)
        return [f"{error.json_path}: {error.message}" for error in errors]

    return problems_in


def test_the_overlay_matches_the_crd(overlay, problems_in):
    assert problems_in(overlay.service) == []


def test_a_misspelt_field_deep_in_a_pod_is_caught(problems_in):
    overlay = Overlay("cpu")
    overlay.workers.container["livenessProbe"]["failureTreshold"] = 3
    (problem,) = problems_in(overlay.service)
    assert "failureTreshold" in problem


def test_a_value_of_the_wrong_type_is_caught(problems_in):
    overlay = Overlay("cpu")
    overlay.head.start_params["num-cpus"] = 0
    (problem,) = problems_in(overlay.service)
    assert "num-cpus" in problem
