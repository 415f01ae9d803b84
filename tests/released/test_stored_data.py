"""Files that an earlier commit wrote, or accepted, still mean the same.

Each folder is named for its commit. That commit's benchmarks ran on `problems.jsonl` with the flags
below, against the rehearsal (eb4b8c2) or a scripted server (5b9f325). `configs.json` holds what
5b9f325 read from the files in `configs/`, for each command line. `tenants/` holds a tenants file
and an unfinished batch, and `models/` a config file with that section, in their first formats.
"""

import hashlib
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml
from pydantic_core import to_jsonable_python

from deployments.gateway.tenants.file import read_tenants
from deployments.problems import Problems
from deployments.settings import load, vllm_options
from deployments.settings.engine_options import valid_options
from deployments.settings.models import load_server
from tests.deployments.settings.reading import checked_plan, served
from tests.thinkserve.batch_server import stand_in
from tests.thinkserve.scripted_openai import run_json, scripted_openai
from thinkserve.bench.traces.format import read_traces
from thinkserve.cli import main

HERE = Path(__file__).parent
CONFIGS = json.loads((HERE / "5b9f325/configs.json").read_bytes())
FLAGS = {
    "batch": "--arms off,medium",
    "online": "--arms off,medium --rates 2 --requests 2 --deadline 60",
    "record": "--cut-interval 400",
}


@pytest.fixture(params=["eb4b8c2", "5b9f325"])
def files(request, tmp_path, monkeypatch):
    copy = shutil.copytree(HERE / request.param, tmp_path / "files")
    monkeypatch.chdir(copy)
    return copy


def part_of(new, old):
    """`new`, without the fields that were added since `old`."""
    if isinstance(old, dict):
        return {key: part_of(new[key], value) for key, value in old.items()}
    if isinstance(old, list):
        return [part_of(*pair) for pair in zip(new, old, strict=True)]
    return pytest.approx(new) if isinstance(old, float) else new


@pytest.mark.parametrize("benchmark", FLAGS)
def test_a_journal_resumes_with_no_new_work_and_gives_the_same_result(files, capsys, benchmark):
    stored = json.loads((files / f"{benchmark}.json").read_text())
    with scripted_openai(lambda _: 500) as (url, requests):
        words = ["bench", benchmark, "problems.jsonl", "--url", url, "--output", "."]
        result = run_json(capsys, *words, *FLAGS[benchmark].split())
    assert requests == []
    assert part_of(result, stored) == stored


def test_a_trace_keeps_every_field_and_replays_to_the_same_figures(files, capsys):
    stored = [json.loads(line) for line in (files / "traces.jsonl").read_text().splitlines()]
    opened = [trace.model_dump(mode="json") for trace in read_traces(files / "traces.jsonl")]
    assert part_of(opened, stored) == stored

    figures = json.loads((files / "replay.json").read_text())
    replayed = run_json(capsys, "bench", "replay", "traces.jsonl", "--method", figures["method"])
    assert part_of(replayed, figures) == figures


def test_a_serve_config_with_every_setting_keeps_them_all(files):
    (application,) = yaml.safe_load((files / "serve.yaml").read_text())["applications"]
    assert callable(pkgutil.resolve_name(application["import_path"]))
    stored = application["args"]
    settings = load(stored)
    assert part_of(settings.model_dump(), stored) == stored
    spec = checked_plan(settings).spec
    assert (spec.groups, spec.group_size) == (2, 8)
    assert stored["engine"].items() <= spec.options.items()


@pytest.mark.parametrize("line", CONFIGS)
def test_a_config_file_gives_the_same_settings(line, monkeypatch):
    monkeypatch.chdir(HERE / "5b9f325/configs")
    settings, problems = served(*line.split()), Problems()
    assert settings.model_dump(exclude_unset=True, exclude={"engine"}) == CONFIGS[line]["ours"]

    defaults = vars(vllm_options.parse({}))
    parsed = vars(vllm_options.parse(valid_options(settings, problems)))
    changed = {name: value for name, value in parsed.items() if value != defaults[name]}
    if compilation := changed.get("compilation_config"):  # Its other fields are vLLM's business.
        changed["compilation_config"] = {"mode": compilation.mode}
    assert (to_jsonable_python(changed), problems.found) == (CONFIGS[line]["vllm"], [])


def test_a_models_section_gives_the_same_models():
    problems, found = Problems(), {}
    server = load_server({"engine.config": HERE / "models/models.yaml"}, problems)
    for name, settings in server.models.items():
        args = vllm_options.parse(valid_options(settings, problems))
        found[name] = (
            (args.model, args.served_model_name, settings.groups, args.data_parallel_size),
            (args.max_model_len, args.hf_overrides, settings.adaptive_compute.enabled),
        )
    small = "Qwen/Qwen3.5-9B"
    assert problems.found == []
    assert found == {
        "big": (("Qwen/Qwen3-30B-A3B", ["big", "large"], 1, 4), (8192, {"a": 3, "b": 2}, True)),
        small: ((small, [small], 0, 1), (None, {"a": 1, "b": 2}, False)),
    }


def test_a_tenants_file_gives_the_same_tenants():
    def digests(*keys):
        return tuple(hashlib.sha256(key.encode()).hexdigest() for key in keys)

    search = {
        "key_sha256": digests("search-old", "search-new"),
        "weight": 3,
        "tokens_per_minute": 200_000,
        "max_requests": 64,
        "models": ("big", "3.10"),
        "adaptive_compute": {"effort": "light", "max_changed": 0.02},
    }
    own = {
        "key_sha256": digests("ads-key"),
        "weight": 0.5,
        "max_requests": None,
        "models": ("big",),
    }
    tenants = read_tenants(str(HERE / "tenants/tenants.yaml"))
    read = {name: each.model_dump(exclude_unset=True) for name, each in tenants.items()}
    assert read == {"search": search, "ads": search | own, "007": {"key_sha256": ()}}


def test_a_batch_resumes_with_only_the_requests_that_are_left(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "tenants", tmp_path / "files"))
    with stand_in() as server:
        assert main(["run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--url", server.url]) == 3
    assert server.attempts == {1: 1}
