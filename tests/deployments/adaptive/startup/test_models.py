import json

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager

from deployments.adaptive.startup.families import family_by_name
from deployments.adaptive.startup.models import family_of
from tests.deployments.adaptive.scripted import MODEL, chat_prompt, encode, tokenizer

CHATML = "{% if add_generation_prompt %}<|im_start|>assistant\n"
DEEPSEEK = "{% if add_generation_prompt %}<\uff5cAssistant\uff5c>"
STRIPS_OLD_THINKING = "{{ content.split('</think>')[-1] }}"
THINK_TOKENS = {"1": {"content": "<think>"}, "2": {"content": "</think>"}}


def parser_of(family):
    """None for a model that does not think between markers."""
    return family.parser if family and family.markers else None


@pytest.mark.parametrize(
    ("template", "tokens", "parser"),
    [
        (CHATML + "{% if not enable_thinking %}<think>\n\n</think>", THINK_TOKENS, "qwen3"),
        (CHATML + "<think>\n", THINK_TOKENS, "qwen3"),
        (DEEPSEEK + "<think>\n", THINK_TOKENS, "deepseek_r1"),
        (STRIPS_OLD_THINKING + DEEPSEEK, THINK_TOKENS, "deepseek_r1"),
        (STRIPS_OLD_THINKING + CHATML, THINK_TOKENS, None),  # as Qwen3-Instruct, which never thinks
        (DEEPSEEK, THINK_TOKENS, None),
        (DEEPSEEK + "<think>\n", {}, None),  # The parser would refuse to start.
    ],
)
def test_a_local_fine_tune_is_recognised_by_its_template(tmp_path, template, tokens, parser):
    config = {"chat_template": template, "added_tokens_decoder": tokens}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert parser_of(family_of(str(tmp_path))) == parser


@pytest.mark.parametrize(
    ("model", "parser"),
    [
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "deepseek_r1"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "deepseek_r1"),
        ("Qwen/Qwen3-30B-A3B", "qwen3"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", None),
        ("HuggingFaceTB/SmolLM3-3B", "qwen3"),
        ("Qwen/Qwen3.5-9B", "qwen3"),
        ("zai-org/GLM-4.7-Flash", "glm47"),
        ("zai-org/GLM-4.5-Base", None),
        ("zai-org/GLM-4-9B-0414", None),
        ("deepseek-ai/DeepSeek-V3.1-Terminus", "deepseek_v3"),
        ("deepseek-ai/DeepSeek-V3-0324", None),
        ("google/gemma-4-31B-it", "gemma4"),
        ("google/gemma-3-4b-it", None),
        ("moonshotai/Kimi-K2-Thinking", "kimi_k2"),
        ("moonshotai/Kimi-K2-Instruct", None),
        ("mistralai/Magistral-Small-2509", "mistral"),
        ("openai/gpt-oss-20b", None),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", None),
    ],
)
def test_families_are_known_by_name(model, parser):
    assert parser_of(family_by_name(model)) == parser


@pytest.mark.parametrize(
    ("question", "output", "parts"),
    [
        (lambda: chat_prompt(), "<think>Hm.</think>Use <think>.", ("Hm.", "Use <think>.")),
        (lambda: chat_prompt(enable_thinking=False), "Four.", (None, "Four.")),
    ],
    ids=["thinking", "not thinking"],
)
def test_vllm_reads_smollm3_rightly_with_the_parser_we_choose(question, output, parts):
    parser = ReasoningParserManager.get_reasoning_parser(family_of(MODEL).parser)(tokenizer())
    prompt = encode(question())
    assert parser.is_reasoning_end(prompt) == (parts[0] is None)
    parser.set_prompt_token_ids(prompt)
    assert parser.extract_reasoning(output, ChatCompletionRequest(messages=[])) == parts
