"""A rank's adapters on a real engine, against transformers with the adapter merged in."""

import asyncio
import json
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file

from deployments.controller.adapters.service import Adapter, Refusal
from deployments.engine.adapter_files import AdapterFiles
from deployments.engine.lora import LiveLoRARequest
from deployments.engine.rank_adapters import RankAdapters
from tests.support.models import tiny_dense, tiny_qwen2
from tests.support.ranks import Ranks, greedy
from tests.support.reference import assert_logprobs_match, reference_model

pytestmark = pytest.mark.wide

RANK, ALPHA = 8, 16
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROMPT = list(range(100, 140))


def write_adapter(model, folder, seed, extra_inputs=0):
    """Write a random adapter in PEFT's format, and return the model with W + alpha / r * B A."""
    merged, weights = deepcopy(reference_model(model)), {}
    random = torch.Generator().manual_seed(seed)
    for name, layer in merged.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            outputs, inputs = layer.weight.shape
            a = torch.randn(RANK, inputs + extra_inputs, generator=random) / inputs**0.5
            b = torch.randn(outputs, RANK, generator=random) * 0.02
            weights |= {
                f"base_model.model.{name}.lora_{x}.weight": w for x, w in (("A", a), ("B", b))
            }
            layer.weight += ALPHA / RANK * b @ a[:, :inputs]
    folder.mkdir(exist_ok=True)
    config = {"r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors")
    return merged


def assert_matches(reference, output):
    completion = output.outputs[0]
    logits = reference(torch.tensor([[*PROMPT, *completion.token_ids[:-1]]])).logits[0]
    assert_logprobs_match(completion.logprobs, logits[len(PROMPT) - 1 :].log_softmax(-1))


@pytest.mark.parametrize(
    ("model", "workers"),
    [(tiny_dense, 1), (tiny_qwen2, 2), (lambda: "HuggingFaceTB/SmolLM2-135M-Instruct", 1)],
    ids=["tiny", "two workers", "real weights"],
)
def test_two_versions_of_a_name_keep_their_weights_when_the_files_are_gone(
    model, workers, tmp_path
):
    """The worker has room for one adapter, so it reads each from its path again and again."""
    model, folder = model(), tmp_path / "sql"
    options = {"enable_lora": True, "max_loras": 1, "max_model_len": 256, "dtype": "float32"}
    options |= {"scheduler_cls": "scheduler_plugin.LiveScheduler", "tensor_parallel_size": workers}
    with Ranks(model, **options) as ranks:
        (engine,), files = ranks.engines, AdapterFiles(tmp_path / "node")
        adapters = RankAdapters(engine.engine_core, files)

        def load():
            return ranks._run(adapters.prepare_adapter(Adapter(name="sql", path=str(folder))))

        async def generate(id_, adapter):
            prompt = {"prompt_token_ids": PROMPT}
            async with adapters.using(LiveLoRARequest.of(adapter)) as request:
                outputs = engine.generate(prompt, greedy(8), str(id_), lora_request=request)
                return [output async for output in outputs][-1]

        async def generate_all(versions):
            return await asyncio.gather(*(generate(*each) for each in enumerate(versions)))

        references, versions = [], []
        for seed in (1, 2):
            references.append(write_adapter(model, folder, seed))
            versions.append(load())
        write_adapter(model, folder, 3, extra_inputs=1024)  # It was made for a wider model.
        assert isinstance(load(), Refusal)
        shutil.rmtree(folder)

        first, second = (ranks._run(generate_all(versions)) for _ in range(2))
        (base,) = ranks.generate([(PROMPT, greedy(8))])
        assert [each.num_cached_tokens for each in (*first, *second, base)] == [0, 0, 32, 32, 0]
        ranks._run(adapters.keep_adapters(1, [], only=True))
        assert not ranks._run(engine.list_loras())

    for reference, output in zip(references * 2, first + second, strict=True):
        assert_matches(reference, output)
        with pytest.raises(AssertionError):
            assert_matches(reference_model(model), output)
    assert_matches(reference_model(model), base)
