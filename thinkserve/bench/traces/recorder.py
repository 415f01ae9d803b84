"""Making one trace: the probes, cuts and draft of a full run, sent from the client side."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from deployments.adaptive.drafts import LONGEST_DRAFT, closing_text
from deployments.adaptive.methods import Method, Probe, Prompting, WholeAnswer
from deployments.adaptive.reading.final import answer_of
from deployments.adaptive.reading.short import BOX, first_box, read_answer
from deployments.adaptive.reading.structured import may_open_a_call, read_calls
from deployments.adaptive.schedule import Schedule
from thinkserve.bench.traces.format import RecordedProbe
from thinkserve.bench.traces.thinking import find_thinking, start_marker_for
from thinkserve.client.openai_api import Reply
from thinkserve.client.openai_client import Client

_CUT_CUE = "\n\n**Final Answer**\n\\boxed"
_CUT_TOKENS = 32
_OPENING_TOKENS = 3
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_PROMPT_END_TOKENS = 8
# A model's sampling defaults may set a repetition penalty, which a short probe never has.
_GREEDY = {"temperature": 0, "repetition_penalty": 1}
_ANSWER_FIELDS = (
    *("response_format", "structured_outputs", "seed", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "bad_words"),
    *("allowed_token_ids", "stop_token_ids"),
)
"""The request's grammar and sampling, which a draft and a whole probe keep."""
_SCHEDULING_FIELDS = ("priority", "cache_salt")


