"""Choosing vLLM's reasoning parser, without which a model has no thinking markers."""

import json
import re
from pathlib import Path

from huggingface_hub import hf_hub_download

# SmolLM3 needs Qwen3's parser. Its system prompt quotes `</think>`, which `deepseek_r1` takes
# for the end of the thinking; `qwen3` looks at the last turn only.
_PARSERS_BY_NAME = (
    (r"deepseek[-_]r1|r1[-_]distill", "deepseek_r1"),
    (r"qwen3.*(instruct|coder|base|embedding|reranker)", None),
    (r"smollm3.*base", None),
    (r"qwen3|smollm3", "qwen3"),
)


def reasoning_parser_for(model: str, revision: str | None = None) -> str | None:
    """The parser for `model`, a Hub name or a local folder. None if it does not think in tags.

    The chat template decides, so fine-tunes are recognised under any name, and the members of a
    family that never think get no parser. This may download the tokenizer's files. If there is
    no template to be had, the name decides.
    """
    template = _chat_template(model, revision)
    if not template:
        return parser_by_name(model)
    parser = _parser_by_template(template)
    return parser if parser and _has_think_tokens(model, revision) else None


def parser_by_name(model: str) -> str | None:
    """The parser for a model of a known reasoning family. Reads no file."""
    for pattern, parser in _PARSERS_BY_NAME:
        if re.search(pattern, model, re.IGNORECASE):
            return parser
    return None


def _parser_by_template(template: str) -> str | None:
    new_turn = template.rpartition("add_generation_prompt")[2]
    if "<|im_start|>" in template:
        return "qwen3" if "<think>" in new_turn else None
    # `deepseek_r1` takes all output for thinking, so it suits only models that always think.
    if "</think>" in new_turn:
        return None
    is_first_r1_template = "\uff5cAssistant\uff5c" in template and "</think>" in template
    return "deepseek_r1" if "<think>" in new_turn or is_first_r1_template else None


def _chat_template(model: str, revision: str | None) -> str:
    if template := _read(model, revision, "chat_template.jinja"):
        return template
    try:
        config = json.loads(_read(model, revision, "tokenizer_config.json"))
    except ValueError:
        return ""
    template = config.get("chat_template") or ""
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), "")
    return template


def _has_think_tokens(model: str, revision: str | None) -> bool:
    files = ("tokenizer_config.json", "added_tokens.json", "tokenizer.json")
    return any('"</think>"' in _read(model, revision, name) for name in files)


def _read(model: str, revision: str | None, name: str) -> str:
    """A file of the model's, or nothing. Why a model cannot be loaded is for vLLM to report."""
    try:
        if Path(model).is_dir():
            return (Path(model) / name).read_text("utf-8")
        return Path(hf_hub_download(model, name, revision=revision)).read_text("utf-8")
    except Exception:  # The Hub's client raises its own errors, its transport's and the OS's.
        return ""
