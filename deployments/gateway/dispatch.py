"""Send a request through AdaptiveCompute if it asks for the loop, and straight on if not."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing

from cluster.failover import with_failover
from cluster.fleet import Fleet
from cluster.routing import Load, least_loaded
from cluster.stream import Delta, GenerationRequest, TokenSource


class Dispatcher:
    """The loop only saves tokens, so without a replica to run it a request goes on without it."""

    def __init__(self, engines: TokenSource, adaptive: Fleet) -> None:
        self._engines = engines
        self._adaptive = adaptive
        self._sent = Load()
        self._turns = itertools.count()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if request.adaptive is None:
            return self._engines.generate(request)
        return with_failover(request, self._through_the_loop, self._engines.generate)

    async def _through_the_loop(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        replicas = [name for name in self._adaptive.listed if name in self._adaptive.linked]
        if not replicas:
            return
        replica = least_loaded(replicas, self._sent.tokens.__getitem__, next(self._turns))
        _, peer = self._adaptive.linked[replica]
        with self._sent.add(replica, 0):
            async with aclosing(peer.stream("generate", request)) as deltas:
                async for delta in deltas:
                    yield delta
