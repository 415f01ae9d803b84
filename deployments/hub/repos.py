"""Which of the Hub's repositories each part of a start reads."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id


@dataclass(frozen=True)
class Repo:
    name: str
    revision: str | None = None
    load_format: str | None = None
    """vLLM's, if the weights are needed too."""
    download_dir: str | None = None
    """Where the weights go, if not in the Hub's cache."""

    @property
    def needs_weights(self) -> bool:
        return self.load_format not in (None, "dummy")


def without_weights(model: Any) -> list[Repo]:
    """For the builder, a Gateway or AdaptiveCompute. `model` is vLLM's options or `ModelConfig`."""
    revision = _pinned(model.revision)
    # A config in another repository has a commit of its own.
    config_revision = _pinned(getattr(model, "_hf_config_revision", None)) or revision
    return _on_the_hub(
        Repo(model.hf_config_path or model.model, config_revision),
        Repo(model.tokenizer or model.model, _pinned(model.tokenizer_revision) or revision),
    )


def of_an_engine(args: argparse.Namespace) -> list[Repo]:
    loading = args.load_format, args.download_dir
    draft = args.speculative_config or {}
    extras = [Repo(draft.get("model") or "", draft.get("revision"), *loading)]
    extras += [Repo(adapter.path, None, "auto") for adapter in args.lora_modules or ()]
    # A draft "model" with no owner names a method, such as ngram.
    extras = [repo for repo in extras if "/" in repo.name]
    model = Repo(args.model, args.revision, *loading)
    others = [repo for repo in without_weights(args) if repo != Repo(model.name, model.revision)]
    return _on_the_hub(model, *others, *extras)


def _pinned(revision: str | None) -> str | None:
    """An engine's config names a branch, but also carries the commit that the engine loaded."""
    return getattr(revision, "resolved", revision)


def _on_the_hub(*repos: Repo) -> list[Repo]:
    return [repo for repo in dict.fromkeys(repos) if _is_a_hub_name(repo.name)]


def _is_a_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not Path(name).exists()
