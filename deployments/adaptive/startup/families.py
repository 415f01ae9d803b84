"""The known families of reasoning models, and how to recognise each by chat template or name."""

import re
from dataclasses import dataclass

_TAGS = ("<think>", "</think>")
_DEEPSEEK_TURN = "\uff5cAssistant\uff5c"


@dataclass(frozen=True, slots=True)
class Family:
    parser: str
    """The name of vLLM's reasoning parser."""
    markers: tuple[str, str] | None = _TAGS
    switch: str = "enable_thinking"
    """The chat template's variable that switches thinking on and off."""
    call_start: str | None = "<tool_call>"
    """What begins a tool call, if the parser lets that end the thinking."""
    starts_in_reasoning: bool = True
    """Whether the parser takes output for reasoning even if no marker has opened the thinking."""


R1 = Family("deepseek_r1", call_start=None)
# SmolLM3 needs Qwen3's parser. Its system prompt quotes `</think>`, which `deepseek_r1` takes
# for the end of the thinking; `qwen3` looks at the last turn only.
QWEN3 = Family("qwen3")
GLM = Family("glm47")
DEEPSEEK_V3 = Family("deepseek_v3", switch="thinking", call_start=None)
GEMMA4 = Family(
    "gemma4", ("<|channel>", "<channel|>"), call_start="<|tool_call>", starts_in_reasoning=False
)
KIMI_K2 = Family("kimi_k2", switch="thinking", call_start="<|tool_calls_section_begin|>")
MAGISTRAL = Family(
    "mistral", ("[THINK]", "[/THINK]"), call_start="[TOOL_CALLS]", starts_in_reasoning=False
)
GPT_OSS = Family("openai_gptoss", None)

FAMILIES = (R1, QWEN3, GLM, DEEPSEEK_V3, GEMMA4, KIMI_K2, MAGISTRAL, GPT_OSS)

# The first match wins. The patterns are narrow because a false match is costly: on a model that
# never thinks, most parsers would report the whole answer as reasoning.
_BY_NAME = (
    (r"deepseek[-_]r1|r1[-_]distill", R1),
    (r"qwen3.*(instruct|coder|base|embedding|reranker)", None),
    (r"(smollm3|glm|deepseek[-_]v3).*base", None),
    (r"qwen3|smollm3", QWEN3),
    (r"glm[-_]?(4\.[5-7]|5)", GLM),
    (r"deepseek[-_]v3[._]1", DEEPSEEK_V3),
    (r"gemma[-_]?4[-_].*[-_]it\b", GEMMA4),
    (r"kimi[-_]k2([-_]thinking|\.5)", KIMI_K2),
    (r"magistral", MAGISTRAL),
    (r"gpt[-_]oss", GPT_OSS),
)


def family_by_name(model: str) -> Family | None:
    for pattern, family in _BY_NAME:
        if re.search(pattern, model, re.IGNORECASE):
            return family
    return None


def family_by_parser(parser: str | None) -> Family | None:
    parser = "glm47" if parser == "glm45" else parser  # Two names for one class.
    return next((family for family in FAMILIES if family.parser == parser), None)


def family_by_template(template: str) -> Family | None:
    if "<|channel|>" in template and "<|message|>" in template:
        return GPT_OSS
    if "<|channel>" in template:
        return GEMMA4
    if "[THINK]" in template:
        return MAGISTRAL
    # These two leave it to the model to open its thinking, so the tag shows only in past turns.
    if "[gMASK]" in template and "<think>" in template:
        return GLM
    if "<|im_middle|>" in template and "<think>" in template:
        return KIMI_K2

    new_turn = template.rpartition("add_generation_prompt")[2]
    if "<|im_start|>" in template:
        return QWEN3 if "<think>" in new_turn else None
    # `deepseek_r1` treats all output as thinking, so it suits only models that always think.
    if "</think>" in new_turn:
        # Later DeepSeeks, which call tools in DSML, have other parsers and other defaults.
        is_v3 = _DEEPSEEK_TURN in template and "DSML" not in template
        return DEEPSEEK_V3 if is_v3 and "thinking" in new_turn else None
    is_first_r1_template = _DEEPSEEK_TURN in template and "</think>" in template
    return R1 if "<think>" in new_turn or is_first_r1_template else None
