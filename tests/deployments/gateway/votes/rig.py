"""A Gateway over engines that recite a script for each sample of a vote."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists

from cluster.messages import LoopReport
from cluster.stream import Delta
from deployments.gateway.votes.sample import SAMPLE_NUMBER
from scheduler_plugin.hints import Lane
from tests.deployments.gateway.reciting import Reciter
from tests.deployments.gateway.rig import gateway

OPTIONS = {"reasoning_parser": "qwen3", "enable_auto_tool_choice": True}
OPTIONS |= {"tool_call_parser": "hermes", "served_model_name": "m", "enable_scale_out": True}
CHAT = "/v1/chat/completions"


def votes(most=16, **fields):
    return {"adaptive_compute": {"votes": most, "kind": "short"} | fields}


def says(answer, thinking="Hm."):
    return ["<think>", thinking, "</think>", f"It is \\boxed{{{answer}}}"]


def stalls(gate=None, thinking="Well, well."):
    """Thinks until `gate` opens, and by default for ever."""
    return ["<think>", thinking, gate or asyncio.Event()]


def after(gate, answer):
    return [*stalls(gate), *says(answer)[2:]]


def number_of(request):
    return (request.core.sampling_params.extra_args or {}).get(SAMPLE_NUMBER, 0)


@dataclass
class Voter(Reciter):
    """Sample i recites `scripts[i]`, or the last. It waits at an event, and raises an exception.

    Each of its tokens has the logprob -i. It cannot answer a question about a request's kind.
    """

    written: list = field(default_factory=list)
    questions: list = field(default_factory=list)

    def length_of(self, script):
        """With the end token, unless it never gets there."""
        has_end = not isinstance(script[-1], asyncio.Event)
        return has_end + sum(len(self.encode(part)) for part in script if type(part) is str)

    async def deltas(self, request, pool):
        if request.lane is Lane.PROBE:
            self.questions.append(request)
            return
        self.requests.append(request)
        self.active.add(request.id)
        try:
            async for delta in self._recite(request):
                self.written += delta.output.new_token_ids
                yield delta
        finally:
            self.active.discard(request.id)

    async def _recite(self, request):
        number, params = number_of(request), request.core.sampling_params
        prompt, eos = request.core.prompt_token_ids, self.tokenizer.eos_token_id
        steps = []
        for part in self.scripts[min(number, len(self.scripts) - 1)]:
            steps += self.encode(part) if type(part) is str else [part]
        to_skip = len(prompt) - (request.own_prompt_length or len(prompt))
        left, report = params.max_tokens, None
        prefill = PrefillStats(num_prompt_tokens=len(prompt), num_cached_tokens=4 * bool(number))
        for step in [*steps, eos]:
            if isinstance(step, asyncio.Event):
                await step.wait()
            elif isinstance(step, Exception):
                raise step
            elif isinstance(step, LoopReport):
                report = request.adaptive and step
            elif (to_skip := to_skip - 1) < 0:
                left -= 1
                ending = FinishReason.STOP if step == eos else None if left else FinishReason.LENGTH
                output = EngineCoreOutput(request.id, [step], finish_reason=ending)
                output.prefill_stats, prefill = prefill, None
                if params.num_logprobs is not None:
                    shape = 1, 1 + params.num_logprobs
                    rows = np.full(shape, step, np.int32), np.full(shape, -number, np.float32)
                    output.new_logprobs = LogprobsLists(*rows, np.ones(1, np.int32))
                yield Delta(output, self.name, time.time(), report)
                if ending is not None:
                    return


@asynccontextmanager
async def voting(model, *scripts, settings=None, engines=1, **options):
    async with gateway(settings, engines, Voter, model=model, **OPTIONS | options) as rig:
        for engine in rig.engines:
            engine.tokenizer, engine.scripts = get_tokenizer(model), scripts
        yield rig, rig.engines[0]
