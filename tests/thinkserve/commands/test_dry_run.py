"""`thinkserve serve --dry-run`, as a user runs it."""

import shlex
import subprocess
from pathlib import Path

import pytest

from deployments.settings import vllm_options
from tests.rehearsal.models import QWEN3_MOE
from tests.rehearsal.settings import Rehearsal
from tests.support.server import BIN, free_port, server_environment


def dry_run(folder, words):
    environment = Rehearsal(gpus=8).environment(server_environment(folder))
    command = [BIN / "thinkserve", "serve", "--dry-run", "--port", str(free_port()), *words.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not Path(environment["RAY_TMPDIR"]).exists()
    assert not (folder / ".config" / "thinkserve").exists()

    plan = {}
    for line in run.stdout.splitlines():
        label = line[:18].strip() or list(plan)[-1]
        plan[label] = f"{plan.get(label, '')} {line[18:].strip()}".strip()
    return run, plan


@pytest.mark.slow
def test_it_prints_the_plan_and_starts_nothing(tmp_path):
    run, plan = dry_run(
        tmp_path,
        f"{QWEN3_MOE} --groups 2 -dp 2 -tp 2 -ep --all2all-backend deepep_low_latency "
        "--ubatch-size 3 --enable-adaptive-compute --api-key s3cret --hf-token s3cret",
    )
    assert run.returncode == 0, run.stderr
    assert (plan["Groups"], plan["Ranks"]) == ("2", "2 in each group, 4 in all")
    assert plan["GPUs"] == "2 for each rank, 8 in all"
    assert plan["Reasoning parser"] == "qwen3, thinking from '<think>' to '</think>'"
    assert "group 1, ranks 0-1 on GPUs 4-7, 2 each" in plan["Placement"]
    assert "s3cret" not in run.stdout + run.stderr

    args = vllm_options.parser().parse_args(shlex.split(plan["vLLM options"]))
    assert (args.model, args.reasoning_parser, args.ubatch_size) == (QWEN3_MOE, "qwen3", 3)
    assert args.worker_cls == "ubatch.gpu.worker.MicrobatchWorker"


@pytest.mark.slow
def test_a_refused_plan_is_printed_with_every_problem(tmp_path):
    run, plan = dry_run(
        tmp_path,
        "HuggingFaceTB/SmolLM2-135M-Instruct --enable-adaptive-compute "
        "--groups 9 --bogus 1 --also-bogus --gateway-replicas none",
    )
    assert run.returncode == 1
    assert plan["GPUs"] == "1 for each rank, 9 in all"
    assert plan["Adaptive compute"].startswith("Adaptive compute will not run")
    problems = run.stderr.partition("thinkserve: 4 problems:\n")[2].splitlines()
    expected = ["gateway.replicas", "engine.bogus", "engine.also_bogus", "needs 9 GPUs"]
    assert all(word in problem for word, problem in zip(expected, problems, strict=True))
