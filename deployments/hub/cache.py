"""What this node's Hub cache holds of a repository. Nothing here uses the network."""

import json
import uuid
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from deployments.hub.repos import Repo

SMALL_FILES = [
    *("*config.json", "params.json", "*.index.json", "*.py"),
    *("tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*tiktoken*", "*_tokens*.json"),
    *("chat_template.*", "SYSTEM_PROMPT.txt"),
]
"""Patterns for a model's configs, code, tokenizer and chat template."""
IN_SUBFOLDERS = "*/*"
_WEIGHTS = ("*.safetensors", "*model.bin", "*.pt", "*.gguf")


@dataclass(frozen=True)
class SmallFiles:
    commit: str
    contents: dict[str, bytes]


def holds(repo: Repo) -> bool:
    """Whether all that is needed is here. An interrupted download does not count."""
    if (folder := _snapshot(repo)) is None:
        return False
    if repo.download_dir:
        folder = _folder_of(repo, repo.download_dir) / "snapshots" / folder.name
    return not repo.needs_weights or _has_weights(folder)


def shards_in(index: Path) -> set[str]:
    return set(json.loads(index.read_bytes()).get("weight_map", {}).values())


def read_small_files(repo: Repo) -> SmallFiles | None:
    if (folder := _snapshot(repo)) is None:
        return None
    paths = [path for path in folder.iterdir() if _matches(path, SMALL_FILES)]
    return SmallFiles(folder.name, {path.name: path.read_bytes() for path in paths})


def write_small_files(repo: Repo, files: SmallFiles) -> None:
    folder = _folder_of(repo, constants.HF_HUB_CACHE)
    # Without a config the snapshot does not count, so no reader meets half of it.
    for name in sorted(
        files.contents, key=lambda name: name.endswith(("config.json", "params.json"))
    ):
        _write_at_once(folder / "snapshots" / files.commit / name, files.contents[name])
    if repo.revision != files.commit:
        _write_at_once(folder / "refs" / (repo.revision or "main"), files.commit.encode())


def _snapshot(repo: Repo) -> Path | None:
    """The folder with the small files, if it has them all."""
    try:
        folder = snapshot_download(
            repo.name,
            revision=repo.revision,
            allow_patterns=SMALL_FILES,
            ignore_patterns=IN_SUBFOLDERS,
            local_files_only=True,
        )
    except LocalEntryNotFoundError:
        return None
    names = {path.name for path in Path(folder).iterdir()}
    is_only_a_tokenizer = "tokenizer_config.json" in names and not repo.needs_weights
    has_config = names & {"config.json", "params.json", "adapter_config.json"}
    return Path(folder) if has_config or is_only_a_tokenizer else None


def _has_weights(folder: Path) -> bool:
    indexes = [shards_in(index) for index in folder.glob("*.index.json")]
    if any(shards and all((folder / name).exists() for name in shards) for shards in indexes):
        return True
    whole = (path for path in folder.glob("*") if path.name not in set().union(*indexes))
    return any(_matches(path, _WEIGHTS) and "-of-" not in path.name for path in whole)


def _matches(path: Path, patterns: list[str] | tuple[str, ...]) -> bool:
    return path.is_file() and any(fnmatch(path.name, pattern) for pattern in patterns)


def _folder_of(repo: Repo, cache: str) -> Path:
    return Path(cache, "--".join(["models", *repo.name.split("/")])).expanduser()


def _write_at_once(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    draft.write_bytes(content)
    draft.replace(path)
