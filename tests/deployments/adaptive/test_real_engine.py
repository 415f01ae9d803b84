"""The loop over a real engine core, with a tiny random model."""

import asyncio
import json
from copy import copy
from dataclasses import replace

import msgspec
import pytest
import pytest_asyncio
import torch
from transformers import AutoModelForCausalLM
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.executor import Executor

from cluster.stream import Delta, GenerationRequest
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.loop import AdaptiveLoop
from deployments.adaptive.methods import Prompting
from deployments.adaptive.vocabulary import Vocabulary
from scheduler_plugin.hints import Lane, with_hints
from scheduler_plugin.install import build_config
from tests.cluster.stand_ins import Scripted
from tests.deployments.adaptive.scripted import receive
from tests.support.models import tiny_dense

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

BLOCK, INTERVAL, SUFFIX = 16, 37, " Well?"


class Never(Prompting):
    def is_settled(self, probes):
        return False


class SecondProbe(Prompting):
    def is_settled(self, probes):
        return len(probes) == 2


class CoreSource(Scripted):
    """A `TokenSource` over one engine core."""

    def __init__(self, config):
        self.config = config
        self.renderer = renderer_from_config(config)
        self.inputs = InputProcessor(config, self.renderer)
        self.core = EngineCoreClient.make_async_mp_client(config, Executor.get_class(config), True)
        self.queues = {}
        self.prefills = []
        self.reader = asyncio.create_task(self._read())

    async def _read(self):
        while True:
            for output in (await self.core.get_output_async()).outputs:
                self.queues[output.request_id].put_nowait(output)

    async def deltas(self, request):
        params = copy(request.core.sampling_params)
        params.extra_args = with_hints(None, lane=request.lane, parent=request.parent)
        queue = self.queues[request.id] = asyncio.Queue()
        await self.core.add_request_async(
            msgspec.structs.replace(request.core, sampling_params=params)
        )
        try:
            while True:
                output = await queue.get()
                if output.prefill_stats:
                    self.prefills.append((request.lane, output.prefill_stats.num_computed_tokens))
                yield Delta(output, "only", 0)
                if output.finished:
                    return
        finally:
            await self.core.abort_requests_async([request.id])

    async def think(self, name, method, kind="short", draft_threshold=None, **sampling):
        prompt = self.renderer.tokenizer.encode(f"<|im_start|>{name}<|im_end|>\n<think>\n")
        params = SamplingParams(**{"temperature": 0} | sampling)
        core = self.inputs.process_inputs(
            name, {"type": "token", "prompt_token_ids": prompt}, params, ("generate",)
        )
        core.cache_salt, core.reasoning_ended = name, False
        settings = AdaptiveSettings(
            method=f"{__name__}:{method.__name__}",
            token_interval=INTERVAL,
            prompt=SUFFIX,
            answer_reserve=0,
        )
        loop = AdaptiveLoop.from_vllm_config(self, self.config, settings)
        options = replace(options_for(settings, "tiny"), kind=kind, draft_threshold=draft_threshold)
        request = GenerationRequest(core, adaptive=options)
        self.prefills.clear()
        return request, await receive(loop, request)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def source():
    # One slot, so that probes and the continuation get in only by their lanes.
    args = AsyncEngineArgs(tiny_dense(), block_size=BLOCK, max_num_seqs=1, reasoning_parser="qwen3")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        source = CoreSource(build_config(args, probe_slots=1))
    yield source
    source.reader.cancel()
    source.core.shutdown()


async def test_without_an_exit_the_output_is_that_of_the_loop_off(source):
    request, probed = await source.think("stays", Never, max_tokens=200)
    plain = replace(request, core=msgspec.structs.replace(request.core, request_id="plain"))
    assert probed.report.probe_tokens > 0
    assert probed.token_ids == (await receive(source, plain)).token_ids


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def early_exit(source):
    schema = StructuredOutputsParams(json={"enum": ["north", "south"]})
    _, received = await source.think(
        "exits", SecondProbe, max_tokens=3000, structured_outputs=schema, logprobs=1
    )
    assert received.report.exit == "early"
    return received, list(source.prefills)


