"""Send a request through AdaptiveCompute if it asks for the loop, and straight on if not."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial

from cluster.messages import LoopProgress, LoopReport
from cluster.routing.choice import Load, least_loaded
from cluster.routing.failover import MAX_ATTEMPTS, with_failover
from cluster.stream import Delta, GenerationRequest, TokenSource
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer

_MOST_CHOICES_AHEAD = 64
"""A loop replica has one core, so a request with very many choices is shared out."""


@dataclass
class _Stream:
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
        self._last_prompt: list[int] | None = None
        self._last_replica = ""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if request.adaptive is None:
            return self._engines.generate(request)
        stream = _Stream(request)
        first, again = partial(self._attempt, stream), partial(self._attempt_again, stream)
        return with_failover(request, first, again, MAX_ATTEMPTS)

    def loop_replicas(self) -> list[str]:
        running = (m for m in self._adaptive.listed.values() if m.id in self._adaptive.linked)
        return [member.id for member in running if member.config_hash == self._config_hash]

    def _choose(self, replicas: list[str], prompt: list[int] | None) -> str:
        """The lightest replica, except that one replica routes all the choices of a prompt.

        They come in a row, too quickly for one replica to learn where another sent the prompt.
        """
        streams, last = self._sent.requests, self._last_replica
        chosen = least_loaded(replicas, streams.__getitem__, next(self._turns))
        # vLLM gives the choices one list. Separate requests that are equal still spread.
        is_another_choice = bool(prompt) and prompt is self._last_prompt and last in replicas
        if is_another_choice and streams[last] - streams[chosen] < _MOST_CHOICES_AHEAD:
            chosen = last
        self._last_prompt, self._last_replica = prompt, chosen
        return chosen

    async def _attempt(
        self, stream: _Stream, rest: GenerationRequest
    ) -> AsyncGenerator[Delta, None]:
        fleet = self._adaptive
        await fleet.wait_until(lambda: not fleet.relinking or self.loop_replicas())
        if (replicas := self.loop_replicas()) and stream.deaths < 2:
            replica = self._choose(replicas, rest.core.prompt_token_ids)
            _, peer = stream.link = fleet.linked[replica]
            deltas = peer.stream(TokenSource.generate, _for_the_loop(stream, rest))
        else:
            replica, deltas = "", self._engines.generate(rest)
        with self._sent.add(replica, 0):
            async with aclosing(deltas):
                async for delta in deltas:
                    stream.engine = delta.engine
                    if delta.report:
                        stream.reports.append(delta.report)
                    yield delta

    async def _attempt_again(
        self, stream: _Stream, rest: GenerationRequest
    ) -> AsyncGenerator[Delta, None]:
        if stream.link:
            stream.deaths += await self._adaptive.has_died(*stream.link)
        rest = replace(rest, failover="loop_lost", engine=stream.engine)
        async with aclosing(self._attempt(stream, rest)) as deltas:
            async for delta in deltas:
                yield delta


def _for_the_loop(stream: _Stream, rest: GenerationRequest) -> GenerationRequest:
    """The loop must know which tokens are the prompt, and which it has already delivered."""
    prompt_length = len(stream.request.core.prompt_token_ids or ())
    if not (delivered := (rest.core.prompt_token_ids or [])[prompt_length:]):
        return rest
    progress = LoopProgress(delivered, list(stream.reports))
    whole = stream.request.continued(rest.id, [])
    return replace(whole, progress=progress, engine=rest.engine, shortcut=rest.shortcut)
