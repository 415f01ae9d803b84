"""Seeded faults. The oldest group, Gateway and loop replica are never killed, so a leak shows."""

import random
import threading
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from cluster.transport.link import SILENCE_LIMIT_S
from tests.rehearsal.link_resets import reset_a_link
from tests.soak.deployment import is_whole, replicas
from tests.support.actors import engine_core, groups_serving, processes_titled, rank_actor
from thinkserve.errors import UserError

SMALL = ("reset_a_link", "reset_a_link", "pause_briefly", "reconfigure")
LARGE = (
    *("kill_a_core", "kill_an_engine", "kill_a_gateway", "kill_a_loop"),
    *("kill_the_controller", "kill_serves_controller", "pause_a_gateway"),
)
_FRONTS = ("Gateway", "AdaptiveCompute")


class Faults:
    """Small faults come at any time. A large one comes once the one before has been repaired."""

    def __init__(self, server, seed):
        self._server, self._seed = server, seed
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=each) for each in (self._small, self._large)]
        self._spared_group = min(groups_serving(server))
        actors = self._actors(self._spared_group)
        self.spared = {name: replicas(server, name)[0] for name in _FRONTS}
        self.spared |= {"Engine": actors[0], "engine core": engine_core(actors[0])}
        self.counts = Counter()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _small(self):
        rng = random.Random(f"small {self._seed}")
        while not self._stop.wait(rng.uniform(0.5, 3)):
            self._apply(rng.choice(SMALL), rng)

    def _large(self):
        rng = random.Random(f"large {self._seed}")
        due = []
        while not self._stop.wait(rng.uniform(2, 5)):
            due = due or rng.sample(LARGE, len(LARGE))
            if is_whole(self._server):
                self._apply(due.pop(), rng)

    def _apply(self, fault, rng):
        # Its target may be down after another fault.
        with suppress(psutil.Error, IndexError, OSError, UserError, httpx.TransportError):
            getattr(self, fault)(rng)
            self.counts[fault] += 1

    def reset_a_link(self, rng):
        process = rng.choice(replicas(self._server, rng.choice(["Engine", "Gateway"])))
        reset_a_link(self._server.folder, process, rng.randrange(1000))

    def pause_briefly(self, rng):
        candidates = [p for name in (*_FRONTS, "Engine") for p in replicas(self._server, name)]
        candidates += processes_titled(self._server, "EngineCore")
        self._pause(rng.choice(candidates), rng.uniform(0.2, 3))

    def pause_a_gateway(self, rng):
        self._pause(replicas(self._server, "Gateway")[-1], SILENCE_LIMIT_S + 5)

    def reconfigure(self, rng):
        change = {"max_num_seqs": rng.choice([4, 16, 64, 256])}
        self._server.admin.set_scheduler(change | {"policy": rng.choice(["fcfs", "priority"])})

    def kill_a_core(self, rng):
        engine_core(self._mortal_actor(rng)).kill()

    def kill_an_engine(self, rng):
        self._mortal_actor(rng).kill()

    def kill_a_gateway(self, rng):
        self._kill_the_newer("Gateway")

    def kill_a_loop(self, rng):
        self._kill_the_newer("AdaptiveCompute")

    def kill_the_controller(self, rng):
        replicas(self._server, "Controller")[0].kill()

    def kill_serves_controller(self, rng):
        processes_titled(self._server, "ray::ServeController")[0].kill()

    def _kill_the_newer(self, name):
        [p for p in replicas(self._server, name) if p != self.spared[name]][-1].kill()

    def _mortal_actor(self, rng):
        group = sorted(groups_serving(self._server) - {self._spared_group})[0]
        return rng.choice(self._actors(group))

    def _actors(self, group):
        return [rank_actor(self._server, group, rank) for rank in (0, 1)]

    def _pause(self, process, seconds):
        process.suspend()
        self._stop.wait(seconds)
        process.resume()
