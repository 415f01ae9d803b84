"""Have an engine core send each step as it ends, and not hand it to its output thread.

That thread needs the GIL. It gets it only once the next step has been scheduled, and the core then
waits to get it back. Sending never blocks, as the socket has no limit.
"""

import threading
from typing import Any

import vllm
import zmq
from vllm.utils.network_utils import make_zmq_socket
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.serial_utils import MsgpackEncoder

from thinkserve.release import versions

_CLIENT = 0
"""The Engine actor is its core's only client."""


def send_outputs_at_once() -> None:
    """Call this in a core's process, before the core is built."""
    if problem := versions.mismatch("vllm", vllm.__version__):
        raise RuntimeError(problem)
    run_output_thread = EngineCoreProc.process_output_sockets

    def process_output_sockets(core: EngineCoreProc, paths: list[str], *args: Any) -> None:
        core.output_queue.put_nowait = _Sender(core, paths[_CLIENT]).put_nowait
        run_output_thread(core, paths, *args)

    EngineCoreProc.process_output_sockets = process_output_sockets


class _Sender:
    def __init__(self, core: EngineCoreProc, path: str) -> None:
        self._engine_index = core.engine_index
        self._leave_to_the_thread = core.output_queue.put_nowait
        self._socket = make_zmq_socket(zmq.Context.instance(), path, zmq.PUSH, linger=0)
        self._encoder = MsgpackEncoder()
        self._lock = threading.Lock()  # The input thread sends too, when it refuses a request.

    def put_nowait(self, item: Any) -> None:
        """The thread keeps what is for the group's coordinator, and the news of a core's death."""
        if isinstance(item, bytes) or item[0] != _CLIENT:
            self._leave_to_the_thread(item)
            return
        outputs = item[1]
        outputs.engine_index = self._engine_index
        with self._lock:
            self._socket.send_multipart(self._encoder.encode(outputs), copy=False)
