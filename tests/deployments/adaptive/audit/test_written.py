"""The answer that an audit writes after a cut, and what it corrects."""

import asyncio
import pickle
from dataclasses import replace

import numpy as np
import pytest

from cluster.messages import WrittenAnswer
from cluster.routing.failover import with_failover
from cluster.stream import GenerationFailed
from cluster.transport.rpc import PeerLost
from deployments.adaptive import answer_writer
from deployments.adaptive.audit.calibration import choose_threshold
from deployments.adaptive.reading.task import Task
from deployments.gateway.dispatch import Dispatcher
from deployments.gateway.early_exit.counted import Counted
from scheduler_plugin.hints import Lane
from tests.cluster.stand_ins import Replicas, eventually
from tests.deployments.adaptive.audit.audits import PLAN, scored, tally_of
from tests.deployments.adaptive.audit.test_audit import ending_in, in_shadow, live
from tests.deployments.adaptive.audit.test_report import told
from tests.deployments.adaptive.scripted import (
    EOS,
    Received,
    ScriptedSource,
    encode,
    loop_over,
    make_request,
    receive,
    run,
)
from tests.deployments.adaptive.test_loop import once_solved
from tests.deployments.controller.test_early_exit import cluster as cluster

SHORT = "\n\\boxed{42}" + EOS
FULL_RUN = ending_in("\\boxed{42}")
LONG = "\nLet me work it out again. " * 10 + "\\boxed{43}" + EOS


class Engine(ScriptedSource):
    """Background work waits for `is_idle`, and then gets the answer that an exit gets."""

    def __init__(self, answer=SHORT, is_idle=True, output=FULL_RUN):
        super().__init__(output, once_solved, answer, prefill=lambda request: 7)
        self.is_idle = asyncio.Event()
        if is_idle:
            self.is_idle.set()

    @property
    def background(self):
        return [request for request in self.requests if request.is_background]

    async def _script(self, request):
        if not request.is_background:
            return await super()._script(request)
        await self.is_idle.wait()
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer, None


def request_to(gateway, id="r", options=None, **sampling):
    options = options or gateway.options_for({}, Task())
    return replace(make_request(id=id, **sampling), adaptive=options)


def written_in(gateway):
    return [each.counts for each in gateway._new_entries if isinstance(each.counts, WrittenAnswer)]


async def written_by(engine, settings=(), **sampling):
    gateway = live(audit_share=1, **dict(settings))
    received = await receive(Counted(loop_over(engine), gateway), request_to(gateway, **sampling))
    assert (received.text, str(received.finish_reason)) == (engine.output, "stop")
    assert not engine.open
    return written_in(gateway)


async def test_it_is_asked_for_as_a_real_exit_asks_but_as_background_work():
    engine, real = Engine(LONG), Engine(LONG)
    (written,) = await written_by(engine, temperature=0.7, seed=3)
    await run(real, make_request(temperature=0.7, seed=3))
    (ours,), (theirs,) = engine.background, real.in_lane(Lane.CONTINUATION)
    assert ours.core.prompt_token_ids == theirs.core.prompt_token_ids
    assert ours.core.sampling_params == theirs.core.sampling_params
    assert (ours.lane, ours.parent, ours.engine) == (Lane.NORMAL, None, "rank-1")
    length = len(encode(LONG))
    assert replace(written, plan=None) == WrittenAnswer(
        None, False, True, length - len(encode(SHORT)), tokens=length, prefill=7
    )
    assert b"boxed" not in pickle.dumps(written)


@pytest.mark.parametrize(
    ("answer", "is_changed"),
    [
        ("\nIt is \\boxed{42.0}.", False),
        ("\nSo Alice ends up with 42 apples.", False),
        ("\nSo Alice ends up with 42.5 apples.", True),
        ("\nI am not sure what to say.", True),
    ],
)
async def test_it_is_compared_with_the_full_runs(answer, is_changed):
    assert [each.is_changed for each in await written_by(Engine(answer + EOS))] == [is_changed]


