"""`thinkserve check` on GPUs with DeepEP. Run with `pytest -m gpu`."""

import importlib.util
import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.server import SERVE_RUN, free_port, running, server_environment
from thinkserve.cli import main

DEFAULT_MODEL = "deepseek-ai/DeepSeek-V2-Lite"
MODEL = os.environ.get("THINKSERVE_TEST_GPU_MODEL", DEFAULT_MODEL)
BACKENDS = ["deepep_low_latency", "deepep_high_throughput"]
COUNTS = [2, 3, 4]
OPTIONS = {
    "data_parallel_size": 2,
    "enable_expert_parallel": "true",
    "max_model_len": 2048,
    "max_num_seqs": 64,
    # Within low latency's budget, so that prefills split too.
    "dbo_prefill_token_threshold": 128,
}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(importlib.util.find_spec("deep_ep") is None, reason="needs GPUs and DeepEP"),
]


@pytest.fixture(autouse=True)
def two_gpus():
    from deployments.local.machine import gpu_count

    if gpu_count() < 2:
        pytest.skip("needs two GPUs")


@contextmanager
def deployment(folder, **options):
    port = free_port()
    options |= OPTIONS | {"port": port}
    engine = (f"engine.{name}={value}" for name, value in options.items())
    command = [*SERVE_RUN, "deployments:app", f"model={MODEL}", "device=gpu", *engine]
    environment = server_environment(folder, offline=False)
    paths = [str(Path(__file__).parents[3]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with running(command, port, folder, environment=environment) as server:
        yield server


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def boot_and_check(**options):
        with deployment(tmp_path, **options) as server:
            monkeypatch.setenv("THINKSERVE_ADMIN_KEY", server.admin_key)
            exit_code = main(["check", "--url", server.url, "--json"])
        return exit_code, json.loads(capsys.readouterr().out)

    return boot_and_check


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_split_steps_agree_with_unsplit_ones(check, backend, count):
    exit_code, result = check(all2all_backend=backend, ubatch_size=count)
    assert exit_code == 0, result["findings"]
    assert result["steps"]["together"][str(count)] > 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_corrupted_combine_fails_the_check(check, backend):
    exit_code, result = check(
        all2all_backend=backend,
        ubatch_size=3,
        enforce_eager="true",
        worker_cls="tests.support.corrupt_gpu_worker.CorruptWorker",
    )
    assert (exit_code, result["findings"]["logprobs"]["status"]) == (1, "fail")
