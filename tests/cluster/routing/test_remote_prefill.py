"""A decode rank's choice and its fallbacks, with stand-in cores and real links to prefill ranks."""

import asyncio
from dataclasses import dataclass, field, replace

import pytest
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreEvent, EngineCoreEventType, EngineCoreOutput, FinishReason
from vllm.v1.metrics.stats import PrefillStats

from cluster.reader import Reader
from cluster.routing import prefill_choice
from cluster.routing.pool import EnginePool
from cluster.routing.prefill_choice import PrefillChoice, Work
from cluster.routing.remote_prefill import RemotePrefill
from cluster.stream import KV_TRANSFER, Delta, GenerationFailed, GenerationRequest
from scheduler_plugin.hints import NOT_CACHED, Lane
from tests.cluster.stand_ins import CoreRequest, eventually

MIN_TOKENS, LONG = 100, 1000
QUEUED, SCHEDULED = EngineCoreEventType.QUEUED, EngineCoreEventType.SCHEDULED


def request(name="r", length=LONG, fill=1, params=None, **fields):
    core = CoreRequest(name, [fill] * length, SamplingParams(**params or {}))
    return GenerationRequest(core, **fields)


def first_delta(request, cached=0, external=0, began=0, seconds=1, **fields):
    stats, length = PrefillStats(), len(request.core.prompt_token_ids)
    stats.set(length, cached, external)
    stats.finalize(length)
    events = [EngineCoreEvent(QUEUED, began), EngineCoreEvent(SCHEDULED, began)]
    fields = {"finish_reason": FinishReason.LENGTH, "events": events} | fields
    output = EngineCoreOutput(request.id, [5], prefill_stats=stats, **fields)
    return Delta(output, "", began + seconds)


def transfer_of(request):
    return (request.core.sampling_params.extra_args or {}).get(KV_TRANSFER)


@dataclass
class DecodeCore:
    cached: dict[int, int] = field(default_factory=dict)
    """By a prompt's first token, how much of it is here."""
    can_read: bool = True
    ran: dict[str, GenerationRequest] = field(default_factory=dict)
    aborted: list[str] = field(default_factory=list)

    async def generate(self, request, deliver):
        prompt = request.core.prompt_token_ids
        cached = min(self.cached.get(prompt[0], 0), len(prompt) - 1)
        if request.max_prefill is not None and len(prompt) - cached > request.max_prefill:
            return deliver(first_delta(request, cached, stop_reason=NOT_CACHED))
        self.ran[request.id], self.cached[prompt[0]] = request, len(prompt)
        read = len(prompt) - cached if transfer_of(request) and self.can_read else 0
        return deliver(first_delta(request, cached, read, began=10))

    async def abort(self, request_id):
        self.aborted.append(request_id)


@dataclass
class PrefillRank:
    cached: int = 0
    fails: bool = False
    may_answer: asyncio.Event = field(default_factory=asyncio.Event)
    got: list[GenerationRequest] = field(default_factory=list)
    released: list[str] = field(default_factory=list)

    async def generate(self, request, pool, deliver):
        self.got.append(request)
        await self.may_answer.wait()
        if self.fails:
            raise GenerationFailed("No.", "internal")
        transfer = {"do_remote_prefill": True, "remote_request_id": request.id}
        deliver(first_delta(request, self.cached, kv_transfer_params=transfer))

    async def release_prefill(self, request_id):
        self.released.append(request_id)


@pytest.fixture
def core():
    return DecodeCore()


@pytest.fixture
async def rank(replicas):
    rank = await replicas.add("prefill", PrefillRank())
    rank.may_answer.set()
    return rank


@pytest.fixture
async def source(core, rank, replicas):
    return RemotePrefill(core, EnginePool(await replicas.fleet()), MIN_TOKENS)


async def only_output(source, request):
    deltas = []
    await source.generate(request, deltas.append)
    (delta,) = deltas
    assert delta.output.stop_reason is None
    return delta.output


async def start_away(source, rank, request):
    rank.may_answer.clear()
    before, task = len(rank.got), asyncio.create_task(only_output(source, request))
    await eventually(lambda: len(rank.got) > before)
    return task


