"""The requests that clients send: each asks the scripted model for one recorded run."""

import itertools
import random
import time
from dataclasses import replace

from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.kv_cache_interface import MambaSpec

from cluster.messages import LoopProgress
from cluster.stream import GenerationRequest
from deployments.adaptive.methods import method_for
from tests.group.setups import LONG_PROMPT_TOKENS
from tests.rehearsal import memory, script
from tests.rehearsal.scripted_model import script_for
from thinkserve.bench.traces.scoring import score

_PROMPT_TOKENS = 100
_UNSURE = -0.7


class Workload:
    def __init__(self, setup, config, runs, seed):
        self._config, self._seed, self._long_every = config, seed, setup.long_every
        self._tokenizer = cached_tokenizer_from_config(config.model_config)
        runs = [run for run in runs if run.tokens <= (setup.longest_run or run.tokens)]
        self.runs = runs if setup.settles else list(map(never_sure, runs))
        self.script = script_for(config, self.runs)

    def new_requests(self, options):
        """Requests without end, the same ones whatever `options` are."""
        draw = random.Random(self._seed)
        for index in itertools.count():
            yield self.request(f"{index:x}", draw.choice(self.runs), options, self._length(index))

    def requests_under_way(self, count, options):
        """What a server that has run for long holds, with early exit on or off as `options` say.

        Each is at a random point of its output, and long outputs are more likely to be met.
        """
        draw = random.Random(self._seed)
        exits = [None] * len(self.runs)
        if options:
            outcomes = score(self.runs, method_for(options), False, None).outcomes
            exits = [each.position if each.exited else None for each in outcomes]
        ends = list(zip(self.runs, exits, strict=True))
        lengths = [at + run.answer_tokens if at else run.tokens for run, at in ends]
        for index, (run, at) in enumerate(draw.choices(ends, lengths, k=count)):
            request = self.request(f"begun-{index:x}", run, options, self._length(index))
            prompt = request.core.prompt_token_ids
            output = [token for token, _ in self.script.reply_to(prompt)]
            if at:
                output[at:] = [self._tokenizer.convert_tokens_to_ids(script.END_THINK)]
                output += [token for token, _ in self.script.reply_to(prompt + output)]
            progress = LoopProgress(output[: draw.randrange(len(output))], [])
            yield replace(request, progress=progress)

    def mean_kv_bytes(self):
        """What a chain holds on average while it runs, with early exit off."""
        lengths = [run.tokens for run in self.runs]
        context = _PROMPT_TOKENS + sum(each**2 for each in lengths) / (2 * sum(lengths))

        def blocks(layer):
            if isinstance(layer.spec, MambaSpec):
                return 1
            window = memory.window_of(layer) or context
            return min(context, window) / layer.spec.block_size + 0.5

        layers = memory.kv_cache_layers(self._config).values()
        return sum(blocks(layer) * layer.spec.page_size_bytes for layer in layers)

    def request(self, name, run, options, length=_PROMPT_TOKENS):
        def rendered(text):
            chat = [{"role": "user", "content": text}]
            return self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )

        text = f"{name}{script.prompt_for(run)}"
        prompt = rendered(text + "." * (length - len(rendered(text))))
        params = SamplingParams(max_tokens=self._config.model_config.max_model_len - len(prompt))
        params.update_from_generation_config({}, self._tokenizer.eos_token_id)
        core = EngineCoreRequest(
            request_id=name,
            prompt_token_ids=prompt,
            mm_features=None,
            sampling_params=params,
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        return GenerationRequest(core, adaptive=options)

    def _length(self, index):
        is_long = self._long_every and index % self._long_every == self._long_every - 1
        return LONG_PROMPT_TOKENS if is_long else _PROMPT_TOKENS


def never_sure(run):
    probes = [
        probe.model_copy(update={"logprobs": [_UNSURE] * len(probe.logprobs)})
        for probe in run.probes
    ]
    return run.model_copy(update={"probes": probes})


def spread_by_length(runs, wanted):
    """The middle run of each of `wanted` equal ranges, so that few runs have the lengths of all."""
    runs = sorted(runs, key=lambda run: run.tokens)
    return [runs[(2 * index + 1) * len(runs) // (2 * wanted)] for index in range(wanted)]
