"""Defaults and refusals, as vLLM resolves them before any weight loads."""

import json
import logging
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs
from vllm.config import CompilationMode, replace
from vllm.logger import _print_warning_once

from tests.support.models import tiny_deepseek_v3, tiny_dense, tiny_moe
from ubatch.config import Microbatching

GROUP = {"data_parallel_size": 2, "enable_expert_parallel": True}
GIB = 1 << 30


def resolve(model=None, **options):
    return EngineArgs(model=model or tiny_dense(), **options).create_engine_config()


@pytest.fixture
def variant(tmp_path):
    """A model, by default the dense one, under a changed config.json."""

    def write(model=None, **changes):
        config = Path(shutil.copytree(model or tiny_dense(), tmp_path / "model")) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return str(config.parent)

    return write


def test_a_half_precision_checkpoint_runs_eagerly_in_float32(variant):
    config = resolve(variant(dtype="bfloat16"))
    assert config.model_config.dtype == torch.float32
    assert config.compilation_config.mode == CompilationMode.NONE
    assert not config.scheduler_config.async_scheduling


def test_vllm_does_not_warn_of_those_defaults(variant, caplog, monkeypatch):
    config = resolve(variant(dtype="bfloat16"))  # The first call also resets every log handler.
    monkeypatch.setattr(logging.getLogger("vllm.config"), "handlers", [caplog.handler])
    _print_warning_once.cache_clear()
    resolve(config.model_config.model).__post_init__()  # An engine core calls this again.
    warnings = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert [each.getMessage() for each in warnings if each.name.startswith("vllm.config")] == []


def test_what_the_user_sets_is_kept():
    config = resolve(dtype="bfloat16", block_size=32, kv_cache_memory_bytes=12345678)
    assert config.model_config.dtype == torch.bfloat16
    assert config.cache_config.block_size == 32
    assert config.cache_config.kv_cache_memory_bytes == 12345678


def test_a_long_context_is_cut_by_default_and_the_cache_grows_to_one_that_is_asked_for(variant):
    model = variant(max_position_embeddings=131072, num_hidden_layers=100)
    default = resolve(model)
    assert default.model_config.max_model_len == 8192
    assert default.cache_config.kv_cache_memory_bytes == 2 * GIB

    token_bytes = 100 * 2 * 2 * 16 * 4  # layers, key and value, heads, head size, float32
    asked = resolve(model, max_model_len=131072)
    assert asked.model_config.max_model_len == 131072
    assert 1 <= asked.cache_config.kv_cache_memory_bytes / (131072 * token_bytes) < 1.01


@pytest.mark.parametrize("size", ["data_parallel_size", "tensor_parallel_size"])
def test_workers_share_the_default_cache(variant, size):
    config = resolve(variant(num_hidden_layers=100), **{size: 2})
    assert config.cache_config.kv_cache_memory_bytes == GIB


def test_the_cache_of_latent_attention_has_room_for_whole_keys_and_values():
    config = resolve(tiny_deepseek_v3(), max_model_len=4096, max_num_seqs=1)
    token_bytes = 3 * 2 * 4 * (16 + 8) * 4  # layers, key and value, heads, key size, float32
    for resolved in (config, replace(pickle.loads(pickle.dumps(config)))):
        assert not resolved.model_config.use_mla
        assert 1 <= resolved.cache_config.kv_cache_memory_bytes / (4096 * token_bytes) < 1.01


@pytest.mark.parametrize(("options", "count"), [({"ubatch_size": 5}, 5), ({"enable_dbo": True}, 2)])
def test_the_microbatch_count_survives_pickling_and_a_second_validation(options, count):
    mine = {"key": "value"}
    config = resolve(tiny_moe(), additional_config=mine, **GROUP, **options)
    again = replace(pickle.loads(pickle.dumps(config)))
    assert Microbatching.from_vllm_config(again).count == count
    assert again.additional_config == config.additional_config
    assert again.cache_config.kv_cache_memory_bytes == config.cache_config.kv_cache_memory_bytes
    assert mine == {"key": "value"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "context parallelism"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8"),
        ({"attention_backend": "FLASH_ATTN"}, "attention_backend=FLASH_ATTN"),
        ({"model": tiny_moe(), "enable_lora": True}, "enable_lora on an MoE model"),
        ({"quantization": "fp8", "dtype": "bfloat16"}, "quantization=fp8"),
        ({"cpu_offload_gb": 1}, "cpu_offload_gb"),
        ({"runner": "pooling"}, "runner=pooling"),
        ({"compilation_config": {"mode": 3}}, "compilation_config.mode"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"ubatch_size": 2}, "ubatch_size=2 could never split"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        resolve(**options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"all2all_backend": "deepep_low_latency"}, "all2all_backend=deepep_low_latency"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2 with data_parallel_size=2"),
        ({"enable_dbo": True, "ubatch_size": 3}, "enable_dbo.*ubatch_size=3"),
        ({"ubatch_size": 4, "dbo_decode_token_threshold": 2}, "dbo_decode_token_threshold"),
    ],
)
def test_an_unsupported_group_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        resolve(tiny_moe(), **GROUP, **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"data_parallel_size": 2}, "data_parallel_size=2"),
        ({"enable_expert_parallel": True}, "enable_expert_parallel"),
        ({"enable_dbo": True}, "enable_dbo"),
        ({"ubatch_size": 3}, "ubatch_size=3"),
        ({"distributed_executor_backend": "uni"}, "distributed_executor_backend=uni"),
    ],
)
def test_what_tensor_parallelism_does_not_combine_with_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"tensor_parallel_size=2 with {named}"):
        resolve(tiny_moe(), tensor_parallel_size=2, **options)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "latent attention other than"),
        ({"index_topk": 2048}, "sparse attention"),
    ],
)
def test_other_kinds_of_latent_attention_are_refused_by_name(variant, changes, named):
    with pytest.raises(ValueError, match=named):
        resolve(variant(tiny_deepseek_v3(), **changes))
