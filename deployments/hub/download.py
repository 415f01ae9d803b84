"""Download a repository's files, and tell a fault of the Hub from its refusal.

vLLM cannot: it reports either as a wrong setting, or goes on as if the file did not exist.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from deployments.hub.cache import IN_SUBFOLDERS, SMALL_FILES, shards_in
from deployments.hub.repos import Repo

_REPLY_TIMEOUT_S = 10
_INDEX = "model.safetensors.index.json"
_MAY_PASS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_DISK_FAULT = re.compile(
    rf"\(os error ({errno.EACCES}|{errno.ENOSPC}|{errno.EROFS}|{errno.EDQUOT})\)"
)
"""The storage's client is written in Rust, and gives such a fault only as text."""

Token = str | bool | None


class HubIsDown(Exception):
    """Another try may work."""


class HubRefused(Exception):
    """Another try would get the same answer."""


def download(repo: Repo, token: Token) -> None:
    """Bring what is needed of `repo` into the cache. Raises `HubIsDown` or `HubRefused`."""
    with _telling_faults_apart():
        names = _file_names(repo, token)
    fetch = partial(snapshot_download, repo.name, token=token)
    # vLLM may not need a file that is refused, and says so itself if the disk is full or read-only.
    with suppress(HubRefused, OSError), _telling_faults_apart():
        with disable_progress_bars():
            folder = fetch(
                revision=repo.revision, allow_patterns=SMALL_FILES, ignore_patterns=IN_SUBFOLDERS
            )
        if weights := _weights_to_fetch(repo, names, Path(folder)):
            fetch(revision=Path(folder).name, allow_patterns=weights, cache_dir=repo.download_dir)


def _file_names(repo: Repo, token: Token) -> list[str]:
    """Asks for a file and for the list, as the Hub guards and rations the two separately."""
    with suppress(RemoteEntryNotFoundError):
        url = hf_hub_url(repo.name, "config.json", revision=repo.revision)
        get_hf_file_metadata(url, token=token, timeout=_REPLY_TIMEOUT_S)
    info = model_info(repo.name, revision=repo.revision, token=token, timeout=_REPLY_TIMEOUT_S)
    return [file.rfilename for file in info.siblings or ()]


def _weights_to_fetch(repo: Repo, names: list[str], folder: Path) -> list[str]:
    """The files that vLLM's usual loader would choose. Any other loader downloads its own."""
    if repo.load_format not in ("auto", "hf", "safetensors"):
        return []
    mistrals = [name for name in names if name.startswith("consolidated") and "safetensors" in name]
    if mistrals and repo.load_format == "auto":
        return mistrals
    if _INDEX in names:
        return [_INDEX, *shards_in(folder / _INDEX)]
    return [name for name in names if name in ("model.safetensors", "adapter_model.safetensors")]


@contextmanager
def _telling_faults_apart() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _MAY_PASS:
            raise HubIsDown(f"status {status}") from error
        raise HubRefused(f"The Hub answered {status}. {_advice_for(error)}") from error
    except Exception as error:  # From the Hub's client, its transport or its storage's own client.
        if disk := _DISK_FAULT.search(str(error)):
            raise OSError(int(disk[1]), str(error)) from error
        is_of_this_node = isinstance(error, OSError) and error.errno
        if is_of_this_node and not isinstance(error, ConnectionError | TimeoutError):
            raise
        raise HubIsDown(" ".join(f"{type(error).__name__}: {error}".split())[:200]) from error


def _advice_for(error: HfHubHTTPError) -> str:
    if isinstance(error, GatedRepoError):
        return "The model is gated: accept its terms there, and set HF_TOKEN to a valid token."
    if isinstance(error, RevisionNotFoundError):
        return "It has no such revision."
    return "Check the name. If the model is private, set HF_TOKEN to a valid token."
