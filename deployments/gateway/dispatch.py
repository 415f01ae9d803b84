"""Send a request through AdaptiveCompute if it may exit early, and to the engines if not."""

import itertools
from dataclasses import dataclass, field, replace
from functools import partial

from cachetools import LRUCache

from cluster.messages import LoopProgress, LoopReport
from cluster.routing.choice import least_loaded
from cluster.routing.failover import with_failover
from cluster.routing.load import Load
from cluster.stream import Deliver, Delta, GenerationRequest, TokenSource
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer

_MOST_CHOICES_AHEAD = 64
"""An AdaptiveCompute replica has one core, so a very large group of choices is shared out."""
_CHOICE_GROUPS_KEPT = 1024


@dataclass
class _LoopStream:
    request: GenerationRequest
    reports: list[LoopReport] = field(default_factory=list)
    link: tuple[Member, Peer[TokenSource]] | None = None
    deaths: int = 0
    engine: str | None = None
    """The engine that has the tokens so far in its cache."""


class Dispatcher:
    """If its AdaptiveCompute replica is lost, a request's loop resumes on another.

    It goes on without the loop if no replica is up, or once two have died under it.
    """

    def __init__(
        self, engines: TokenSource, adaptive: Fleet[TokenSource], config_hash: str = ""
    ) -> None:
        self._engines = engines
        self._adaptive = adaptive
        self._config_hash = config_hash
        self._sent = Load()
        self._turns = itertools.count()
        self._replica_of_group: LRUCache[str, str] = LRUCache(_CHOICE_GROUPS_KEPT)

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        if request.adaptive is None:
            return await self._engines.generate(request, deliver)
        stream = _LoopStream(request)
        first, again = partial(self._attempt, stream), partial(self._attempt_again, stream)
        return await with_failover(request, deliver, first, again)

    async def wait_for_a_loop(self) -> None:
        await self._adaptive.wait_until(self.loop_replicas)

    def close(self) -> None:
        self._adaptive.close()

    def loop_replicas(self) -> list[str]:
        running = (m for m in self._adaptive.listed.values() if m.id in self._adaptive.linked)
        return [member.id for member in running if member.config_hash == self._config_hash]

    def _choose(self, replicas: list[str], choice_group: str | None) -> str:
        """The lightest replica, except that one replica routes all the choices of a prompt.

        They come too quickly for one replica to learn to which rank another sent the prompt.
        """
        streams = self._sent.requests
        chosen = least_loaded(replicas, streams.__getitem__, next(self._turns))
        if choice_group is not None:
            home = self._replica_of_group.get(choice_group, chosen)
            if home in replicas and streams[home] - streams[chosen] < _MOST_CHOICES_AHEAD:
                chosen = home
            self._replica_of_group[choice_group] = chosen
        return chosen

    async def _attempt(
        self, stream: _LoopStream, rest: GenerationRequest, deliver: Deliver
    ) -> None:
        def receive(delta: Delta) -> None:
            stream.engine = delta.engine
            if delta.report:
                stream.reports.append(delta.report)
            deliver(delta)

        fleet = self._adaptive
        await fleet.wait_until(lambda: not fleet.relinking or self.loop_replicas())
        if stream.deaths >= 2 or not (replicas := self.loop_replicas()):
            return await self._engines.generate(rest, receive)
        replica = self._choose(replicas, rest.choice_group)
        _, peer = stream.link = fleet.linked[replica]
        with self._sent.add(replica, 0):
            request = _for_the_loop(stream, rest)
            return await peer.stream(TokenSource.generate, request, deliver=receive)

    async def _attempt_again(
        self, stream: _LoopStream, rest: GenerationRequest, deliver: Deliver
    ) -> None:
        if stream.link:
            stream.deaths += await self._adaptive.has_died(*stream.link)
        rest = replace(rest, failover="loop_lost", engine=stream.engine)
        await self._attempt(stream, rest, deliver)


def _for_the_loop(stream: _LoopStream, rest: GenerationRequest) -> GenerationRequest:
    """The loop must know which tokens are the prompt, and which it has already delivered."""
    prompt_length = len(stream.request.core.prompt_token_ids or ())
    if not (delivered := (rest.core.prompt_token_ids or [])[prompt_length:]):
        return rest
    progress = LoopProgress(delivered, list(stream.reports))
    whole = stream.request.continued(rest.id, [])
    return replace(whole, progress=progress, engine=rest.engine)
