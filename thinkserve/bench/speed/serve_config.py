"""Start thinkserve from a Serve config, as KubeRay does. The argument is the options, as JSON."""

import json
import sys
import tempfile
from typing import Any

import yaml
from ray.serve.scripts import run


def config_for(options: dict[str, Any]) -> dict[str, Any]:
    engine = dict(options)
    address = {"host": "127.0.0.1", "port": engine.pop("port")}
    args = {"model": engine.pop("model"), "engine": engine}
    application = {"name": "thinkserve", "import_path": "deployments:app", "args": args}
    return {"http_options": address, "applications": [application]}


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config_for(json.loads(sys.argv[1])), file)
        run([file.name])
