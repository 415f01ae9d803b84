"""Calls and streams over a link. `Endpoint` serves an object's methods; `Peer` calls them.

Both are generic in the Protocol that lists those methods: see `cluster/services.py`.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, TypeVarTuple

from cluster.mailbox import Mailbox
from cluster.messages import Crash, LoadByPool
from cluster.stream import Delta, GenerationFailed, GenerationRequest, Shortcut
from cluster.transport.link import Address, Link, listen

logger = logging.getLogger("ray.serve")

Service = TypeVar("Service")
Args = TypeVarTuple("Args")
Reply = TypeVar("Reply")

_TURNS_OF_A_STEP = 3
"""A step's other deltas pass through up to two tasks. Its plain ones wait, to share their frame."""


class PeerLost(ConnectionError):
    """The link closed before the reply was complete."""


class _Kind:
    """A message is (kind, call id, payload). Plain tuples and numbers pickle fastest."""

    CALL, STREAM, CANCEL, ITEM, END, ERROR, NOTICE = range(1, 8)
    PLAIN_DELTA = 8
    """An item that took its request's shortcut. It travels flattened."""


@dataclass(slots=True)
class _End:
    kind: int
    payload: Any

    def result(self) -> Any:
        if self.kind == _Kind.ERROR:
            raise self.payload
        return self.payload


class Endpoint(Generic[Service]):
    """Serves `service`'s methods. What a client started is cancelled when its link closes."""

    address: Address

    def __init__(self, service: Service) -> None:
        self._service = service
        self._others: list[object] = []
        self._links: set[Link] = set()
        self._notice: LoadByPool | Crash | None = None

    def also_serve(self, service: object) -> None:
        """Offer a second Protocol at the same address. The two share no method's name."""
        self._others.append(service)

    async def start(self, host: str) -> None:
        self._server, self.address = await listen(host, self._serve)

    def publish(self, notice: LoadByPool | Crash) -> None:
        """Set `Peer.notice`, or `Peer.crash`, at every client, present and future."""
        self._notice = notice
        for link in self._links:
            link.send((_Kind.NOTICE, 0, notice))

    def close(self) -> None:
        self._server.close()
        for link in self._links:
            link.close()

    async def _serve(self, link: Link) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}

        def start(kind: int, call_id: int, method: str, args: tuple[Any, ...]) -> None:
            tasks[call_id] = asyncio.create_task(self._answer(link, kind, call_id, method, args))
            tasks[call_id].add_done_callback(lambda _: tasks.pop(call_id))

        self._links.add(link)
        link.send((_Kind.NOTICE, 0, self._notice))
        try:
            async for frame in link.frames():
                for kind, call_id, payload in frame:
                    if kind != _Kind.CANCEL:
                        start(kind, call_id, *payload)
                    elif call_id in tasks:
                        tasks[call_id].cancel()
        finally:
            self._links.discard(link)
            for task in tasks.values():
                task.cancel()

    async def _answer(
        self, link: Link, kind: int, call_id: int, method: str, args: tuple[Any, ...]
    ) -> None:
        def send_plain(delta: Delta) -> None:
            link.send((_Kind.PLAIN_DELTA, call_id, delta.flattened()), _TURNS_OF_A_STEP)

        try:
            args, _ = _swap_shortcut(args, send_plain)
            others = (each for each in self._others if hasattr(each, method))
            reply = getattr(next(others, self._service), method)(*args)
            if kind == _Kind.CALL:
                link.send((_Kind.END, call_id, await reply))
                return
            async with aclosing(reply):
                async for item in reply:
                    link.send((_Kind.ITEM, call_id, item))
            link.send((_Kind.END, call_id, None))
        except GenerationFailed as failure:
            link.send((_Kind.ERROR, call_id, failure))
        except Exception as error:
            # Errors travel as text: some of vLLM's do not unpickle.
            logger.exception("%s failed.", method)
            link.send((_Kind.ERROR, call_id, GenerationFailed(str(error), "internal")))


class Peer(Generic[Service]):
    """The client of one `Endpoint`. Replies arrive only while `run` does."""

    def __init__(self, link: Link) -> None:
        self.notice: LoadByPool | None = None
        """What the endpoint last published."""
        self.crash: Crash | None = None
        self._link = link
        self._call_ids = itertools.count(1)
        self._inboxes: dict[int, Mailbox[Any]] = {}
        """Those of the calls that have yet to end at the endpoint."""

    async def run(self) -> None:
        """Deliver replies until the link closes."""
        try:
            async for frame in self._link.frames():
                for kind, call_id, payload in frame:
                    if kind == _Kind.NOTICE:
                        self._take_notice(payload)
                    elif (inbox := self._inboxes.get(call_id)) is None:
                        continue
                    elif kind == _Kind.PLAIN_DELTA:
                        inbox.offer(Delta.from_flat(payload))
                    elif kind == _Kind.ITEM:
                        inbox.put(payload)
                    else:
                        self._inboxes.pop(call_id).put(_End(kind, payload))
        finally:
            for inbox in self._inboxes.values():
                inbox.put(_End(_Kind.ERROR, PeerLost()))

    def close(self) -> None:
        self._link.abort()

    def tell(self, method: Callable[[Service, *Args], Awaitable[None]], *args: *Args) -> None:
        """Call without waiting. The call is lost if the link is."""
        self._link.send((_Kind.CALL, next(self._call_ids), (_name_of(method), args)))

    async def call(
        self, method: Callable[[Service, *Args], Awaitable[Reply]], *args: *Args
    ) -> Reply:
        call_id, inbox = self._open(_Kind.CALL, _name_of(method), args)
        try:
            return (await inbox.get()).result()
        finally:
            self._inboxes.pop(call_id, None)

    async def stream(
        self, method: Callable[[Service, *Args], AsyncGenerator[Reply, None]], *args: *Args
    ) -> AsyncGenerator[Reply, None]:
        """Yield what the remote generator yields. Closing this one closes that one."""
        sent, shortcut = _swap_shortcut(args, None)
        call_id, inbox = self._open(_Kind.STREAM, _name_of(method), sent)
        inbox.shortcut = shortcut
        try:
            while not isinstance(item := await inbox.get(), _End):
                yield item
            item.result()
        finally:
            if self._inboxes.pop(call_id, None):
                self._link.send((_Kind.CANCEL, call_id, None))

    def _take_notice(self, notice: LoadByPool | Crash | None) -> None:
        if isinstance(notice, Crash):
            self.crash = notice
        else:
            self.notice = notice

    def _open(self, kind: int, method: str, args: tuple[Any, ...]) -> tuple[int, Mailbox[Any]]:
        if self._link.closed:
            raise PeerLost
        call_id = next(self._call_ids)
        self._inboxes[call_id] = Mailbox()
        self._link.send((kind, call_id, (method, args)))
        return call_id, self._inboxes[call_id]


def _swap_shortcut(
    args: tuple[Any, ...], shortcut: Shortcut | None
) -> tuple[tuple[Any, ...], Shortcut | None]:
    """A function cannot cross a link, so each end keeps the shortcut for its own side."""
    if not (args and isinstance(request := args[0], GenerationRequest)):
        return args, None
    return (replace(request, shortcut=shortcut), *args[1:]), request.shortcut


def _name_of(method: Callable[..., object] | str) -> str:
    """A bare name works too, but mypy cannot check the call."""
    return method if isinstance(method, str) else method.__name__
