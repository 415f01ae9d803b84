"""Calls and streams over a link. `Endpoint` serves an object's methods; `Peer` calls them.

Both are generic in the Protocol that lists those methods: see `cluster/services.py`. A streaming
method takes, as its last argument, the function to which it delivers its items.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, TypeVarTuple

from cluster.messages import Crash, LoopReport, RankLoad, TenantsServed
from cluster.stream import Delta, GenerationFailed, Receiver
from cluster.transport.link import Address, Link, listen
from cluster.transport.uploads import ReceivedUploads, Uploader

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput

logger = logging.getLogger("ray.serve")

Service = TypeVar("Service")
Args = TypeVarTuple("Args")
Reply = TypeVar("Reply")

MAX_BACKLOG_BYTES = 256 * 2**20
"""A core steps for all its clients and cannot wait for one, so a client this far behind is cut."""


class PeerLost(ConnectionError):
    """The link closed before the reply was complete."""


class Call(NamedTuple):
    id: int
    method: str
    args: tuple[Any, ...]
    is_stream: bool = False
    model: str = ""


class Cancel(NamedTuple):
    id: int


class EngineStep(NamedTuple):
    """What one step of one engine added to the streams of one link."""

    engine: str
    timestamp: float
    outputs: list[tuple[int, EngineCoreOutput, LoopReport | None]]
    """Each with the id of its call. The last of a stream ends that call."""


class Item(NamedTuple):
    """An item of a stream of anything but deltas."""

    id: int
    value: Any


class Return(NamedTuple):
    id: int
    value: Any = None
    error: GenerationFailed | None = None


class Notice(NamedTuple):
    value: RankLoad | Crash | TenantsServed


class Endpoint(Generic[Service]):
    """Serves `service`'s methods. What a client started is cancelled when its link closes."""

    address: Address

    def __init__(self, service: Service) -> None:
        self._services: list[object] = [service]
        self.by_model: dict[str, object] = {}
        """One more service for each model, which a `Peer` for that model reaches."""
        self._links: set[Link] = set()
        self._notices: dict[type, Notice] = {}

    def also_serve(self, service: object) -> None:
        """Offer a second Protocol at the same address. The two share no method's name."""
        self._services.append(service)

    async def start(self, host: str) -> None:
        self._server, self.address = await listen(host, self._serve)

    def publish(self, notice: RankLoad | Crash | TenantsServed) -> None:
        """Set `Peer.notice`, `.crash` or `.tenants` at every client, present and future."""
        self._notices[type(notice)] = message = Notice(notice)
        for link in self._links:
            link.send(message)

    def close(self) -> None:
        self._server.close()
        for link in self._links:
            link.close()

    async def _serve(self, link: Link) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}
        uploads = ReceivedUploads()

        def start(call: Call) -> None:
            call = call._replace(args=uploads.resolve(call.args))
            tasks[call.id] = asyncio.create_task(self._answer(link, call))
            tasks[call.id].add_done_callback(partial(tasks.pop, call.id))

        self._links.add(link)
        for notice in self._notices.values():
            link.send(notice)
        try:
            async for frame in link.frames():
                for message in frame:
                    if isinstance(message, Call):
                        start(message)
                    elif not isinstance(message, Cancel):
                        uploads.take(message)
                    elif message.id in tasks:
                        tasks[message.id].cancel()
        finally:
            self._links.discard(link)
            for task in tasks.values():
                task.cancel()

    async def _answer(self, link: Link, call: Call) -> None:
        call_id, has_finished = call.id, False

        def deliver(item: Any) -> None:
            nonlocal has_finished
            if isinstance(item, Delta):
                has_finished = item.is_last
                _step_of(item, link).outputs.append((call_id, item.output, item.report))
            else:
                link.send(Item(call_id, item))

        await link.drain()  # A client that does not keep up with its replies starts no more work.
        try:
            service = self._service_for(call)
            args = (*call.args, deliver) if call.is_stream else call.args
            reply = Return(call_id, await getattr(service, call.method)(*args))
        except GenerationFailed as failure:
            reply = Return(call_id, error=failure)
        except Exception as error:
            # Errors travel as text: some of vLLM's do not unpickle.
            logger.exception("%s failed.", call.method)
            reply = Return(call_id, error=GenerationFailed(str(error), "internal"))
        if not has_finished:
            link.send(reply)

    def _service_for(self, call: Call) -> object:
        for service in (*self._services, self.by_model.get(call.model)):
            if hasattr(service, call.method):
                return service
        raise GenerationFailed(f"This replica does not serve {call.method} for that model yet.")


