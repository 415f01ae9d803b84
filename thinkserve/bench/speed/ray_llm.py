"""Serve a model with `ray.serve.llm`, for comparison. The argument is the options, as JSON."""

import json
import sys
from typing import Any

from ray import serve
from vllm.platforms import current_platform


def main(options: dict[str, Any]) -> None:
    from ray.serve.llm import LLMConfig, build_openai_app  # It needs the `ray-llm` extra.

    model, port = options.pop("model"), options.pop("port")
    experimental = {}
    if (interval := options.pop("stream_batching_interval_ms", None)) is not None:
        experimental["stream_batching_interval_ms"] = interval
    placement = {}
    if current_platform.is_cpu():
        # Ray's default reservations do not fit on two cores.
        placement = {
            "accelerator_config": {"kind": "cpu"},
            "placement_group_config": {"bundles": [{"CPU": 0.1}]},
            "deployment_config": {"ray_actor_options": {"num_cpus": 0.1}},
        }
    config = LLMConfig(
        model_loading_config={"model_id": model, "model_source": model},
        engine_kwargs=options,
        experimental_configs=experimental,
        **placement,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_openai_app({"llm_configs": [config]}), blocking=True)
    finally:
        serve.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
