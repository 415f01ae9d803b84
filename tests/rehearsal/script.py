"""What the scripted worker writes: a recorded run, acted out.

A reply depends only on the prompt. A probe, an early exit and a failover all put the tokens so far
into a new prompt, so each gets the right reply without the worker knowing of the others.

Traces hold no tokens for the thinking, so it is filler of the recorded length, with "Wait" wherever
a probe was recorded. A probe gets the recorded tokens and logprobs.

The samples of one prompt differ. Each writes its number as its second word, so that every later
prompt tells which sample it continues.
"""

import operator
import random
import re
from collections import defaultdict
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

from deployments.adaptive.reading.short import BOX
from tests.rehearsal import kinds, samples
from tests.rehearsal.tokenizer import entry
from tests.support.tokenizer import EOS
from thinkserve.bench.traces.format import RecordedProbe, Trace, read_traces

THINK, END_THINK = "<think>", "</think>"
# Prompts are read byte by byte, so only the script can have written this as one token.
FIRST_WORD = "Okay"
FILLER = [f" {a}{b}{c}" for a in "bdgkmprtvz" for b in "aeiou" for c in "lnsx"]
FILLER_LOGPROB = -0.5
SAMPLE_WORDS = [f" #{number}" for number in range(samples.MOST)]
_FIXED_PIECES = [FIRST_WORD, "Wait", "Hmm", " \\boxed{", *FILLER, *SAMPLE_WORDS]
CRASH = "[crash]"
"""The worker raises on a prompt that holds this, which ends its engine core."""
_RUN_NAME = re.compile(r"\[run (\S+?)(?: seed (\d+))?\]")


def made_up_probe(position, answer, logprob):
    tokens = ["{", *answer, "}\n", END_THINK]
    return RecordedProbe(
        position=position,
        cost=len(tokens),
        answer=answer,
        tokens=tokens,
        logprobs=[logprob] * len(tokens),
        closed_thinking=True,
    )


SETTLES_AT = 300
MADE_UP_RUN = Trace(
    id="made-up",
    model="none",
    gold="42",
    final_answer="42",
    correct=True,
    tokens=1000,
    answer_tokens=24,
    probes=[made_up_probe(150, "41", -0.7), made_up_probe(SETTLES_AT, "42", -1e-5)],
)
"""Acted out when no traces are given: unsure at the first probe, and sure at the second."""


@cache
def read_runs(traces):
    """`traces` names a trace file, or a file of recorded samples."""
    if not traces:
        return [MADE_UP_RUN]
    return samples.read_as_runs(Path(traces)) or read_traces(Path(traces))


def prompt_for(run):
    """A prompt that holds this gets `run`. Any other gets a run chosen by its hash."""
    return f"[run {run.id}]" if run.seed is None else f"[run {run.id} seed {run.seed}]"


def pieces(runs):
    """Every piece of text that acting out `runs` writes as one token."""
    probes = (probe for run in runs for probe in (*run.probes, run.guess, run.draft) if probe)
    replies = (piece for probe in probes for piece, _ in _reply_of(probe))
    bare = {bare for piece in replies for bare in (piece, piece.removeprefix("{"))}
    return _FIXED_PIECES + sorted(bare - {"", THINK, END_THINK, EOS})