def _step_of(delta: Delta, link: Link) -> EngineStep:
    """The message for the delta's step. A step's deltas are delivered in a row, with no wait."""
    step = link.last_queued
    if type(step) is EngineStep and (step.timestamp, step.engine) == (
        delta.timestamp,
        delta.engine,
    ):
        return step
    if link.backlog_bytes > MAX_BACKLOG_BYTES and not link.closed:
        logger.warning("Closing a link, as its client does not read its tokens.")
        link.abort()
    link.send(step := EngineStep(delta.engine, delta.timestamp, []))
    return step


class Peer(Generic[Service]):
    """The client of one `Endpoint`. Replies arrive only while `run` does."""

    def __init__(self, link: Link, model: str = "") -> None:
        self.notice: RankLoad | None = None
        """What the endpoint last published."""
        self.crash: Crash | None = None
        self.tenants: frozenset[str] = frozenset()
        self._link, self._model = link, model
        self._uploader = Uploader(link)
        self._call_ids = itertools.count(1)
        self._calls: dict[int, Receiver[Any]] = {}
        """The calls that have yet to end at the endpoint."""

    async def run(self) -> None:
        """Deliver replies until the link closes."""
        try:
            async for frame in self._link.frames():
                for message in frame:
                    self._take(message)
        finally:
            for receiver in self._calls.values():
                receiver.end(error=PeerLost())

    def close(self) -> None:
        self._link.abort()

    def tell(self, method: Callable[[Service, *Args], Awaitable[None]], *args: *Args) -> None:
        """Call without waiting. The call is lost if the link is."""
        self._link.send(Call(next(self._call_ids), method.__name__, args, model=self._model))

    async def call(
        self, method: Callable[[Service, *Args], Awaitable[Reply]], *args: *Args
    ) -> Reply:
        """The endpoint finishes the call even if the caller stops waiting."""
        call = Call(next(self._call_ids), method.__name__, args, model=self._model)
        return await self._send(call, Receiver(lambda _: None))

    async def stream(
        self,
        method: Callable[[Service, *Args, Callable[[Reply], None]], Awaitable[None]],
        *args: *Args,
        deliver: Callable[[Reply], None],
    ) -> None:
        """Pass on what the remote method delivers, until it returns. Cancelling this cancels it."""
        async with self._uploader.by_reference(args) as sent:
            call = Call(next(self._call_ids), method.__name__, sent, True, self._model)
            await self._send(call, Receiver(deliver))

    async def _send(self, call: Call, receiver: Receiver[Any]) -> Any:
        await self._link.drain()
        if self._link.closed:
            raise PeerLost
        self._calls[call.id] = receiver
        self._link.send(call)
        try:
            return await receiver.ended
        finally:
            if self._calls.pop(call.id, None) and call.is_stream:
                self._link.send(Cancel(call.id))

    def _take(self, message: EngineStep | Item | Return | Notice) -> None:
        calls = self._calls
        match message:
            case EngineStep(engine, timestamp, outputs):
                for call_id, output, report in outputs:
                    if receiver := calls.get(call_id):
                        delta = Delta(output, engine, timestamp, report)
                        # Ask first: the receiver may put a report of its own on the delta.
                        is_last = output.finish_reason is not None and delta.is_last
                        receiver.put(delta)
                        if is_last:
                            calls.pop(call_id).end()
            case Item(call_id, value) if call_id in calls:
                calls[call_id].put(value)
            case Return(call_id, value, error) if call_id in calls:
                calls.pop(call_id).end(value, error)
            case Notice(Crash() as crash):
                self.crash = crash
            case Notice(TenantsServed(names)):
                self.tenants = names
            case Notice(RankLoad() as load):
                self.notice = load