@dataclass(frozen=True, slots=True)
class Recorder:
    client: Client
    method: Method
    end_marker: str
    cut_interval: int
    """Tokens between cuts (see `Trace.cuts`), or 0 for no cuts."""
    request: Mapping[str, Any] = field(default_factory=dict)
    """The body of the chat request."""
    records_draft: bool = True
    start_marker: str | None = None
    """By default, the one that goes with `end_marker`."""

    async def examine(self, run: Reply) -> dict[str, Any]:
        """The fields of a trace that come from `run`, which must have its token ids."""
        kind, pieces = self.method.options.kind, await self.client.pieces(run.token_ids)
        thinking = find_thinking(
            await self.client.decode(run.prompt_token_ids[-_PROMPT_END_TOKENS:]),
            pieces,
            self._markers,
            has_tools=kind == "tool_call",
            is_marked=len(await self.client.encode(self.end_marker)) == 1,
        )
        suffix_tokens = len(await self.client.encode(self._suffix_after("")))
        schedule = Schedule(self.method, suffix_tokens, len(run.prompt_token_ids))
        # A draft is long, so it is written while the probes are sent.
        drafted, probes = await asyncio.gather(
            self._draft(run, thinking.start, schedule.allowance(thinking.start or 0)),
            self._probes(run, [] if kind == "open" else pieces[: thinking.end], schedule),
        )
        return {
            "tokens": len(pieces),
            "answer_tokens": len(pieces) - thinking.end,
            "thinking_start": thinking.start,
            "truncated": run.finish_reason == "length",
            "kind": kind,
            "probes": probes,
            **drafted,
            "cuts": await self._cuts(run, thinking.end) if kind == "short" else [],
            "prompt": self.method.options.prompt,
            "suffix_tokens": suffix_tokens,
            "text": await self.client.decode(run.token_ids),
        }

    async def calls_as_written(self, run: Reply) -> str:
        """The run's calls in the model's own format, which is how a probe's answer has them."""
        text = await self.client.decode(run.token_ids[:-1])  # The last token ends the reply.
        return answer_of("tool_call", text.split(self.end_marker)[-1])

    @property
    def _markers(self) -> tuple[str, str]:
        return self.start_marker or start_marker_for(self.end_marker), self.end_marker

    async def _draft(self, run: Reply, start: int | None, guess_allowance: int) -> dict[str, Any]:
        """The guess and the whole draft, however unsure, so that any rule can be replayed."""
        kind = self.method.options.kind
        if not self.records_draft or start is None or kind == "open":
            return {}
        opened = [*run.prompt_token_ids, *run.token_ids[:start]]
        (before,) = await self.client.pieces(opened[-1:])
        closing = await self.client.encode(closing_text(self.end_marker, before))
        fields: dict[str, Any] = {"closing_tokens": len(closing)}
        if kind == "short":
            prompt = [*opened, *await self.client.encode(self.method.options.prompt)]
            if self._fits(prompt, guess_allowance):
                fields["guess"] = _in_full(await self._ask(prompt, start, guess_allowance))
        if (room := min(LONGEST_DRAFT, self._room_after(run, [*opened, *closing]))) > 0:
            fields["draft"] = _in_full(await self._ask_whole([*opened, *closing], start, room))
        return fields

    async def _probes(
        self, run: Reply, thinking: Sequence[str], schedule: Schedule
    ) -> list[RecordedProbe]:
        """Probe at every position where a server would, if it never exited early."""
        recorded = []
        for position, upcoming in enumerate(thinking):
            if not schedule.is_due(position):
                continue
            before = "".join(thinking[max(0, position - 4) : position])
            if not schedule.is_probe_point(position, before, upcoming):
                continue
            if not self.method.options.reads_past_code and "```" in "".join(thinking[:position]):
                break
            suffix = await self.client.encode(self._suffix_after(before))
            prompt = [*run.prompt_token_ids, *run.token_ids[:position], *suffix]
            allowance = schedule.allowance(position)
            if self._fits(prompt, allowance) and not await self._splits_character(run, position):
                probe = await self._ask(prompt, position, allowance)
                # The trace keeps the call as it was written, since that is what gets graded.
                defaults = self.method.options.tool_defaults
                read = read_calls(probe.answer, defaults) if defaults else ""
                schedule.record(replace(probe, answer=read or probe.answer))
                recorded.append(self._as_recorded(probe))
        return recorded

    def _suffix_after(self, before: str) -> str:
        if isinstance(self.method, WholeAnswer):
            return self.end_marker if before.endswith("\n") else f"\n{self.end_marker}"
        return self.method.options.prompt

    async def _ask(self, prompt: list[int], position: int, allowance: int) -> Probe:
        """The probe, up to where a server would have ended it."""
        if isinstance(self.method, WholeAnswer):
            return await self._ask_whole(prompt, position, allowance)
        choice = await self._continue_scored(prompt, allowance, _GREEDY)
        token_ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        without_eos = token_ids[:-1] if choice["finish_reason"] == "stop" else token_ids
        probe = Probe(position, cost=0)
        for cost in range(1, len(token_ids) + 1):
            text = await self.client.decode(without_eos[:cost])
            before_marker, end, _ = text.partition(self.end_marker)
            answer = read_answer(self.method.options.prompt, before_marker)
            probe = Probe(position, cost, text, answer, tuple(logprobs[:cost]), bool(end))
            if probe.closed_thinking or self.method.has_seen_enough(probe):
                break
        return replace(probe, tokens=tuple(await self.client.pieces(token_ids[: probe.cost])))

    async def _ask_whole(self, prompt: list[int], position: int, allowance: int) -> Probe:
        """All that the model writes after a closed thinking, sampled as the request is."""
        kind, fields = self.method.options.kind, self._own(_ANSWER_FIELDS)
        # The opening of a call comes first, so that prose is not generated to its end.
        is_call = kind == "tool_call"
        for limit in (_OPENING_TOKENS, allowance) if is_call else (allowance,):
            choice = await self._continue_scored(prompt, min(limit, allowance), fields)
            tokens = tuple(await self.client.pieces(choice["token_ids"]))
            logprobs = tuple(choice["logprobs"]["token_logprobs"])
            for cost, said in enumerate(accumulate(tokens), start=1):
                # A model that thinks again has not answered.
                thinks_again = any(marker in said for marker in self._markers)
                if thinks_again or (is_call and not may_open_a_call(said)):
                    return Probe(position, cost, said, "", logprobs[:cost], tokens=tokens[:cost])
        has_ended = choice["finish_reason"] == "stop"
        text = await self.client.decode(choice["token_ids"][: -1 if has_ended else None])
        answer = (read_calls(text) if is_call else answer_of(kind, text)) if has_ended else ""
        return Probe(position, len(tokens), text, answer, logprobs, has_ended, tokens=tokens)

    def _as_recorded(self, probe: Probe) -> RecordedProbe:
        if isinstance(self.method, Prompting):
            # With no logprobs, `bench replay` picks this method and reads answers from the text.
            return RecordedProbe(position=probe.position, cost=probe.cost, text=probe.text)
        return _in_full(probe)

    async def _cuts(self, run: Reply, thinking_tokens: int) -> list[tuple[int, str]]:
        """The model's boxed answer if its thinking is closed at each multiple of the interval."""
        if not self.cut_interval:
            return []
        suffix = await self.client.encode((self.end_marker if run.thinking else "") + _CUT_CUE)
        cuts = []
        for position in range(self.cut_interval, thinking_tokens, self.cut_interval):
            prompt = [*run.prompt_token_ids, *run.token_ids[:position], *suffix]
            if self._fits(prompt, _CUT_TOKENS):
                choice = await self._continue(prompt, _CUT_TOKENS, _GREEDY)
                cuts.append((position, first_box(BOX + choice["text"])))
        return cuts

    async def _continue_scored(
        self, prompt: list[int], tokens: int, fields: Mapping[str, Any]
    ) -> dict[str, Any]:
        scored = {**fields, "logprobs": 0, "return_token_ids": True}
        return await self._continue(prompt, tokens, scored)

    async def _continue(
        self, prompt: list[int], tokens: int, fields: Mapping[str, Any]
    ) -> dict[str, Any]:
        fields = {**fields, **self._own(_SCHEDULING_FIELDS), "adaptive_compute": False}
        return await self.client.complete(prompt, max_tokens=tokens, **fields)

    def _own(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.request[name] for name in names if self.request.get(name) is not None}

    def _room_after(self, run: Reply, prompt: Sequence[int]) -> int:
        """How many tokens the request's own limit, and the context, leave after `prompt`."""
        own = self.request.get("max_tokens")
        limits = (own and own + len(run.prompt_token_ids), self.client.model.context)
        return min((limit - len(prompt) for limit in limits if limit), default=LONGEST_DRAFT)

    async def _splits_character(self, run: Reply, position: int) -> bool:
        text = await self.client.decode(run.token_ids[max(0, position - 4) : position])
        return text.endswith(_BROKEN_CHARACTER)

    def _fits(self, prompt: Sequence[int], tokens: int) -> bool:
        context = self.client.model.context
        return context is None or len(prompt) + tokens <= context


def _in_full(probe: Probe) -> RecordedProbe:
    return RecordedProbe(
        position=probe.position,
        cost=probe.cost,
        text=probe.text,
        answer=probe.answer,
        tokens=list(probe.tokens),
        logprobs=list(probe.logprobs),
        closed_thinking=probe.closed_thinking,
    )
