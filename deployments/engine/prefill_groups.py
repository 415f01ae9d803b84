"""What a rank needs when prefill and decode run apart: an address for NIXL, and links."""

import os

from cluster.config import PREFILL_ENGINE, PrefillRouting, deployment_name
from cluster.routing.pool import EnginePool
from cluster.routing.remote_prefill import RemotePrefill
from cluster.transport import discovery
from deployments.engine.core import Core
from deployments.engine.gang import reserve_port


def prepare_nixl(rank: int) -> None:
    """Call this before the core starts. `rank` is its place in its group."""
    host = os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", os.environ["VLLM_HOST_IP"])
    # vLLM adds the rank to a fixed port, so two groups on one node would collide.
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(reserve_port(host) - rank)
    if host == "127.0.0.1":  # UCX would offer the KV cache on every interface.
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    # NIXL can move a hybrid model's state only in this layout.
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")


class PrefillGroups(RemotePrefill):
    """A decode rank's links to the prefill groups."""

    def __init__(self, core: Core, routing: PrefillRouting, model: str) -> None:
        self._fleet = discovery.follow(deployment_name(PREFILL_ENGINE, model))
        self._routing = routing
        super().__init__(core, self._new_pool(), routing["min_tokens"])

    def follow(self, routing: PrefillRouting) -> None:
        """A redeploy may replace the prefill groups, and leave this rank running."""
        if routing != self._routing:
            self._routing = routing
            self.ranks, self.min_tokens = self._new_pool(), routing["min_tokens"]

    def _new_pool(self) -> EnginePool:
        routing = self._routing
        return EnginePool(self._fleet, routing["config_hash"], by_cache=routing["by_cache"])
