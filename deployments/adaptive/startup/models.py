"""Finding a model's family from the model's files."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

from deployments.adaptive.startup.families import (
    MAGISTRAL,
    Family,
    family_by_name,
    family_by_template,
)

_TOKEN_FILES = ("tokenizer_config.json", "added_tokens.json", "tokenizer.json", "tekken.json")


def family_of(model: str, revision: str | None = None, template: str = "") -> Family | None:
    """The family of `model`, or None. `template` is the operator's chat template, if one is set.

    The chat template decides, so a fine-tune is recognised under any name, and a variant that
    never thinks gets None. If no template can be read, the name decides. This may download the
    tokenizer's files.
    """
    family = family_by_template(template)
    if family is None:
        if own_template := chat_template_of(model, revision):
            family = family_by_template(own_template)
        elif "[THINK]" in _read(model, revision, "SYSTEM_PROMPT.txt"):
            family = MAGISTRAL  # Mistral's own format has no template.
        else:
            return family_by_name(model)
    if family and family.markers and not _has_token(model, revision, family.markers[1]):
        return None
    return family


def chat_template_of(model: str, revision: str | None) -> str:
    """Empty if the model has none, or if its files cannot be read from here."""
    if template := _read(model, revision, "chat_template.jinja"):
        return template
    for name in ("tokenizer_config.json", "chat_template.json"):
        try:
            template = json.loads(_read(model, revision, name)).get("chat_template")
        except ValueError:
            continue
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), "")
        if template:
            return template
    return ""


def _has_token(model: str, revision: str | None, token: str) -> bool:
    return any(f'"{token}"' in _read(model, revision, name) for name in _TOKEN_FILES)


def _read(model: str, revision: str | None, name: str) -> str:
    """The text of one of the model's files. Empty on any error, which vLLM will report later."""
    try:
        if Path(model).is_dir():
            return (Path(model) / name).read_text("utf-8-sig")
        return Path(hf_hub_download(model, name, revision=revision)).read_text("utf-8-sig")
    except Exception:  # The Hub's client raises its own errors, its transport's and the OS's.
        return ""
