"""What vLLM keeps once for a process must be right for each of a Gateway's models."""

import gc
import shutil
import sys

from prometheus_client.parser import text_string_to_metric_families
from transformers import TokenizersBackend
from vllm import envs
from vllm.parser import HarmonyParser, ParserManager

from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.several import several_models
from tests.support.models import tiny_dense


async def test_a_model_that_starts_after_its_gateway_processes_steps_whole(monkeypatch):
    monkeypatch.delenv("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", raising=False)
    async with several_models() as rig:
        envs.enable_envs_cache()  # As a Gateway does once it is up.
        try:
            rig.deploy(late={})
            await rig.start_engine("late")
            assert sys.maxsize == envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
        finally:
            envs.disable_envs_cache()


async def test_a_gpt_oss_model_keeps_its_tool_parser_when_another_has_none():
    async with several_models() as rig:
        rig.deploy(any={})
        await rig.start_engine("any")
    with_tools = ParserManager.get_parser("openai", "openai_gptoss", True, is_harmony=True)
    without = ParserManager.get_parser(None, "openai_gptoss", is_harmony=True)
    assert issubclass(with_tools, HarmonyParser)
    assert with_tools.tool_parser_cls is not None and without.tool_parser_cls is None


async def test_tool_parser_calls_count_for_the_model_that_was_asked():
    options = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "max_tokens": 2,
    }
    async with several_models() as rig:
        rig.deploy(earlier=options, later=options)
        for name in ("earlier", "later"):
            await rig.start_engine(name)
        for name in ("earlier", "earlier", "later"):
            await rig.http.post("/v1/chat/completions", json=body | {"model": name})
        page = (await rig.http.get("/metrics")).text
    counts = {
        sample.labels["model_name"]: sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == "vllm:tool_call_parser_invocations_total" and sample.value
    }
    assert (counts.get("earlier"), counts.get("later")) == (2, 1)


def tokenizers_from(path):
    gc.collect()
    everything = (each for each in gc.get_objects() if issubclass(type(each), TokenizersBackend))
    return sum(each.name_or_path == path for each in everything)


async def test_a_removed_models_tokenizer_is_freed(tmp_path):
    path = str(shutil.copytree(tiny_dense(), tmp_path / "model"))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "model": "goes"}
    async with several_models() as rig:
        rig.deploy(goes={"model": path}, stays={})
        for name in ("goes", "stays"):
            await rig.start_engine(name)
        (await rig.http.post("/v1/chat/completions", json=body)).raise_for_status()
        assert tokenizers_from(path)
        rig.deploy(stays={})
        await eventually(lambda: rig.disconnected and not tokenizers_from(path))


async def test_a_changed_model_reads_its_tokenizer_again(tmp_path):
    path = shutil.copytree(tiny_dense(), tmp_path / "latest")
    body, counts = {"messages": [{"role": "user", "content": "Hi"}]}, []
    async with several_models() as rig:
        for length in (3, 5):
            (path / "chat_template.jinja").write_text("<|im_start|>" * length)
            rig.deploy(model={"model": str(path), "seed": length})
            await rig.start_engine("model")
            counts.append((await rig.http.post("/tokenize", json=body)).json()["count"])
    assert counts[0] * 5 == counts[1] * 3
