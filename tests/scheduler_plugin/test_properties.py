"""Random arrivals, probes, hand-overs, aborts and changes against vLLM's real schedulers."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from scheduler_plugin.config import ReconfigureError
from scheduler_plugin.hints import Lane
from scheduler_plugin.pacing import Pacing
from scheduler_plugin.shares import Account
from tests.scheduler_plugin.rig import live_rig

MAX_SEQS, MAX_TOKENS = 5, 64

SHAPES = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 60),
        "tokens": st.integers(1, 30),
        "priority": st.integers(0, 2),
        "fill": st.integers(1, 4),
        "deadline": st.none() | st.floats(0, 100),
        "account": st.sampled_from([Account(), Account(), Account("a"), Account("a", True)]),
        "weight": st.sampled_from([1, 3]),
    }
)
CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "max_num_seqs": st.integers(1, MAX_SEQS + 1),
        "max_num_batched_tokens": st.integers(1, 8) | st.integers(1, MAX_TOKENS + 1),
        "long_prefill_token_threshold": st.integers(0, 12),
        "policy": st.sampled_from(["fcfs", "priority", "deadline", "unknown"]),
    },
)


class Traffic(RuleBasedStateMachine):
    @initialize(
        is_async=st.booleans(),
        max_num_seqs=st.integers(1, MAX_SEQS),
        probe_slots=st.sampled_from([2, 1, 0]),
        blocks=st.sampled_from([1000, 14, 9]),
        drafts=st.sampled_from([0, 0, 2]),
        remote_kv=st.sampled_from([False, False, True]),
        window=st.sampled_from([None, 20]),
        pacing=st.sampled_from([None, None, Pacing(True), Pacing(False)]),
    )
    def boot(self, is_async, max_num_seqs, probe_slots, blocks, drafts, remote_kv, window, pacing):
        self.rig = live_rig(
            async_scheduling=is_async,
            max_num_seqs=MAX_SEQS,
            max_num_batched_tokens=MAX_TOKENS,
            probe_slots=probe_slots,
            blocks=blocks * 2 if window and not remote_kv else blocks,
            window=None if remote_kv else window,
            pacing=pacing,
            drafts=drafts,
            remote_kv=remote_kv,
            max_num_inflight_kv_loads=2 if remote_kv else None,
        )
        self.probe_slots, self.per_decode = probe_slots, 1 + drafts
        self.config = dict(self.rig.status.config)
        self.wanted = {}
        self.probes, self.continuations, self.aborted = set(), set(), set()
        self.ordinary = set()
        self.settings_change({"max_num_seqs": max_num_seqs})
        self.requests_arrive([{"prompt": 10, "tokens": 12}] * (max_num_seqs + 2))

    def add(self, shape, **hints):
        name = f"r{len(self.wanted)}"
        self.wanted[name] = shape["tokens"]
        self.rig.add(name, **shape, **hints)
        return name

    def abort(self, name):
        self.rig.abort(name)
        self.aborted.add(name)

    @rule(shapes=st.lists(SHAPES, min_size=1, max_size=6))
    def requests_arrive(self, shapes):
        for shape in shapes:
            self.add(shape)
        self.step()

    @rule(shapes=st.lists(SHAPES, min_size=1, max_size=3))
    def probes_arrive(self, shapes):
        self.probes.update(self.add(shape, lane=Lane.PROBE) for shape in shapes)

    @precondition(lambda self: self.wanted)
    @rule(shape=SHAPES, data=st.data(), steps_between=st.integers(0, 1))
    def a_request_hands_over(self, shape, data, steps_between):
        parent = data.draw(st.sampled_from(self.rig.running * 5 + list(self.wanted)))
        self.continuations.add(self.add(shape, lane=Lane.CONTINUATION, parent=parent))
        self.steps_pass(steps_between)
        self.abort(parent)

    @precondition(lambda self: set(self.rig.running) - self.probes)
    @rule(data=st.data(), lane=st.sampled_from([Lane.PROBE, Lane.CONTINUATION, Lane.TAKEOVER]))
    def a_request_branches(self, data, lane):
        parent = data.draw(st.sampled_from(sorted(set(self.rig.running) - self.probes)))
        tokens = self.rig.scheduler.requests[parent].all_token_ids
        at = min(90, len(tokens) - data.draw(st.integers(0, min(20, len(tokens) - 1))))
        name = self.add({"prompt": [*tokens[:at], 8, 8, 8], "tokens": 9}, lane=lane, parent=parent)
        (self.probes if lane is Lane.PROBE else self.continuations).add(name)
        if lane.replaces_parent:
            self.aborted.add(parent)

    @precondition(lambda self: self.wanted)
    @rule(data=st.data())
    def a_client_leaves(self, data):
        self.abort(data.draw(st.sampled_from(list(self.wanted))))

    @rule(change=CHANGES)
    def settings_change(self, change):
        merged = self.config | change
        threshold = merged["long_prefill_token_threshold"]
        valid = (
            merged["max_num_seqs"] <= MAX_SEQS
            and merged["max_num_seqs"] * self.per_decode <= merged["max_num_batched_tokens"]
            and merged["max_num_batched_tokens"] <= MAX_TOKENS
            and not 0 < threshold < self.per_decode
            and merged["policy"] != "unknown"
        )
        before = self.rig.status
        try:
            self.rig.change(**change)
        except ReconfigureError:
            assert not valid
            assert self.rig.status == before
        else:
            assert valid
            self.config = merged
        after = self.rig.status
        assert (dict(after.config), after.waiting) == (self.config, before.waiting)

    @rule(count=st.integers(1, 8))
    def steps_pass(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        max_num_seqs = self.config["max_num_seqs"]
        running_before = set(self.rig.running) - self.probes
        probes = len(self.probes.intersection(self.rig.scheduler.requests))
        output = self.rig.step()
        batch = set(self.rig.batch)
        ordinary = batch - self.probes

        # Above the limit, the batch only drains: nobody joins but in a parent's place.
        if len(ordinary) > max_num_seqs:
            assert ordinary - self.ordinary <= self.continuations
            assert ordinary - self.continuations <= running_before
        assert len(batch) <= MAX_SEQS + self.probe_slots
        if {new.req_id for new in output.scheduled_new_reqs} - self.continuations:
            assert len(batch) <= max(len(ordinary), max_num_seqs) + self.probe_slots
        self.ordinary = ordinary

        one_each = (len(running_before) + probes) * self.per_decode
        budget = max(self.config["max_num_batched_tokens"], one_each)
        assert output.total_num_scheduled_tokens <= budget

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        self.drain()
        self.rig.step()  # vLLM may hold an aborted request's blocks until its last step is back.
        assert self.rig.refused.keys() <= self.probes
        for name in self.wanted.keys() - self.aborted:
            assert self.rig.finished.count(name) == 1
            assert name in self.rig.refused or self.rig.generated[name] == self.wanted[name]
        assert self.rig.scheduler.kv_cache_manager.usage == 0
        self.limits_hold_exactly_for_new_traffic()
        assert not self.rig.scheduler.shares.is_contested

    def drain(self):
        for _ in range(10_000):
            if not self.rig.scheduler.requests:
                return
            self.step()
        raise AssertionError(f"{list(self.rig.scheduler.requests)} never finish")

    def limits_hold_exactly_for_new_traffic(self):
        self.rig.add_many("late", MAX_SEQS + 3, prompt=14, tokens=2)
        threshold = self.config["long_prefill_token_threshold"]
        while len(self.rig.scheduler.requests) > 1:
            output = self.rig.step()
            assert len(self.rig.batch) <= self.config["max_num_seqs"]
            assert output.total_num_scheduled_tokens <= self.config["max_num_batched_tokens"]
            assert not threshold or all(
                n <= threshold for n in output.num_scheduled_tokens.values()
            )
            assert self.rig.batch, "a slot has leaked"


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    max_examples=100,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking a failure takes many minutes.
    suppress_health_check=[HealthCheck.too_slow],
)
