"""What kustomize makes of k8s/, in a form that tests can ask questions of."""

from dataclasses import dataclass
from functools import cache

import yaml

from tests.deployments.settings.reading import each_model
from tests.k8s.tools import ROOT, run

K8S = ROOT / "k8s"
OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())


@cache
def _rendered(folder):
    return run("kustomize", "build", K8S / folder)


def render(folder, kind=None):
    objects = yaml.safe_load_all(_rendered(folder))
    return [found for found in objects if kind in (None, found["kind"])]


@dataclass
class Pods:
    """The head, or one group of workers."""

    count: int
    start_params: dict
    template: dict

    @property
    def spec(self):
        return self.template["spec"]

    @property
    def container(self):
        (only,) = self.spec["containers"]
        return only

    @property
    def environment(self):
        return {e["name"]: e.get("value") or e["valueFrom"] for e in self.container["env"]}

    @property
    def ray_variables(self):
        prefixes = "RAY_", "SERVE_", "REPORTER_", "METRICS_"  # Not all have the first.
        return {k: value for k, value in self.environment.items() if k.startswith(prefixes)}

    @property
    def ports(self):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}

    def limit(self, resource):
        return int(self.container["resources"]["limits"].get(resource, 0))


class Overlay:
    def __init__(self, name):
        self.folder = f"overlays/{name}"
        (self.service,) = render(self.folder, "RayService")
        self.cluster = self.service["spec"]["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.service["spec"]["serveConfigV2"])

        head, (workers,) = self.cluster["headGroupSpec"], self.cluster["workerGroupSpecs"]
        self.head = Pods(1, head["rayStartParams"], head["template"])
        self.workers = Pods(workers["replicas"], workers["rayStartParams"], workers["template"])
        self.pods = [self.head, self.workers]

    @property
    def models(self):
        (application,) = self.serve_config["applications"]
        return each_model(application["args"])

    @property
    def settings(self):
        """The first model's. Those of the server as a whole are the same in each."""
        return next(iter(self.models.values()))
