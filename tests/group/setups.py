"""The servers and loads that the driver knows by name."""

from dataclasses import dataclass, replace

import yaml

from tests.rehearsal.gpus import ROOT
from tests.rehearsal.models import HYBRID, QWEN3_MOE, SLIDING_WINDOW

LONG_PROMPT_TOKENS = 16_000


@dataclass(frozen=True)
class Setup:
    """One group, and clients that each send their next request when the last has ended.

    Give `requests` to run that many from start to end, or `window` to look at a steady state.
    """

    settings: dict
    """As a Serve config's `args`. Early exit is always enabled in them."""
    chains: int
    """How many requests are open at once."""
    requests: int = 0
    window: int = 0
    """How many steps to count, with every chain begun at a random point of its run."""
    same_arrivals: bool = True
    """Whether new requests join the window at the same steps with early exit on as with it off.
    If not, early exit ends more requests, so more prompts come in."""
    kv_fill: float | None = None
    """What share of the KV cache the chains need on average, with early exit off. Above 1, they
    do not fit. Unset: the cache takes what memory the GPU has left."""
    settles: bool = True
    """If not, the model is never sure of a probe's answer."""
    longest_run: int | None = None
    """Leave out the recorded runs with more tokens than this."""
    long_every: int = 0
    """One request in this many has a long prompt."""

    def scaled(self, scale):
        """The same load, for `scale` times as long."""
        if self.window:
            return replace(self, window=max(1, round(self.window * scale)))
        return replace(self, requests=max(self.chains, round(self.requests * scale)))


def overlay_args(name):
    service = yaml.safe_load((ROOT / "k8s/overlays" / name / "serve.yaml").read_text())
    return yaml.safe_load(service["spec"]["serveConfigV2"])["applications"][0]["args"]


def _one_rank(model, kv_fill=None, settles=True, **engine):
    settings = {"model": model, "engine": {"max_model_len": 16384, "max_num_seqs": 64} | engine}
    return Setup(settings, 32, requests=64, kv_fill=kv_fill, settles=settles, longest_run=8000)


def _saturated(model, settles=True, **engine):
    """For `--capacity`: runs of every length, and a KV cache with room for about 32 chains."""
    settings = {"model": model, "engine": {"max_model_len": 36864, "max_num_seqs": 128} | engine}
    return Setup(settings, 32, requests=96, kv_fill=1, settles=settles)


_R1, _DENSE = "deepseek-ai/DeepSeek-R1", "Qwen/Qwen3-8B"
_DP8 = {  # The command in docs/guides/microbatches.md.
    "data_parallel_size": 8,
    "enable_expert_parallel": True,
    "all2all_backend": "deepep_low_latency",
    "ubatch_size": 3,
    "dbo_prefill_token_threshold": 256,
}
_DP2 = _DP8 | {"data_parallel_size": 2, "ubatch_size": 2, "dbo_decode_token_threshold": 2}
_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}

SETUPS = {
    "expert-parallel": Setup(overlay_args("expert-parallel"), chains=2048, window=300),
    "dp8": Setup({"model": _R1, "engine": _DP8}, chains=512, window=800),
    "dp8-mtp": Setup({"model": _R1, "engine": _DP8 | _MTP}, chains=512, window=500),
    "dense": _one_rank(_DENSE),
    "sliding-window": _one_rank(SLIDING_WINDOW),
    "mtp": _one_rank(_R1, tensor_parallel_size=8, **_MTP),
    **{f"hybrid-{percent}": _one_rank(HYBRID, percent / 100) for percent in (50, 61, 70, 97)},
    "full-kv": _one_rank(_DENSE, kv_fill=1.3, settles=False),
    "saturated-dense": _saturated(_DENSE),
    "saturated-moe": _saturated(QWEN3_MOE, **_DP2),
    "saturated-hybrid": _saturated(HYBRID),
    "saturated-never-settles": _saturated(_DENSE, settles=False),
}
