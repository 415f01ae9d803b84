"""The worker's side of NIXL, with no KV to move. The scheduler's side stays vLLM's own.

It follows vLLM's `pull_worker.py`. A read takes as long as its bytes would, and then tells the
source, which frees the blocks. Heartbeats renew the source's lease on them. A read fails if its
source has died or the lease has run out.
"""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import (
    _KV_BLOCKS_EXPIRY_SAFETY_MARGIN,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import ReqMeta
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.utils import kv_lease_extension
from vllm.v1.outputs import KVConnectorOutput

from tests.rehearsal import memory

_READ, _HEARTBEAT = "read", "heartbeat"


class _Mailbox:
    """NIXL's notifications, over a local socket that closes when its process dies."""

    def __init__(self, engine, worker):
        self._socket = _new_socket()
        self._socket.bind(_address(engine, worker))
        self._unsent = deque()

    def send(self, engine, worker, *words):
        self._unsent.append((" ".join(words).encode(), _address(engine, worker)))
        self._flush()

    def receive(self):
        self._flush()
        with suppress(BlockingIOError):
            while True:
                yield self._socket.recv(4096).decode().split(" ", 1)

    def close(self):
        self._socket.close()

    def _flush(self):
        with suppress(BlockingIOError):  # The other side has yet to read its last few.
            while self._unsent:
                with suppress(ConnectionRefusedError):
                    self._socket.sendto(*self._unsent[0])
                self._unsent.popleft()


def _new_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(engine, worker):
    return f"\0thinkserve-rehearsal-{engine}-{worker}"


def _is_alive(engine):
    with _new_socket() as probe:
        return not probe.connect_ex(_address(engine, 0))


class _Read(NamedTuple):
    meta: ReqMeta
    ends_at: float


class Transfers:
    """One worker's reads and leases. Times are those of `time.perf_counter`, as in vLLM."""

    def __init__(self, config, kv_cache, bytes_per_s, worker=0):
        transfer = config.kv_transfer_config
        lease_s = transfer.get_from_extra_config("kv_lease_duration", 30)
        self._extension_s = kv_lease_extension(lease_s)
        self._margin_s = min(_KV_BLOCKS_EXPIRY_SAFETY_MARGIN, lease_s / 6)
        layers = memory.kv_cache_layers(config)
        self._block_s = [
            sum(layers[name].spec.page_size_bytes for name in group.layer_names) / bytes_per_s
            for group in kv_cache.transfer_groups
        ]
        self._worker, self._workers = worker, config.parallel_config.world_size
        self._mailbox = _Mailbox(transfer.engine_id, worker)
        self._lock = threading.Lock()  # A worker may make its outputs in another thread.
        self._reads, self._link_free_at = {}, 0
        self._renewed = {}
        """Until when our heartbeats have renewed the leases of other engines."""
        self._computing, self._leases, self._freed = set(), {}, set()

    def begin_step(self, step):
        work, now = step.kv_connector_metadata, time.perf_counter()
        with self._lock:
            for engine, heartbeat in work.heartbeat_by_engine.items():
                self._renew(engine, heartbeat, now)
            for request_id, meta in work.reqs_to_recv.items():
                self._start_read(request_id, meta, now)
            self._computing = (self._computing | work.reqs_in_batch) - work.reqs_not_processed
            self._leases |= {k: at for k, at in work.reqs_to_send.items() if k in self._computing}
            for request_id in [key for key, at in self._leases.items() if at <= now]:
                self._free(request_id)

    def results(self, now):
        """What has ended by `now`, as a step's output tells it to the scheduler."""
        with self._lock:
            for kind, request_id in self._mailbox.receive():
                if kind == _READ and request_id in self._computing:
                    self._free(request_id)
                elif kind == _HEARTBEAT and request_id in self._leases:
                    self._leases[request_id] = max(
                        self._leases[request_id], now + self._extension_s
                    )
            ended = {key for key, read in self._reads.items() if read.ends_at <= now}
            if not ended and not self._freed:
                return None
            output = KVConnectorOutput(self._freed or None, ended or None)
            self._freed = set()
            for request_id in ended:
                self._end_read(request_id, now, output)
            return output

    def close(self):
        self._mailbox.close()

    def _renew(self, engine, heartbeat, now):
        for request_id, (expiry, extension_s) in heartbeat.leases.items():
            self._tell(engine, heartbeat, _HEARTBEAT, request_id)
            if now + self._margin_s <= (until := self._renewed.get(request_id, expiry)):
                self._renewed[request_id] = max(until, now + extension_s)

    def _start_read(self, request_id, meta, now):
        if not meta.awaiting_kvs and not any(meta.local_block_ids):
            # It was aborted, or its whole prompt is cached here.
            self._renewed.pop(meta.remote.request_id, None)
            self._tell(meta.remote.engine_id, meta, _READ, meta.remote.request_id)
        elif self._can_read(meta.remote, now):
            blocks = zip(meta.local_block_ids, self._block_s, strict=False)
            seconds = sum(len(ids) * block_s for ids, block_s in blocks)
            self._link_free_at = max(self._link_free_at, now) + seconds
            self._reads[request_id] = _Read(meta, self._link_free_at)
        else:
            self._reads[request_id] = _Read(meta, now)

    def _end_read(self, request_id, now, output):
        meta = self._reads.pop(request_id).meta
        if self._can_read(meta.remote, now):
            self._tell(meta.remote.engine_id, meta, _READ, meta.remote.request_id)
        else:
            output.failed_recving.add(request_id)
            if len(self._block_s) == 1:  # vLLM names blocks only if all layers share one table.
                output.invalid_block_ids.update(*meta.local_block_ids)
        self._renewed.pop(meta.remote.request_id, None)

    def _can_read(self, remote, now):
        until = self._renewed.get(remote.request_id, remote.blocks_expiry_time)
        return now + self._margin_s < until and _is_alive(remote.engine_id)

    def _tell(self, engine, layout, *words):
        """Each worker of that engine hears it from one of ours."""
        for worker in range(self._worker, layout.tp_size * layout.pp_size, self._workers):
            self._mailbox.send(engine, worker, *words)

    def _free(self, request_id):
        self._computing.remove(request_id)
        self._leases.pop(request_id, None)
        self._freed.add(request_id)
