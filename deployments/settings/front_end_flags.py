"""The flags of `vllm serve` that thinkserve refuses, each with what to do instead.

A test fails if vLLM has a front-end flag that is neither here nor known to work.
"""

import argparse
from collections.abc import Iterator

_REFUSED_BY_ADVICE = {
    "thinkserve places the ranks itself; set `groups`, engine.data_parallel_size or nnodes": (
        "data_parallel_rank data_parallel_start_rank data_parallel_size_local "
        "data_parallel_address data_parallel_rpc_port data_parallel_backend "
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb "
        "device_ids headless headless_client_handshake_address node_rank"
    ),
    "Serve watches the ranks; ask /health, and set cluster.stall_timeout_s": (
        "data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold"
    ),
    "a group restarts and scales whole; set cluster.max_groups": (
        "enable_elastic_ep enable_fault_tolerance"
    ),
    "set gateway.replicas": "api_server_count",
    "set gateway.max_requests": "max_num_queued_reqs",
    "set cluster.drain_timeout_s": "shutdown_timeout",
    "each rank logs its own figures; sum them from /metrics": "aggregate_engine_logging",
    "Ray Serve runs the HTTP server; set `http_options` in a Serve config": (
        "ssl_keyfile ssl_certfile ssl_ca_certs"
    ),
    "set this in a load balancer in front of thinkserve": (
        "enable_ssl_refresh ssl_cert_reqs ssl_ciphers "
        "h11_max_incomplete_event_size h11_max_header_count"
    ),
    "thinkserve serves HTTP over TCP only; set engine.host and engine.port": "uds grpc grpc_port",
    "it concerns pooling models, which need `vllm serve`": "enable_flash_late_interaction",
    "name the model with `model`": "model_tag",
}
REFUSED = {name: advice for advice, names in _REFUSED_BY_ADVICE.items() for name in names.split()}


def problems_with(args: argparse.Namespace) -> Iterator[str]:
    """Values that `vllm serve` takes, and that would do nothing here."""
    if args.runner == "pooling" or args.convert in ("embed", "classify"):
        yield (
            "engine.runner and engine.convert: thinkserve serves text generation only. "
            "Use `vllm serve` for a pooling model."
        )
    if args.lora_modules and not args.enable_lora:
        yield "engine.lora_modules needs engine.enable_lora."
