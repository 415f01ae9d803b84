"""Run a scenario on fresh ranks, forked from one process that has imported vLLM once."""

import importlib
import io
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

PATIENCE_S = 120
ENVIRONMENT = {
    "VLLM_PLUGINS": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "HF_HUB_OFFLINE": "1",
}


class RankFailed(Exception):
    """A rank raised. The message is its traceback."""


class GpuHost:
    def __init__(self, stand_ins=f"{__package__}.cuda", environment=()):
        """`stand_ins` names a module with an `install()`, which has `scenarios` beside it."""
        self._stand_ins = stand_ins
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):
            self._pool.submit(int)  # Starts the process, whose loader reads the environment.

    def run(self, scenario, ranks=2, **arguments):
        """Call `scenarios.<scenario>(link, **arguments)` on each rank; return what each returns."""
        return self._pool.submit(_fork_ranks, self._stand_ins, scenario, ranks, arguments).result()

    def close(self):
        self._pool.shutdown(cancel_futures=True)


class Link:
    """One rank's end of an all-to-all. Every rank must start its transfers in the same order."""

    def __init__(self, rank, inboxes):
        self.rank = rank
        self.size = len(inboxes)
        self._inboxes = inboxes
        self._started = 0
        self._arrived = {}

    def send(self, parts):
        """Send a copy of `parts[r]` to rank r. The function returned waits for this rank's."""
        transfer = self._started = self._started + 1
        for inbox, part in zip(self._inboxes, parts, strict=True):
            inbox.put((transfer, self.rank, serialize(part)))
        return lambda: [self._take(transfer, sender) for sender in range(self.size)]

    def _take(self, transfer, sender):
        while (transfer, sender) not in self._arrived:
            *key, part = self._inboxes[self.rank].get(timeout=PATIENCE_S)
            self._arrived[tuple(key)] = part
        return torch.load(io.BytesIO(self._arrived.pop((transfer, sender))))


def serialize(part):
    file = io.BytesIO()
    torch.save(part, file)  # Unlike pickle, this knows FP8.
    return file.getvalue()


def _fork_ranks(stand_ins, scenario, ranks, arguments):
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    importlib.import_module(stand_ins).install()
    function = getattr(importlib.import_module("..scenarios", stand_ins), scenario)

    fork = multiprocessing.get_context("fork")
    inboxes, outcomes = [fork.Queue() for _ in range(ranks)], fork.Queue()
    processes = [
        fork.Process(target=_run_rank, args=(function, Link(rank, inboxes), arguments, outcomes))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        results = {}
        while len(results) < ranks:
            rank, result = outcomes.get(timeout=PATIENCE_S)
            if isinstance(result, RankFailed):
                raise result
            results[rank] = result
        return [results[rank] for rank in range(ranks)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_rank(function, link, arguments, outcomes):
    try:
        outcomes.put((link.rank, function(link, **arguments)))
    except Exception:
        outcomes.put((link.rank, RankFailed(traceback.format_exc())))