@pytest.mark.parametrize(
    ("output", "settings", "sampling"),
    [
        (ending_in("It is hard to say."), {}, {}),
        (FULL_RUN, {"threshold": 1}, {}),
        (FULL_RUN, {}, {"stop": ["Bye"]}),
    ],
    ids=["nothing to compare with", "no exit", "a stop string"],
)
async def test_none_is_written_where_it_would_show_nothing(output, settings, sampling):
    assert await written_by(Engine(output=output), settings, **sampling) == []


async def test_the_reply_ends_and_is_counted_without_waiting_for_it():
    engine, gateway, received = Engine(is_idle=False), live(max_changed=0.05), Received([])
    source = Counted(loop_over(engine), gateway)
    stream = asyncio.create_task(source.generate(request_to(gateway), received.deltas.append))
    await eventually(lambda: engine.background)
    assert (received.text, gateway._served[""].requests) == (FULL_RUN, 1)
    deltas = len(received.deltas)
    engine.is_idle.set()
    await stream
    assert (len(received.deltas), len(written_in(gateway))) == (deltas, 1)


@pytest.mark.parametrize("answer", [None, GenerationFailed("No engine.")], ids=["busy", "fails"])
async def test_one_that_cannot_be_written_is_given_up(answer):
    engine = Engine(answer, is_idle=answer is not None)
    loop, request = loop_over(engine), in_shadow()
    options = replace(request.adaptive, audit=replace(request.adaptive.audit, writes_at=0.995))
    write = loop._writer.write

    async def impatient(backend, request, *cut):  # The probes before it keep their time.
        hurried = replace(request, adaptive=replace(options, probe_timeout_s=0.01))
        return await write(backend, hurried, *cut)

    loop._writer.write = impatient
    received = await receive(loop, replace(request, adaptive=options))
    assert (received.report.written.is_changed, engine.open) == (None, set())


async def test_a_drain_does_not_wait_for_one():
    engine, gateway = Engine(is_idle=False), live(audit_share=1, probe_timeout_s=3600)
    source = Counted(loop := loop_over(engine), gateway)
    waiting = asyncio.create_task(receive(source, request_to(gateway)))
    await eventually(lambda: engine.background)
    loop._writer.stop()
    await asyncio.gather(waiting, receive(source, request_to(gateway, "later")))
    assert [each.is_changed for each in written_in(gateway)] == [None, None]
    assert (len(engine.background), engine.open) == (1, set())


async def test_only_so_many_wait_at_once_and_only_a_first_choice_writes_one(monkeypatch):
    monkeypatch.setattr(answer_writer, "MOST_AT_ONCE", 2)
    engine, gateway = Engine(is_idle=False), live(audit_share=1)
    source, shared = Counted(loop_over(engine), gateway), gateway.options_for({}, Task())
    requests = [request_to(gateway, f"choice-{n}", shared) for n in range(3)]
    requests += [request_to(gateway, f"other-{n}") for n in range(2)]
    streams = asyncio.gather(*(receive(source, each) for each in requests))
    await eventually(lambda: written_in(gateway))
    engine.is_idle.set()
    await streams
    assert [each.is_changed for each in written_in(gateway)] == [None, False, False]


@pytest.mark.parametrize(("answer", "written"), [("\\boxed{42}", 1), ("It is hard to say.", 0)])
async def test_the_link_to_its_replica_waits_for_it_and_then_ends_the_call(answer, written):
    gateway, engine = live(audit_share=1), Engine(output=ending_in(answer))
    engines, loops = Replicas(), Replicas()
    await engines.add("engine", engine)  # The client's request reaches it over a link too.
    await loops.add("loop", loop_over(Dispatcher(engine, await engines.fleet())))
    source = Counted(Dispatcher(None, await loops.fleet()), gateway)
    async with asyncio.timeout(20):
        received = await receive(source, request_to(gateway))
    loops.close()
    engines.close()
    assert (received.text, len(written_in(gateway))) == (ending_in(answer), written)


