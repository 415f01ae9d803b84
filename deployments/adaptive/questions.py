"""What a probe asks the model, and how its reply is read."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.messages import Probe
from cluster.stream import GenerationFailed, GenerationRequest
from deployments.adaptive.chain import Chain
from deployments.adaptive.methods import Method, WholeAnswer
from deployments.adaptive.reading.short import read_answer
from deployments.adaptive.splice import is_self_contained, to_be_judged
from deployments.adaptive.vocabulary import Vocabulary
from scheduler_plugin.hints import REFUSALS

Reply = Sequence[tuple[int, float]]
"""Token ids, each with its logprob."""

_OPENING_TOKENS = 8


class ProbeRefused(Exception):
    """The scheduler would not run a probe or a question. That is normal under a full KV cache."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def raise_if_aborted(output: EngineCoreOutput) -> None:
    if output.finish_reason is FinishReason.ABORT and output.stop_reason in REFUSALS:
        raise ProbeRefused(str(output.stop_reason))
    if output.finish_reason in (FinishReason.ABORT, FinishReason.ERROR):
        raise GenerationFailed(f"finished with {output.finish_reason}", "internal")


def prefill_of(output: EngineCoreOutput) -> int:
    """The prompt tokens that the engine computed. Only a request's first output has them."""
    return output.prefill_stats.num_computed_tokens if output.prefill_stats else 0


class ShortQuestion:
    """Appends the method's prompt to the thinking, and reads a few tokens."""

    is_deliverable = False

    def __init__(self, vocabulary: Vocabulary, method: Method) -> None:
        self._vocabulary, self._method = vocabulary, method
        self._prompt = vocabulary.encode(method.options.prompt)

    def suffix(self, position: int) -> list[int]:
        return self._prompt

    def sampled(self, probe: GenerationRequest, max_tokens: int) -> GenerationRequest:
        return _greedy(probe, max_tokens, [self._vocabulary.eos_id, self._vocabulary.end_id])

    def read(self, position: int, reply: Reply) -> tuple[Probe, bool]:
        """The probe so far, and whether it is complete."""
        vocabulary = self._vocabulary
        token_ids, logprobs = zip(*reply, strict=True)
        text = vocabulary.decode([each for each in token_ids if each not in vocabulary.boundaries])
        said, end, _ = (
            text.partition(vocabulary.markers.end) if vocabulary.markers else (text, "", "")
        )
        answer = read_answer(self._method.options.prompt, said)
        tokens = tuple(map(vocabulary.piece, token_ids))
        probe = Probe(position, len(reply), text, answer, logprobs, bool(end), tokens=tokens)
        is_over = token_ids[-1] in vocabulary.boundaries or probe.closed_thinking
        return probe, is_over or self._method.has_seen_enough(probe)


class WholeQuestion:
    """Closes the thinking as an exit would, and reads the answer under the request's own grammar.

    Nothing else is appended, so the model is as free to make no call as it would be after an exit.
    """

    def __init__(
        self, vocabulary: Vocabulary, method: WholeAnswer, chain: Chain, main: SamplingParams
    ) -> None:
        self._vocabulary, self._method = vocabulary, method
        self.is_deliverable = is_self_contained(main)
        """Whether it samples as the request does, so that its reply can be the client's."""
        self._endings = [vocabulary.eos_id, *main.stop_token_ids]
        self.suffix = chain.closing

    def sampled(self, probe: GenerationRequest, max_tokens: int) -> GenerationRequest:
        grammar = probe.core.sampling_params.structured_outputs
        if self.is_deliverable:
            probe = to_be_judged(probe, max_tokens)
        else:
            probe = _greedy(probe, max_tokens, self._endings)
            probe.core.sampling_params.structured_outputs = grammar
        probe.core.reasoning_ended = True  # The request's grammar applies from here.
        return probe

    def read(self, position: int, reply: Reply) -> tuple[Probe, bool]:
        vocabulary = self._vocabulary
        if reply[-1][0] not in self._endings:
            opening = "".join(vocabulary.piece(token_id) for token_id, _ in reply[:_OPENING_TOKENS])
            return Probe(position, len(reply)), not self._method.is_worth_reading_on(opening)
        token_ids, logprobs = zip(*reply, strict=True)
        text, tokens = vocabulary.decode(token_ids[:-1]), tuple(map(vocabulary.piece, token_ids))
        # A model that thinks again has not answered, and a reply may hold only one marker.
        answer = "" if vocabulary.has_marker(text) else self._method.read(text)
        return Probe(position, len(reply), text, answer, logprobs, True, tokens=tokens), True


def _greedy(
    probe: GenerationRequest, max_tokens: int, endings: Sequence[int | None]
) -> GenerationRequest:
    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        logprobs=0,
        stop_token_ids=[each for each in endings if each is not None],
        detokenize=False,
    )
    return replace(probe, core=msgspec.structs.replace(probe.core, sampling_params=params))
