"""Read an engine core's outputs without pyzmq's futures, which cost more than relaying a step."""

import asyncio
from typing import Any

import zmq
import zmq.asyncio
from zmq.backend import Socket as BareSocket

from cluster.mailbox import Wakeup

# Plain numbers, as each use of pyzmq's flags runs Python code.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def read_directly(socket: zmq.asyncio.Socket) -> None:
    """Replace the two methods that vLLM's client calls. Call this before it first reads."""
    reader = _Reader(socket)
    socket.recv_multipart, socket.close = reader.recv_multipart, reader.close  # type: ignore


class _Reader:
    def __init__(self, socket: zmq.asyncio.Socket) -> None:
        self._socket = socket
        self._close = socket.close
        self._loop = asyncio.get_running_loop()
        self._signal = Wakeup()
        self._descriptor = socket.fileno()
        self._is_watching = False

    async def recv_multipart(self, copy: bool) -> list[Any]:
        """The descriptor says only that something has changed, so the socket is asked first."""
        socket = self._socket
        if not self._is_watching:
            self._is_watching = True
            self._loop.add_reader(self._descriptor, self._on_signal)
        while not int(BareSocket.get(socket, _EVENTS)) & _POLLIN:
            await self._signal.wait()
        frames = [BareSocket.recv(socket, 0, False)]
        while frames[-1].more:
            frames.append(BareSocket.recv(socket, 0, False))
        return frames

    def close(self, linger: int | None = None) -> None:
        if self._is_watching:
            self._is_watching = False
            self._loop.remove_reader(self._descriptor)
        self._close(linger)

    def _on_signal(self) -> None:
        if self._signal.is_awaited:
            self._signal.wake()
        else:  # vLLM stops reading when its core dies. Until asked, the socket keeps signalling.
            BareSocket.get(self._socket, _EVENTS)
