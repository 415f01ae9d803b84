"""A pool's copy of every rank's prefix index.

Each rank keeps its own, and sends it and its changes to every pool. So all pools agree, a new one
knows at once what the ranks hold, and what a rank knew goes with it.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace

from cluster.routing.prefixes import NO_MATCH, Match, PrefixIndex, PromptKeys, keys_of
from cluster.services import EngineService
from cluster.stream import GenerationFailed, GenerationRequest
from cluster.transport.fleet import Fleet
from cluster.transport.rpc import Peer, PeerLost
from scheduler_plugin.hints import Lane


class CacheView:
    def __init__(self) -> None:
        self._indexes: dict[str, PrefixIndex] = {}
        self._following: dict[Peer[EngineService], asyncio.Task[None]] = {}

    def follow(self, fleet: Fleet[EngineService]) -> None:
        """Copy the index of each linked rank. Call this whenever the fleet's links change."""
        engines = {peer: engine for engine, (_, peer) in fleet.linked.items()}
        self._indexes = {key: each for key, each in self._indexes.items() if key in fleet.linked}
        self._following = {
            peer: self._following.get(peer) or asyncio.create_task(self._copy(engine, peer))
            for peer, engine in engines.items()
        }

    def with_keys(self, request: GenerationRequest) -> GenerationRequest:
        """Add the prompt's hashes. Probes and continuations need none, as they are pinned."""
        core = request.core
        if request.lane is not Lane.NORMAL or not core.prompt_token_ids:
            return request
        if core.sampling_params.skip_reading_prefix_cache:
            return replace(request, keys=None)
        # A name may be loaded again with other weights, which then have another id.
        adapter, salt = core.lora_request and core.lora_request.lora_int_id, core.cache_salt
        if core.mm_features:  # All images of one size have the same tokens.
            salt = ascii((salt, core.mm_features[0].identifier))
        return replace(request, keys=keys_of(core.prompt_token_ids, salt, adapter))

    def match(self, engine: str, request: GenerationRequest) -> Match:
        index = self._indexes.get(engine)
        return index.match(request.keys) if index and request.keys else NO_MATCH

    def send(self, engine: str, request: GenerationRequest) -> GenerationRequest:
        """Note the prompt now, as the next of a burst is routed before the rank can report it."""
        if request.keys is None or engine not in self._indexes:
            return request
        cached_tokens = self.match(engine, request).tokens
        self._indexes[engine].add(request.keys)
        return replace(request, cached_tokens=cached_tokens)

    async def _copy(self, engine: str, peer: Peer[EngineService]) -> None:
        def apply(change: PrefixIndex | PromptKeys) -> None:
            if isinstance(change, PrefixIndex):
                self._indexes[engine] = change
            elif engine in self._indexes:
                self._indexes[engine].add(change)

        with suppress(PeerLost, GenerationFailed):
            await peer.stream(EngineService.cached_prefixes, deliver=apply)
