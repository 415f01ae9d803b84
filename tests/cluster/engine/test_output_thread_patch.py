"""vLLM's own output thread and decoder, around a core that has no model."""

import queue
import threading

import numpy as np
import pytest
import zmq
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder

from cluster.engine.output_thread_patch import send_outputs_at_once

RANK = 3


class PausableQueue(queue.Queue):
    def __init__(self):
        super().__init__()
        self.is_read, self.may_be_read = threading.Event(), threading.Event()

    def get(self):
        self.is_read.set()
        self.may_be_read.wait()
        return super().get()


@pytest.fixture
def core(tmp_path_factory, monkeypatch):
    """Its output thread takes nothing until `may_be_read` is set."""
    stock = EngineCoreProc.process_output_sockets
    monkeypatch.setattr(EngineCoreProc, "process_output_sockets", stock)  # To undo the patch.
    send_outputs_at_once()
    core, folder = object.__new__(EngineCoreProc), tmp_path_factory.mktemp("zmq")
    core.engine_index = RANK
    core.output_queue = core.queued = PausableQueue()
    paths = f"ipc://{folder}/client", f"ipc://{folder}/coordinator"
    with zmq.Context() as context:
        core.client, core.coordinator = sockets = [context.socket(zmq.PULL) for _ in paths]
        for socket, path in zip(sockets, paths, strict=True):
            socket.rcvtimeo = 30_000
            socket.bind(path)
        core.output_thread = threading.Thread(
            target=core.process_output_sockets, args=([paths[0]], paths[1], RANK), daemon=True
        )
        core.output_thread.start()
        assert core.queued.is_read.wait(30)
        yield core
        core.queued.may_be_read.set()
        core._send_engine_dead()
        context.destroy(linger=0)


def receive(socket):
    return MsgpackDecoder(EngineCoreOutputs).decode(socket.recv_multipart(copy=False))


def step(request_id, token, **fields):
    return 0, EngineCoreOutputs(outputs=[EngineCoreOutput(request_id, [token], **fields)])


def test_a_step_arrives_whole_without_the_output_thread(core):
    ids = np.arange(40_000, dtype=np.int32).reshape(2, -1)
    logprobs = LogprobsLists(ids, -ids.astype(np.float32), np.ones(2, np.int32))
    core.output_queue.put_nowait(step("a", 7, new_logprobs=logprobs))

    arrived = receive(core.client)
    (output,) = arrived.outputs
    assert (arrived.engine_index, output.request_id, output.new_token_ids) == (RANK, "a", [7])
    np.testing.assert_array_equal(output.new_logprobs.logprobs, logprobs.logprobs)


def test_threads_may_send_together_and_far_ahead_of_the_reader(core):
    count = 3000  # A socket's default limit is 1,000 messages at each end.

    def send(name):
        for token in range(count):
            logprobs = LogprobsLists(*[np.full((1, 100), token)] * 2, np.ones(1))
            core.output_queue.put_nowait(step(name, token, new_logprobs=logprobs))

    threads = [threading.Thread(target=send, args=[name], daemon=True) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()

    tokens = {"a": [], "b": []}
    for _ in range(2 * count):
        (output,) = receive(core.client).outputs
        assert output.new_logprobs.logprobs[0, 0] == output.new_token_ids[0]
        tokens[output.request_id] += output.new_token_ids
    assert tokens == {"a": list(range(count)), "b": list(range(count))}


def test_the_thread_serves_the_coordinator_and_sends_what_was_queued_before_it_ran(core):
    core.queued.put_nowait(step("early", 1))
    core.output_queue.put_nowait((-1, EngineCoreOutputs(wave_complete=5)))
    core.queued.may_be_read.set()

    assert receive(core.coordinator).wave_complete == 5
    assert receive(core.client).outputs[0].request_id == "early"


def test_a_client_that_is_behind_hears_of_a_death_after_the_last_step(core):
    core.queued.may_be_read.set()
    for token in range(100):
        core.output_queue.put_nowait(step("a", token))
    core._send_engine_dead()
    core.output_queue.put_nowait(step("too late", 0))

    assert [receive(core.client).outputs[0].new_token_ids[0] for _ in range(100)] == [*range(100)]
    assert core.client.recv_multipart() == [EngineCoreProc.ENGINE_CORE_DEAD]
    assert not core.output_thread.is_alive()