async def test_a_long_prompt_is_computed_remotely_and_the_decode_core_reads_it(source, core, rank):
    params = {"max_tokens": 50, "logprobs": 5, "seed": 3, "extra_args": {"deadline_ms": 9}}
    await only_output(source, request("a,b", params=params, tenant="search"))

    (sent,) = rank.got
    asked = sent.core.sampling_params
    assert (asked.max_tokens, asked.logprobs, sent.tenant) == (1, None, "search")
    assert asked.extra_args == {"deadline_ms": 9, KV_TRANSFER: {"do_remote_decode": True}}
    assert "," not in sent.id
    decoded = core.ran["a,b"]
    assert transfer_of(decoded)["remote_request_id"] == sent.id
    assert decoded.core.sampling_params.logprobs == 5
    assert (+source.counts, rank.released) == ({"remote": 1}, [])


async def test_the_callers_request_never_gets_the_transfer(source):
    await only_output(source, sent := request(params={"extra_args": {"x": 1}}))
    assert sent.core.sampling_params.extra_args == {"x": 1}


@pytest.mark.parametrize(("here", "there", "reported"), [(0, 0, 0), (320, 0, 320), (32, 640, 640)])
async def test_usage_calls_cached_only_what_no_engine_computed(
    source, core, rank, here, there, reported
):
    core.cached[1], rank.cached = here, there
    output = await only_output(source, request())
    stats = output.prefill_stats
    assert stats.num_cached_tokens == reported
    assert stats.num_computed_tokens == stats.num_cache_creation_tokens == LONG - reported
    assert [event.timestamp for event in output.events] == [0, 0, 10]


@pytest.mark.parametrize(
    "stays",
    [
        request(length=MIN_TOKENS - 1),
        request(params={"prompt_logprobs": 1}),
        request(params={"prompt_logprobs": 1, "skip_reading_prefix_cache": False}),
        request(on_trial=True),
        request(lane=Lane.CONTINUATION),
        request(lane=Lane.PROBE),
        request(fill=2),
    ],
    ids=["short", "scored", "scored from the cache", "on trial", "continuation", "probe", "cached"],
)
async def test_what_stays_on_the_decode_rank(source, core, rank, stays):
    core.cached[2] = LONG - MIN_TOKENS + 1
    await only_output(source, stays)
    assert not rank.got
    assert +source.counts == ({"local": 1} if stays.lane is Lane.NORMAL else {})


async def test_the_choices_of_a_prompt_share_one_transfer(source, core, rank):
    first = await start_away(source, rank, request("0"))
    others = [asyncio.create_task(only_output(source, request(name))) for name in "123"]
    await asyncio.sleep(0)
    rank.may_answer.set()
    outputs = await asyncio.gather(first, *others)
    assert len(rank.got) == 1
    assert [each.prefill_stats.num_cached_tokens for each in outputs] == [0, *[LONG - 1] * 3]


async def test_a_choice_goes_on_when_the_one_that_it_waits_for_hangs_up(source, core, rank):
    first = await start_away(source, rank, request("0"))
    second = asyncio.create_task(only_output(source, request("1")))
    await asyncio.sleep(0)
    first.cancel()
    rank.may_answer.set()
    await second
    assert list(core.ran) == ["1"]


async def test_a_request_does_not_wait_for_background_work_with_its_prompt(source, core, rank):
    background = await start_away(source, rank, request("flex", is_background=True))
    ordinary = await start_away(source, rank, request("ordinary"))
    rank.may_answer.set()
    await asyncio.gather(background, ordinary)
    assert source.counts["remote"] == 2


@pytest.mark.parametrize("by", ["priority", "deadline"])
async def test_a_request_does_not_wait_for_a_less_urgent_one_with_its_prompt(source, rank, by):
    patient = await start_away(source, rank, request("patient"))
    urgent = request("urgent", deadline=0.0 if by == "deadline" else None)
    urgent.core.priority = -(by == "priority")
    await asyncio.wait_for(only_output(source, urgent), 10)
    patient.cancel()


