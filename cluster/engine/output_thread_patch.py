"""Have an engine core send each step as it ends, and not hand it to its output thread.

That thread needs the GIL. It gets it only once the next step has been scheduled, and the core then
waits to get it back. Sending never blocks, as the socket has no limit.
"""

import queue
import threading
from collections.abc import Sequence
from typing import Any

import vllm
import zmq
from vllm.utils.network_utils import make_zmq_socket
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.serial_utils import MsgpackEncoder

from thinkserve.release import versions

_COORDINATOR = -1
_LINGER_MS = 4000  # As vLLM's, which waits 5 s for the thread.


def send_outputs_at_once() -> None:
    """Call this in a core's process, before the core is built."""
    versions.require_vllm(vllm.__version__)
    run_output_thread = EngineCoreProc.process_output_sockets

    def process_output_sockets(core: EngineCoreProc, paths: list[str], *args: Any) -> None:
        (path,) = paths  # The Engine actor is the only client.
        with zmq.Context() as context:
            socket = make_zmq_socket(context, path, zmq.PUSH, linger=_LINGER_MS)
            core.output_queue = outputs = _Outputs(core.output_queue, socket, core.engine_index)
            try:
                run_output_thread(core, [], *args)
            finally:
                outputs.announce_death()

    EngineCoreProc.process_output_sockets = process_output_sockets


class _Outputs:
    """Stands in for the core's queue. Only what is for the group's coordinator is still queued."""

    def __init__(self, queued: queue.Queue[Any], socket: zmq.Socket, engine_index: int) -> None:
        self._queued, self._socket, self._engine_index = queued, socket, engine_index
        self._encoder = MsgpackEncoder()
        self._lock = threading.Lock()  # The input thread sends too, when it refuses a request.

    def put_nowait(self, item: Any) -> None:
        if _is_for_the_client(item):
            _, outputs = item
            outputs.engine_index = self._engine_index
            with self._lock:
                self._send(self._encoder.encode(outputs))
        else:
            self._queued.put_nowait(item)

    def get(self) -> Any:
        """The core may have queued its first statistics before its output thread ran."""
        while _is_for_the_client(item := self._queued.get()):
            self.put_nowait(item)
        return item

    def announce_death(self) -> None:
        """On a socket of its own, this could overtake the last steps."""
        with self._lock:
            self._send([EngineCoreProc.ENGINE_CORE_DEAD])
            self._socket.close()

    def _send(self, frames: Sequence[Any]) -> None:
        if not self._socket.closed:
            self._socket.send_multipart(frames, copy=False)


def _is_for_the_client(item: Any) -> bool:
    return item != EngineCoreProc.ENGINE_CORE_DEAD and item[0] != _COORDINATOR
