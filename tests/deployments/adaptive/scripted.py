"""A token source that follows a script, and what the loop tests do with it."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from transformers import AutoTokenizer
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists

from cluster.stream import Delta, GenerationRequest
from deployments.adaptive.config import AdaptiveSettings, resolve
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.loop import AdaptiveLoop
from deployments.adaptive.prober import Backend
from deployments.adaptive.vocabulary import Markers, Vocabulary
from scheduler_plugin.hints import Lane
from tests.cluster.stand_ins import Scripted

MODEL = "HuggingFaceTB/SmolLM3-3B"  # Only its tokenizer is fetched.
MARKERS = Markers("<think>", "</think>", "</think>")
EOS = "<|im_end|>"
ANSWER = "\nThe sum is 42." + EOS
LANES_OF_AN_EXIT = (Lane.NORMAL, Lane.PROBE, Lane.CONTINUATION)
SURE, UNSURE = ("{42}\n", 0.9999), ("{41}\n", 0.5)

# Time is counted in turns of the event loop, so that no test depends on the machine's speed.
TURNS_PER_STEP = 10


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@cache
def vocabulary(markers=MARKERS):
    return Vocabulary(tokenizer(), markers)


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def decode(token_ids):
    return tokenizer().decode(token_ids)


def chat_prompt(*turns, **template_options):
    turns = turns or ("What is 40 + 2?",)
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)
    ]
    return tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **template_options
    )


def make_request(adaptive=True, prompt=None, id="r", model=MODEL, max_tokens=8000, **sampling):
    core = EngineCoreRequest(
        request_id=id,
        prompt_token_ids=encode(prompt or chat_prompt()),
        mm_features=None,
        sampling_params=SamplingParams(max_tokens=max_tokens, **sampling),
        pooling_params=None,
        arrival_time=0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
        reasoning_ended=False,
    )
    options = resolve(AdaptiveSettings(), {"adaptive_compute": adaptive}, model, has_markers=True)
    return GenerationRequest(core, adaptive=options)


def logprob_of(token_id):
    """What the scripted model gives a token outside probes, so that a row names its token."""
    return -1 - token_id / 2**17


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def is_draft(request):
    return request.id.endswith("-draft")


@dataclass
class ScriptedSource(Scripted):
    """`reply(context)` gives a probe's text and each token's probability. It may be async."""

    output: str
    reply: object = lambda context: SURE
    answer: str = ANSWER
    tokens_per_delta: int = 1
    probe_delay: int = 0
    """In engine steps."""
    prefill: object = lambda request: 0
    """How many of a request's prompt tokens the engine says that it computed."""
    encode: object = encode
    decode: object = decode
    context: int = 2**20
    draft: tuple = ("Hello." + EOS, 0.1)
    """What follows an empty thinking block, and one probability for all its tokens, or a list."""
    requests: list = field(default_factory=list)
    generated: Counter = field(default_factory=Counter)
    open: set = field(default_factory=set)
    open_at_admission: dict = field(default_factory=dict)

    def in_lane(self, lane):
        return [request for request in self.requests if request.lane is lane]

    async def deltas(self, request):
        self.requests.append(request)
        self.open.add(request.id)
        try:
            text, probability = await self._script(request)
            self.open_at_admission[request.id] = set(self.open)
            params = request.core.sampling_params
            room = self.context - len(request.core.prompt_token_ids)
            token_ids = self.encode(text)[: min(params.max_tokens, room)]
            ending = FinishReason.STOP if token_ids == self.encode(text) else FinishReason.LENGTH
            for start in range(0, len(token_ids), self.tokens_per_delta):
                new = token_ids[start : start + self.tokens_per_delta]
                await turns(TURNS_PER_STEP * len(new))
                odds = probability[start] if isinstance(probability, list) else probability
                output = EngineCoreOutput(request.id, new, _rows(new, params, odds))
                if start == 0:
                    output.events = [request.id]
                    output.prefill_stats = PrefillStats(
                        len(request.core.prompt_token_ids), self.prefill(request)
                    )
                if start + len(new) == len(token_ids):
                    output.finish_reason = ending
                self.generated[request.id] += len(new)
                yield Delta(output, engine="rank-1", timestamp=0)
        finally:
            self.open.discard(request.id)

    async def _script(self, request):
        if request.lane is Lane.NORMAL:
            return self.output, None
        if request.lane is Lane.TAKEOVER:
            await turns(TURNS_PER_STEP)
            if is_draft(request):
                return self.draft
            given = self.decode(request.core.prompt_token_ids[request.own_prompt_length :])
            return self.output.removeprefix(given), None
        if request.lane is Lane.CONTINUATION:
            await turns(TURNS_PER_STEP)
            return self.answer, None
        await turns(TURNS_PER_STEP * self.probe_delay)
        reply = self.reply(self.decode(request.core.prompt_token_ids))
        return await reply if asyncio.iscoroutine(reply) else reply


def _rows(token_ids, params, probability):
    if params.logprobs is None:
        return None
    ids = np.array([[each + rival for rival in range(params.logprobs + 1)] for each in token_ids])
    logprobs = logprob_of(ids) if probability is None else np.full(ids.shape, math.log(probability))
    return LogprobsLists(ids, logprobs, np.ones(len(ids), int))


def loop_over(source, markers=MARKERS, max_model_len=16384, probe_timeout_s=60, **fields):
    kinds = KindAsker(source, tokenizer(), vocabulary(markers), max_model_len)
    return AdaptiveLoop(
        Backend(source, vocabulary(markers), max_model_len, probe_timeout_s, kinds, **fields)
    )


@dataclass
class Received:
    deltas: list

    @property
    def token_ids(self):
        return [each for delta in self.deltas for each in delta.output.new_token_ids]

    @property
    def text(self):
        return decode(self.token_ids)

    @property
    def report(self):
        return next((delta.report for delta in reversed(self.deltas) if delta.report), None)

    @property
    def finish_reason(self):
        assert not any(delta.output.finished for delta in self.deltas[:-1])
        return self.deltas[-1].output.finish_reason


async def receive(source, request):
    received = Received([])
    await source.generate(request, received.deltas.append)
    return received


async def run(source, request=None, **server):
    received = await receive(loop_over(source, **server), request or make_request())
    assert not source.open
    return received
