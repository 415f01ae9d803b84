"""Two pools route recorded traffic to vLLM's real schedulers, whose KV caches are nearly full."""

from contextlib import ExitStack
from typing import NamedTuple

import pytest

from cluster.routing.balance import Balancer, KnownRank
from cluster.routing.load import Load, room_of
from cluster.routing.prefixes import NO_MATCH
from scheduler_plugin.shares import NO_TENANT
from tests.scheduler_plugin import rig as rigs
from tests.support.data import shared_data
from thinkserve.bench.speed.tenants_trace import read_tenants_trace

RANKS, CONTEXT = 4, 16_384
STEP_S, STEPS_PER_REPORT, STEPS_PER_STATUS = 0.05, 2, 20
FROM_S, SECONDS = 1200, 600


class Rank:
    def __init__(self, name, capacity):
        config = rigs.vllm_config(max_num_seqs=128, max_num_batched_tokens=4096)
        scheduler = rigs.live(config.scheduler_config.get_scheduler_cls(), rigs.ProbeRoom(slots=0))
        self.rig = rigs.Rig(scheduler, config, blocks=capacity // rigs.BLOCK + 1)
        self.name, self.load, self._open = name, Load(), {}
        self.waited_s = 0

    @property
    def usage(self):
        return self.rig.scheduler.kv_cache_manager.usage

    def take(self, name, request, pool):
        stack, prompt = ExitStack(), max(1, request.prompt_tokens)
        counted = pool.sent.add(self.name, prompt), self.load.add(pool.pool, prompt)
        self._open[name] = stack, list(map(stack.enter_context, counted))
        self.rig.add(name, prompt, request.output_tokens, fill=int(name))

    def step(self):
        self.rig.step()
        for name, (_, shares) in self._open.items():
            if not shares[0].is_prefilled and self.rig.generated[name]:
                for share in shares:
                    share.note_prefilled()
        while self.rig.finished:
            self._open.pop(self.rig.finished.pop())[0].close()
        self.waited_s += STEP_S * (len(self._open) - len(self.rig.scheduler.running))


class Figures(NamedTuple):
    preemptions: int
    waited_s: float
    heaviest_over_mean: float


def serve(requests, capacity, by_kv):
    ranks = [Rank(str(n), capacity) for n in range(RANKS)]
    pools = Balancer("a"), Balancer("b")
    sent = heaviest = total = 0
    for step in range(round(SECONDS / STEP_S)):
        if step % STEPS_PER_STATUS == 0:
            statuses = [rank.rig.status for rank in ranks]
        if step % STEPS_PER_REPORT == 0:
            known = [
                KnownRank(r.name, r.load.report(room_of(s, r.usage, capacity * by_kv)), NO_MATCH)
                for r, s in zip(ranks, statuses, strict=True)
            ]
        while requests[sent].at_s <= FROM_S + step * STEP_S:
            pool, request = pools[sent % 2], requests[sent]
            chosen = pool.choose(known, NO_TENANT, request.prompt_tokens)
            ranks[int(chosen.id)].take(str(sent), request, pool)
            sent += 1
        for rank in ranks:
            rank.step()
        heaviest += max(rank.usage for rank in ranks)
        total += sum(rank.usage for rank in ranks) / RANKS
    preemptions = sum(rank.rig.preemptions for rank in ranks)
    return Figures(preemptions, sum(rank.waited_s for rank in ranks), heaviest / total)


@pytest.mark.wide
@pytest.mark.parametrize(("capacity", "all_fit"), [(96_000, True), (80_000, False)])
def test_ranks_that_report_their_room_fill_evenly_and_hold_requests_up_less(
    monkeypatch, capacity, all_fit
):
    monkeypatch.setattr(rigs, "KVContents", lambda _: None)  # It would read every token each step.
    monkeypatch.setattr(rigs._validated_config().model_config, "max_model_len", CONTEXT)
    requests = [
        each
        for each in read_tenants_trace(shared_data("tenants/r1_clients.csv.gz"))[::20]
        if each.at_s >= FROM_S and each.prompt_tokens + each.output_tokens < CONTEXT
    ]
    before, after = (serve(requests, capacity, by_kv) for by_kv in (False, True))
    print(f"\n{capacity} tokens a rank. KV ignored: {before}. As the server routes: {after}.")
    assert after.heaviest_over_mean < before.heaviest_over_mean
    assert after.waited_s < before.waited_s
    if all_fit:  # If not, every rank is full, and no routing can avoid preemption.
        assert after.preemptions < before.preemptions / 2
