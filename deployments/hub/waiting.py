"""Wait until a start has its files, from the Hub or from a cache.

Serve gives up on a start after a few quick tries, and KubeRay never sends the same config again.
So inside a cluster the wait has no end. A command that someone is watching gives up soon.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Sequence

import ray
from huggingface_hub import constants, is_offline_mode
from vllm import envs
from vllm.config import ModelConfig

from deployments.hub import cache, other_nodes
from deployments.hub.download import HubIsDown, HubRefused, Token, download
from deployments.hub.repos import Repo, without_weights
from deployments.patches.offline_hub import back_online, go_offline

logger = logging.getLogger("ray.serve")

_FIRST_PAUSES_S = (1, 2, 4, 8)
_LATER_PAUSE_S = 15


class ModelUnavailable(ValueError):
    """The Hub refused the model, or stayed down for as long as this process may wait."""


def wait_for_files(repos: Sequence[Repo], token: Token, may_wait: bool = True) -> None:
    """Call this before vLLM reads `repos`. If the Hub is down, it leaves this process offline."""
    if not repos or is_offline_mode() or envs.VLLM_USE_MODELSCOPE or envs.VLLM_MODEL_REDIRECT_PATH:
        return
    pauses_s = iter(_pauses_s() if may_wait else ())
    while fault := _fault_in_downloading(repos, token):
        down = f"The model hub at {constants.ENDPOINT} is not available ({fault})"
        if not (missing := [repo.name for repo in repos if not _is_cached(repo)]):
            logger.warning("%s. Starting from the cached files.", down)
            go_offline()
            return
        problem = f"{down}, and {missing[0]} is not fully cached."
        if (pause_s := next(pauses_s, None)) is None:
            raise ModelUnavailable(problem)
        logger.warning("%s Trying again.", problem)
        time.sleep(pause_s)
        back_online()  # Meanwhile, a Gateway may have started another model from the cache.


async def wait_for_tokenizer(model: ModelConfig) -> None:
    """For a replica that has an engine's config, and may be on another node."""

    def wait(repos: Sequence[Repo]) -> None:
        if not all(map(cache.holds, repos)):
            back_online()  # A Gateway outlives the outage during which an earlier model started.
        wait_for_files(repos, model.hf_token)

    await asyncio.to_thread(wait, without_weights(model))


def _pauses_s() -> Iterable[float]:
    is_unattended = (
        ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    )
    later = itertools.repeat(_LATER_PAUSE_S) if is_unattended else ()
    return itertools.chain(_FIRST_PAUSES_S, later)


def _fault_in_downloading(repos: Sequence[Repo], token: Token) -> str:
    for repo in repos:
        try:
            download(repo, token)
        except HubIsDown as fault:
            return str(fault)
        except HubRefused as refusal:
            if not cache.holds(repo):  # A private model that is cached needs no token.
                problem = f"model={repo.name!r} does not exist or cannot be read. {refusal}"
                raise ModelUnavailable(problem) from None
    return ""


def _is_cached(repo: Repo) -> bool:
    if not cache.holds(repo) and not repo.needs_weights and ray.is_initialized():
        other_nodes.copy_small_files(repo)
    return cache.holds(repo)
