"""Send a request through AdaptiveCompute if it asks for the loop, and straight on if not."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing

from cluster.routing.choice import Load, least_loaded
from cluster.routing.failover import with_failover
from cluster.stream import Delta, GenerationRequest, TokenSource
from cluster.transport.fleet import Fleet


class Dispatcher:
    """If no AdaptiveCompute replica is up, a request is served without the loop."""

    def __init__(
        self, engines: TokenSource, adaptive: Fleet[TokenSource], config_hash: str = ""
    ) -> None:
        self._engines = engines
        self._adaptive = adaptive
        self._config_hash = config_hash
        self._sent = Load()
        self._turns = itertools.count()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if request.adaptive is None:
            return self._engines.generate(request)
        return with_failover(request, self._through_the_loop, self._engines.generate)

    def loop_replicas(self) -> list[str]:
        running = (m for m in self._adaptive.listed.values() if m.id in self._adaptive.linked)
        return [member.id for member in running if member.config_hash == self._config_hash]

    async def _through_the_loop(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if not (replicas := self.loop_replicas()):
            return
        replica = least_loaded(replicas, self._sent.tokens.__getitem__, next(self._turns))
        _, peer = self._adaptive.linked[replica]
        with self._sent.add(replica, 0):
            async with aclosing(peer.stream(TokenSource.generate, request)) as deltas:
                async for delta in deltas:
                    yield delta
