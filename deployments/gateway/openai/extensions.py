"""Our fields on vLLM's routes: `adaptive_compute` and `deadline_ms` in, the loop's report out."""

import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError

from cluster.messages import AdaptiveOutcome, LoopOptions, LoopReport
from deployments.adaptive.config import InvalidOption
from deployments.gateway.openai import anthropic
from deployments.gateway.openai.admission import current_claim
from deployments.gateway.openai.request_context import RequestContext
from deployments.gateway.openai.usage import UsageReporter

FIELD = "adaptive_compute"
MAX_DEADLINE_MS = 10**12

Handler = Callable[[Any, Any], Awaitable[Any]]
_ABOUT_THINKING = ("thinking_token_budget", "chat_template_kwargs")
_LAST_EVENTS = ("response.completed", "response.incomplete")


class Extensions:
    def __init__(
        self,
        resolve: Callable[[Mapping[str, Any]], LoopOptions | None],
        usage: UsageReporter,
        on_finish: Callable[[LoopOptions, LoopReport, int], None] = lambda *_: None,
    ) -> None:
        """`on_finish` also gets the choice's index."""
        self._on_finish = on_finish
        self._resolve = resolve
        self._usage = usage

    def install(self, state: Any) -> None:
        choices = self._annotate_choices
        for serving, method, annotate in (
            (state.openai_serving_chat, "create_chat_completion", choices),
            (state.openai_serving_chat_batch, "create_batch_chat_completion", choices),
            (state.openai_serving_completion, "create_completion", choices),
            (state.openai_serving_responses, "create_responses", self._annotate_response),
            (state.anthropic_serving_messages, "create_chat_completion", self._annotate_message),
            (state.cohere_serving_chat_v2, "create_chat_completion", choices),
        ):
            if serving is not None:
                setattr(serving, method, self._wrap(getattr(serving, method), annotate))
        anthropic.keep_field(state.anthropic_serving_messages, FIELD)

    def _wrap(self, handler: Handler, annotate: Callable[[Any, RequestContext], Any]) -> Handler:
        async def handle(request: Any, raw_request: Any = None) -> Any:
            claim = current_claim()
            fields = request.model_extra or claim.extra_fields
            standard = {name: getattr(request, name, None) for name in _ABOUT_THINKING}
            standard["reasoning_effort"] = _effort_of(request)
            context = self._context_for({**fields, **standard})
            context.keeps_chunks = _needs_single_tokens(request)
            is_needed = context.options or context.deadline or context.keeps_chunks
            # A beam search asks for one token at a time.
            if not is_needed or getattr(request, "use_beam_search", False):
                return await handler(request, raw_request)
            claim.context = context
            result = await handler(request, raw_request)
            if isinstance(result, AsyncGenerator):
                return _annotated(result, annotate, context)
            return annotate(result, context)

        return handle

    def _context_for(self, fields: Mapping[str, Any]) -> RequestContext:
        try:
            return RequestContext(self._resolve(fields), _deadline(fields.get("deadline_ms")))
        except InvalidOption as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None

    def _annotate_choices(self, result: Any, context: RequestContext) -> Any:
        """`result` is a whole completion, an error, or a piece of an event stream."""
        if not isinstance(result, str):
            for choice in getattr(result, "choices", ()):
                if report := self._finish(context, choice.index, choice.finish_reason == "length"):
                    setattr(choice, FIELD, report)
            return result
        # Inside a JSON string these quotes would be escaped, so content cannot match.
        if '"finish_reason":"' not in result:
            return result
        return "\n".join(self._annotate_line(line, context) for line in result.split("\n"))

    def _annotate_line(self, line: str, context: RequestContext) -> str:
        if not line.startswith("data: {"):
            return line
        chunk = json.loads(line.removeprefix("data: "))
        for choice in chunk.get("choices", ()):
            reason = choice.get("finish_reason")
            if reason and (report := self._finish(context, choice["index"], reason == "length")):
                choice[FIELD] = report
        return "data: " + json.dumps(chunk, ensure_ascii=False, separators=(",", ":"))

    def _annotate_response(self, result: Any, context: RequestContext) -> Any:
        """`result` is a whole response, an error, or one event."""
        response = result.response if getattr(result, "type", "") in _LAST_EVENTS else result
        status = getattr(response, "status", None)
        if status in ("completed", "incomplete") and (
            report := self._finish(context, len(context.choices) - 1, status == "incomplete")
        ):
            setattr(response, FIELD, report)
        return result

    def _annotate_message(self, result: Any, context: RequestContext) -> Any:
        """`result` is a chat completion that is yet to be converted, or one Anthropic event."""

        def fields_for(ran_out: bool) -> dict[str, Any]:
            report = self._finish(context, 0, ran_out)
            return {FIELD: report} if report else {}

        if isinstance(result, str):
            return anthropic.annotate_event(result, fields_for)
        return self._annotate_choices(result, context)

    def _finish(self, context: RequestContext, index: int, ran_out: bool) -> dict[str, Any] | None:
        """Count a finished choice, and return its report if the loop ran."""
        if not context.choices or (report := context.choices[index].report) is None:
            return None
        if ran_out and report.exit != "early":
            report = replace(report, exit="length")
        outcome = AdaptiveOutcome(
            report.exit,
            report.probes,
            report.probe_tokens,
            report.discarded_tokens,
            report.probe_latencies,
            report.reason,
        )
        self._usage.add(context.choices[index].engine, outcome)
        if context.options:
            self._on_finish(context.options, report, index)
        return report.as_json()


async def _annotated(
    stream: AsyncGenerator[Any, None],
    annotate: Callable[[Any, RequestContext], Any],
    context: RequestContext,
) -> AsyncGenerator[Any, None]:
    async with aclosing(stream):
        async for piece in stream:
            yield annotate(piece, context)


def _effort_of(request: Any) -> str | None:
    """vLLM has made a chat request of an Anthropic one by now."""
    if isinstance(request, ResponsesRequest):
        return request.reasoning and request.reasoning.effort
    return getattr(request, "reasoning_effort", None)


def _needs_single_tokens(request: Any) -> bool:
    """Given several tokens at once, some of vLLM's tool parsers lose a call, and its responses
    route gives the thinking's logprobs to the answer."""
    if not getattr(request, "stream", False):
        return False
    has_logprobs = isinstance(request, ResponsesRequest) and request.is_include_output_logprobs()
    return has_logprobs or bool(getattr(request, "tools", None))


def _deadline(milliseconds: Any) -> float | None:
    if milliseconds is None:
        return None
    if type(milliseconds) not in (int, float) or not 0 < milliseconds <= MAX_DEADLINE_MS:
        raise InvalidOption("deadline_ms", f"must be a number above 0, up to {MAX_DEADLINE_MS}")
    return time.time() + milliseconds / 1000