class Script:
    def __init__(self, tokenizer, runs):
        self._tokenizer = tokenizer
        self._runs = runs
        self._named = {(run.id, str(run.seed)): run for run in runs}
        self._named |= {(run.id, None): run for run in reversed(runs)}
        self._by_problem = defaultdict(list)
        for run in runs:
            self._by_problem[run.id].append(run)
        self._id = cache(lambda piece: tokenizer.token_to_id(entry(piece)))
        self._filler = [self._id(word) for word in FILLER]
        self._numbers = {self._id(word): number for number, word in enumerate(SAMPLE_WORDS)}
        self.has_samples = any(isinstance(run, samples.RecordedSample) for run in runs)

    def reply_to(self, prompt, sample=None):
        """The (token, logprob) pairs that follow `prompt`, up to the end token.

        `sample` is the request's number among the samples of its prompt, if it has one.
        """
        question, written = self._split(prompt)
        text = self._decode(question)
        if CRASH in text:
            raise ArithmeticError("The prompt asked for a crash.")
        sample = next((self._numbers[t] for t in written[:3] if t in self._numbers), sample)
        run, key = self._run_for(text, sample), text.encode()
        first_words = [FIRST_WORD] if sample is None else [FIRST_WORD, SAMPLE_WORDS[sample]]
        turn = text[-32:]
        if run.draft and not written and turn.endswith(END_THINK):
            return self._recorded(run.draft)
        if run.guess and not written and turn.endswith(BOX):
            return self._recorded(run.guess)
        if END_THINK in turn:  # The prompt switched thinking off.
            whole = [*map(self._id, first_words), *self._answer(run, run.final_answer, key)]
            return _as_filler(whole[len(written) :])

        whole = self._whole_run(run, key, first_words if THINK in turn else [THINK, *first_words])
        position = sum(takewhile(bool, map(operator.eq, whole, written)))
        inserted = written[position:]
        if not inserted:
            return _as_filler(whole[position:])
        if self._id(END_THINK) not in inserted:
            return self._probe_reply(run, position, self._decode(inserted))
        answered = len(inserted) - inserted.index(self._id(END_THINK)) - 1
        return _as_filler(self._answer(run, self._answer_at(run, position), key)[answered:])

    def scores(self, prompt, token_ids):
        """A (token, logprob) pair for each of `token_ids`, as the token that follows `prompt`."""
        words = kinds.likely_words(self._decode(prompt))
        likely = {self._tokenizer.encode(word).ids[0] for word in words}
        return [(each, kinds.LIKELY if each in likely else kinds.UNLIKELY) for each in token_ids]

    def past_the_end(self, position):
        """For a request that ignores the end token."""
        return self._filler[position * position % 197], FILLER_LOGPROB

    def _split(self, prompt):
        """The client's prompt, and what has been written after it."""
        first = self._id(FIRST_WORD)
        start = prompt.index(first) if first in prompt else len(prompt)
        start -= prompt[start - 1] == self._id(THINK)
        return prompt[:start], prompt[start:]

    def _run_for(self, text, sample):
        """Samples act out the runs of one problem in turn, unless the prompt names a seed."""
        name = names[-1].groups() if (names := list(_RUN_NAME.finditer(text))) else None
        run = self._named[name] if name else random.Random(text).choice(self._runs)
        if sample is None or (name and name[1]):
            return run
        runs = self._by_problem[run.id]
        return runs[sample % len(runs)]

    def _whole_run(self, run, key, opening):
        tokens = random.Random(key).choices(self._filler, k=run.thinking_tokens)
        for probe in run.probes:
            if probe.position < len(tokens):
                tokens[probe.position] = self._id("Wait")
        tokens[: len(opening)] = map(self._id, opening)
        if not run.answer_tokens:  # It was cut off while thinking.
            return [*tokens, self._id(EOS)]
        return [*tokens, self._id(END_THINK), *self._answer(run, run.final_answer, key)]

    def _answer(self, run, answer, key):
        """With the marker before it, as long as the recorded answer."""
        if run.kind in ("json", "tool_call"):
            return [*self._tokenizer.encode(answer).ids, self._id(EOS)]
        ending = [self._id(" \\boxed{"), *self._tokenizer.encode(answer + "}").ids, self._id(EOS)]
        words = max(0, run.answer_tokens - 1 - len(ending))
        return random.Random(b"answer" + key).choices(self._filler, k=words) + ending

    def _answer_at(self, run, position):
        known = run.cuts + [(p.position, p.answer or p.text or "") for p in run.probes]
        return max((each for each in known if each[0] <= position), default=(0, ""))[1]

    def _probe_reply(self, run, position, suffix):
        earlier = [probe for probe in run.probes if probe.position <= position]
        (first, logprob), *rest = _reply_of(earlier[-1]) if earlier else [("Hmm", FILLER_LOGPROB)]
        if suffix.endswith("{"):
            first = first.removeprefix("{")
        reply = [(first, logprob), *rest, (EOS, 0.0)]
        return [(self._id(piece), logprob) for piece, logprob in reply if piece]

    def _recorded(self, probe):
        return [(self._id(piece), logprob) for piece, logprob in _reply_of(probe) if piece]

    def _decode(self, token_ids):
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)


def _reply_of(probe):
    """The (piece, logprob) pairs of a recorded probe. Bare text is cut into as many as it cost."""
    pieces = probe.tokens
    if pieces is None:
        text = f"{{{probe.answer}}}" if probe.text is None else probe.text
        count = max(1, len(probe.logprobs or ()) or probe.cost)
        pieces = [text[a:b] for a, b in pairwise(len(text) * i // count for i in range(count + 1))]
    logprobs = probe.logprobs or [FILLER_LOGPROB] * len(pieces)
    return list(zip(pieces, logprobs, strict=False)) or [("Hmm", FILLER_LOGPROB)]


def _as_filler(token_ids):
    return list(map(_filler_pair, token_ids))


@cache  # Shared, so that the memory of a worker does not follow the length of its scripts.
def _filler_pair(token_id):
    return token_id, FILLER_LOGPROB