async def test_a_replica_that_is_lost_after_the_reply_does_not_start_it_again():
    async def lost_at_the_end(request, deliver):
        await Engine().generate(request, deliver)
        raise PeerLost

    received = Received([])
    await with_failover(make_request(), received.deltas.append, lost_at_the_end, lost_at_the_end)
    assert received.text == FULL_RUN


async def test_all_the_first_audits_write_one_and_then_a_share(cluster):
    await cluster.patch(enabled=True, audit_share=1, max_changed=0.05)
    gateway = cluster.gateways["b"]
    gateway._random.seed(0)

    def thresholds(kind="short"):
        options = gateway.options_for({}, Task(kind))
        return [gateway.writing_its_answer(options).audit.writes_at for _ in range(400)]

    assert (set(thresholds()), set(thresholds("json"))) == ({0.995}, {None})
    cluster.finish("a", 200, STEADY)
    await cluster.state()
    await eventually(lambda: gateway._ledgers)
    assert thresholds().count(0.95) == pytest.approx(100, abs=25)


STEADY = scored([(300, "7", 0.96), (600, "7", 0.9992)], 900)
SAME = WrittenAnswer(PLAN, is_box_changed=False, is_changed=False, tokens=100)
OTHER = replace(SAME, is_changed=True)


def threshold_after(audits, answers, limit=0.05):
    tally = tally_of(audits)
    for index in np.random.default_rng(0).permutation(len(answers)):
        tally.add_written(answers[index])
    return choose_threshold(tally.recent, limit)


def test_answers_that_differ_from_their_box_tighten_the_bound():
    assert threshold_after([STEADY] * 200, [SAME] * 195 + [OTHER] * 5) == 0.95
    assert threshold_after([STEADY] * 200, [SAME] * 194 + [OTHER] * 6) is None  # 5.2% at most.


def test_a_small_sample_does_not_pass_for_as_much_evidence_as_all_the_audits():
    assert threshold_after([STEADY] * 1000, [SAME] * 388 + [OTHER] * 12) == 0.95
    assert threshold_after([STEADY] * 1000, [SAME] * 32 + [OTHER]) is None


def test_nothing_that_is_written_or_left_unwritten_loosens_the_bound():
    wrong = scored([(300, "1", 0.96), (600, "7", 0.9992)], 900)
    audits, mended = [wrong, *[STEADY] * 9] * 20, replace(SAME, is_box_changed=True)
    assert threshold_after(audits, [mended, *[SAME] * 9] * 20) == 0.9991
    unfinished = [replace(SAME, is_changed=None, extra_tokens=-100)] * 1000
    assert threshold_after([STEADY] * 200, [OTHER] * 20 + unfinished) is None
    assert threshold_after([STEADY] * 200, unfinished) == 0.95


def test_exits_are_off_if_the_real_answers_use_up_the_saving():
    assert threshold_after([STEADY] * 200, [replace(SAME, extra_tokens=600)] * 50) is None


async def test_the_report_counts_their_changes_their_length_and_their_cost(cluster):
    await cluster.patch(enabled=True, audit_share=0.5, threshold=0.95)
    cluster.finish("a", 200, STEADY)
    before = (await cluster.state())["audit"]
    for answer in [OTHER, *[SAME] * 9] * 5 + [replace(SAME, is_changed=None, tokens=0)]:
        cluster.gateways["a"].record_written(replace(answer, extra_tokens=answer.tokens))
    audit = (await cluster.state())["audit"]
    assert (before["changed"], audit["changed"]) == (0, 20)
    assert audit["tokens_saved"] == pytest.approx(before["tokens_saved"] - 100 / 1000)
    of_exits, of_audits = 100 / 1000, 50 * 100 / (200 * 1000)
    expected = before["compute_saved"] - 0.5 * of_exits - 0.5 * of_audits
    assert audit["compute_saved"] == pytest.approx(expected)
    assert audit["served"]["compute_avoided"] == -50 * 100
    text = await told(cluster)
    assert "50 audits also wrote the answer that a client would get after the cut. 5 of" in text
    assert "100 tokens longer than after full thinking" in text
    assert "1 more could not be written in time" in text
