import subprocess
import sys
from pathlib import Path

import pytest

from deployments.gateway import admin_key
from deployments.problems import SettingsError
from deployments.settings import load
from deployments.settings.defaults import default_options
from tests.deployments.settings.reading import checked_plan
from tests.support.models import tiny_dense
from thinkserve.cli import main
from thinkserve.commands.reference import settings_table


def test_flat_strings_and_nested_values_read_the_same():
    flat = {
        "groups": "2",
        "engine.max-num-seqs": 8,
        "scheduler.max-num-seqs": "4",
        "adaptive-compute.enabled": "true",
        "adaptive_compute.threshold": "0.9",
    }
    nested = {
        "groups": 2,
        "engine": {"max_num_seqs": 8},
        "scheduler": {"max_num_seqs": 4},
        "adaptive_compute": {"enabled": True, "threshold": 0.9},
        "cluster": None,
    }
    assert load(flat) == load(nested)
    assert (load(flat).groups, load(flat).scheduler.max_num_seqs) == (2, 4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"grups": "2"}, "grups is not a setting. Did you mean groups"),
        ({"max_model_len": "2"}, "max_model_len is not a setting.*under `engine.`"),
        ({"adaptive_compute.efort": "light"}, "Did you mean adaptive_compute.effort"),
        ({"groups": "two"}, "groups='two'.*integer"),
        ({"groups": True}, "groups='true'.*integer"),
        ({"groups": "0"}, "groups='0'.*greater than or equal to 1"),
        ({"device": "tpu"}, "device='tpu'.*'auto', 'cpu' or 'gpu'"),
        ({"scheduler.max_num_seqs": "8.5"}, "scheduler.max_num_seqs='8.5'"),
        ({"cluster.stall_timeout_s": "nan"}, "cluster.stall_timeout_s='nan'"),
        ({"adaptive_compute": "true"}, "adaptive_compute is a section"),
        ({"engine.max-num-seqs": 1, "engine": {"max_num_seqs": 2}}, "given twice"),
    ],
)
def test_a_bad_setting_is_named(args, message):
    with pytest.raises(SettingsError, match=message):
        load(args)


@pytest.mark.parametrize(
    ("gpus", "has_deep_ep", "given", "expected"),
    [
        (0, False, {}, ("granite", 2, 2)),
        (0, False, {"data_parallel_size": 1}, ("granite", 1, None)),
        (0, False, {"enable_dbo": False}, ("granite", 2, None)),
        (1, True, {}, ("R1-Distill-Qwen-7B", None, None)),
        (4, False, {}, ("Qwen3-30B-A3B", 4, None)),
        (4, True, {}, ("Qwen3-30B-A3B", 4, 2)),
        (3, True, {}, ("Qwen3-30B-A3B", 3, None)),
        (8, True, {"tensor_parallel_size": 2}, ("Qwen3-30B-A3B", 4, 2)),
    ],
)
def test_the_default_suits_the_machine_and_what_was_asked(gpus, has_deep_ep, given, expected):
    options = default_options(given, on_cpu=not gpus, gpus=gpus, has_deep_ep=has_deep_ep)
    assert expected[0] in options["model"]
    assert (options.get("data_parallel_size"), options.get("ubatch_size")) == expected[1:]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({}, None),
        ({"enable_lora": True}, 2),
        ({"enable_lora": True, "max-loras": 1}, 1),
        ({"enable_lora": True, "max_cpu_loras": 1}, None),
    ],
    ids=str,
)
def test_two_versions_of_an_adapter_share_a_batch_unless_the_user_says_otherwise(engine, expected):
    plan = checked_plan(load({"model": tiny_dense(), "device": "gpu", "engine": engine}))
    assert plan.spec.options.get("max_loras") == expected


def test_the_admin_key_is_made_once_and_the_environment_outranks_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv(admin_key.VARIABLE, raising=False)
    assert admin_key.find() == ""
    key = admin_key.find_or_create()
    assert len(key) >= 32
    assert admin_key.find_or_create() == admin_key.find() == key
    monkeypatch.setenv(admin_key.VARIABLE, "chosen\n")
    assert admin_key.find() == "chosen"


def test_serve_help_lists_the_flags_made_from_the_settings(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = capsys.readouterr().out
    for flag in ("--enable-adaptive-compute", "--adaptive-compute-token-interval", "--groups"):
        assert flag in shown


@pytest.mark.parametrize("words", ["--help", "serve --help", "scheduler get --help"])
def test_light_commands_import_neither_torch_nor_ray(words):
    command = [sys.executable, "-X", "importtime", "-m", "thinkserve", *words.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "argparse" in imported
    assert not {"torch", "ray", "vllm"} & imported


def test_the_reference_page_is_the_one_that_the_settings_generate():
    page = Path(__file__).parents[3] / "docs/reference/settings.md"
    assert settings_table() in page.read_text("utf-8"), (
        "Run: python -m thinkserve.commands.reference"
    )