async def test_probes_and_the_answer_prefill_at_most_a_block_and_their_suffix(source, early_exit):
    lanes, computed = zip(*early_exit[1][1:], strict=True)
    assert lanes == (Lane.PROBE, Lane.PROBE, Lane.CONTINUATION)
    assert max(computed) <= BLOCK + len(source.renderer.tokenizer.encode(SUFFIX)) < INTERVAL


async def test_a_json_schema_applies_to_the_answer_after_an_exit(source, early_exit):
    text = source.renderer.tokenizer.decode(early_exit[0].token_ids, skip_special_tokens=True)
    _, answer = text.split("</think>")
    assert json.loads(answer) in ("north", "south")


async def test_logprobs_line_up_across_the_splice(early_exit):
    received, _ = early_exit
    rows = [row for d in received.deltas for row in d.output.new_logprobs.logprob_token_ids]
    assert [row[0] for row in rows] == received.token_ids


async def test_a_probe_for_json_is_held_to_the_schema_and_read_whole(source):
    schema = StructuredOutputsParams(json={"const": {"wind": "north"}})
    # Paragraph ends are the probe points, so this chain is made of them.
    (paragraph_end,) = source.renderer.tokenizer.encode("\n\n")
    sampling = {"structured_outputs": schema, "logit_bias": {paragraph_end: 100}}
    _, received = await source.think("whole", Never, "json", max_tokens=240, **sampling)
    assert received.report.last_probe.answer == '{"wind": "north"}'


async def test_a_draft_is_written_under_the_schema_from_the_cached_prompt(source):
    schema = StructuredOutputsParams(json={"const": {"wind": "north"}})
    sampling = {"structured_outputs": schema, "max_tokens": 240}
    _, received = await source.think("drafts " * 20, Never, "json", 0, **sampling)
    text = source.renderer.tokenizer.decode(received.token_ids, skip_special_tokens=True)
    assert json.loads(text.removeprefix("\n</think>")) == {"wind": "north"}
    (_, prompt), (lane, closing) = source.prefills
    assert lane is Lane.TAKEOVER
    assert closing <= 3 < BLOCK < prompt


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "presence_penalty": 1}])
async def test_after_a_draft_that_is_thrown_away_the_reply_is_the_usual_one(source, sampling):
    request, received = await source.think("unsure", Never, "json", 0.9, max_tokens=60, **sampling)
    plain = replace(request, core=msgspec.structs.replace(request.core, request_id="undrafted"))
    assert [lane for lane, _ in source.prefills].count(Lane.TAKEOVER) == 2
    assert received.token_ids == (await receive(source, plain)).token_ids


async def test_a_question_about_the_kind_gets_the_odds_of_transformers_from_the_cache(source):
    request, _ = await source.think("What is 40 + 2? " * 8, Never, max_tokens=4)
    tokenizer = source.renderer.tokenizer
    vocabulary = Vocabulary.of(tokenizer, source.config.reasoning_config)
    kinds = KindAsker(source, tokenizer, vocabulary, source.config.model_config.max_model_len)
    question = kinds._questions[0]
    odds = await kinds._score(request, [], question, count_prefill=lambda _: None)

    prompt = torch.tensor([[*request.core.prompt_token_ids, *question.token_ids]])
    logits = AutoModelForCausalLM.from_pretrained(tiny_dense())(prompt).logits[0, -1].float()
    expected = logits[question.yes].logsumexp(0) - logits[question.no].logsumexp(0)
    assert odds == pytest.approx(expected.item(), abs=1e-3)
    assert source.prefills[-1][1] < BLOCK + len(question.token_ids) < prompt.numel()