async def test_the_time_in_the_queue_counts_from_before_the_prompt_left(source, core):
    run = core.generate

    async def generate(request, deliver):
        def stamp(delta):
            delta.output.events[0].timestamp = 50 if request.max_prefill is None else -60
            deliver(delta)

        await run(request, stamp)

    core.generate = generate
    output = await only_output(source, request())
    assert [each.timestamp for each in output.events if each.type == QUEUED] == [-60]


async def test_a_prompt_stays_if_it_would_queue_at_the_prefill_group(source, core, rank):
    away = await start_away(source, rank, request("first"))
    await only_output(source, request("second", fill=2))
    assert len(rank.got) == 1 and source.counts["local"] == 1
    background = await start_away(source, rank, request("flex", fill=3, is_background=True))
    away.cancel(), background.cancel()


@pytest.mark.parametrize("fault", ["death", "reset", "error", "hang"])
async def test_a_failed_prefill_costs_only_time(source, core, rank, replicas, monkeypatch, fault):
    if fault == "hang":
        monkeypatch.setattr(prefill_choice, "_LEAST_PATIENCE_S", 0)
    stream = await start_away(source, rank, request())
    if fault == "death":
        replicas.kill("prefill")
    elif fault == "reset":
        replicas.reset_links("prefill")
    elif fault == "error":
        rank.fails = True
        rank.may_answer.set()
    assert (await stream).new_token_ids == [5]
    assert transfer_of(core.ran["r"]) is None
    assert +source.counts == {"recomputed": 1}


async def test_after_a_failed_transfer_the_blocks_are_released(source, core, rank):
    core.can_read = False
    output = await only_output(source, request())
    assert output.prefill_stats.num_cached_tokens == 0
    assert +source.counts == {"recomputed": 1}
    await eventually(lambda: rank.released == [rank.got[0].id])


async def test_a_hang_up_frees_the_blocks_there_and_the_room_here(source, core, rank):
    (await start_away(source, rank, request())).cancel()
    await eventually(lambda: rank.released == [rank.got[0].id])
    assert (core.aborted, core.ran) == (["r"], {})


async def test_blocks_that_the_core_may_be_reading_are_left_to_it(source, core, rank):
    reading, run = asyncio.Event(), core.generate

    async def generate(request, deliver):
        if transfer_of(request):
            reading.set()
            await asyncio.Future()
        await run(request, deliver)

    core.generate = generate
    async with Reader(source, request()):
        await reading.wait()
    await eventually(lambda: core.aborted)
    await only_output(source, replace(request(), lane=Lane.PROBE))
    _, peer = source.ranks.fleet.linked["prefill"]
    await peer.call(PrefillRank.release_prefill, "a later call")
    assert rank.released == ["a later call"]


async def test_with_no_prefill_group_up_nothing_is_handed_back(source, core, replicas):
    replicas.kill("prefill")
    await only_output(source, request())
    assert core.ran["r"].max_prefill is None
    assert +source.counts == {"local": 1}


async def test_a_clients_transfer_never_reaches_the_core(source, core):
    forged = {"extra_args": {KV_TRANSFER: {"do_remote_prefill": True}}}
    with pytest.raises(GenerationFailed, match="prefill groups"):
        await only_output(source, request(length=1, params=forged))
    assert not core.ran


def test_a_queue_is_worth_joining_only_where_the_decode_rank_has_proved_slow():
    choice, behind_two = PrefillChoice(), Work(2 * LONG, LONG)
    assert not choice.prefers_remote(behind_two, Work(0, LONG))
    assert choice.prefers_remote(behind_two, Work(2 * LONG, LONG))

    choice.learn("remote", first_delta(request(), seconds=1))
    choice.learn("local", first_delta(request(), seconds=4))
    assert choice.prefers_remote(behind_two, Work(0, LONG))
    assert not choice.prefers_remote(Work(9 * LONG, LONG), Work(0, LONG))


def test_one_slow_prefill_does_not_keep_prompts_from_an_idle_rank():
    choice = PrefillChoice()
    choice.learn("remote", first_delta(request(), seconds=60))
    choice.learn("local", first_delta(request(), seconds=1))
    assert choice.prefers_remote(Work(0, LONG), Work(0, LONG))
