"""Start thinkserve from a Serve config, as KubeRay does. The argument is the options, as JSON."""

import json
import sys
import tempfile
from typing import Any

import yaml
from ray.serve.scripts import run


def config_for(options: dict[str, Any]) -> dict[str, Any]:
    engine = dict(options)
    address = {"port": engine.pop("port"), "host": "0.0.0.0"}
    gateway = {"ingress": engine.pop("gateway_ingress", "pod")}
    args = {"model": engine.pop("model"), "engine": engine, "gateway": gateway}
    application = {"name": "thinkserve", "import_path": "deployments:app", "args": args}
    return {"http_options": address, "applications": [application]}


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config_for(json.loads(sys.argv[1])), file)
        run([file.name])
