"""The alert rules and the dashboard, as `kubectl apply -k k8s/monitoring` would ship them."""

import json

import yaml

from tests.k8s.manifests import render


def _rule_file():
    (rule,) = render("monitoring", "PrometheusRule")
    return rule["spec"]


def write_rules(folder):
    (folder / "rules.yaml").write_text(yaml.safe_dump(_rule_file()))
    return folder / "rules.yaml"


def alerts():
    groups = _rule_file()["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard():
    (config_map,) = render("monitoring", "ConfigMap")
    return json.loads(config_map["data"]["thinkserve.json"])


def deployment_endpoint():
    """How the PodMonitor scrapes the deployment's own page."""
    monitors = {m["metadata"]["name"]: m["spec"] for m in render("monitoring", "PodMonitor")}
    (endpoint,) = monitors["thinkserve"]["podMetricsEndpoints"]
    return endpoint
