"""What we know about one HTTP request while vLLM's code handles it.

vLLM passes nothing of ours from its routes down to its core client, so this is a context variable.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.outputs import CompletionOutput

from cluster.messages import LoopOptions, LoopReport, NoVoteReason, VoteReport
from deployments.adaptive.reading.task import UNKNOWN, Task
from deployments.adaptive.votes.options import VoteOptions
from deployments.gateway.config import GatewaySettings
from deployments.gateway.openai.admission import Admission
from deployments.gateway.openai.meter import Meter
from deployments.gateway.tenants.config import NOBODY, Tenant
from deployments.gateway.votes.vote import Vote
from scheduler_plugin.shares import Account


@dataclass
class Choice:
    engine: str = ""
    options: LoopOptions | None = None
    """Those that it runs with: its request's, or those for an adapter."""
    report: LoopReport | None = None
    """The latest that AdaptiveCompute has sent."""
    final_report: LoopReport | None = None
    """The one for the client, once the choice has finished."""
    vote: Vote | None = None
    no_vote: NoVoteReason | None = None
    """Why it is one sample, if a vote was wanted."""

    @property
    def vote_report(self) -> VoteReport | None:
        if self.vote:
            return self.vote.report
        return VoteReport(reason=self.no_vote) if self.no_vote else None


@dataclass
class RequestContext:
    admission: Admission
    tenant: Tenant = NOBODY
    meter: Meter | None = None
    """None on a server with no tenants."""
    is_background: bool = False
    extra_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the body that its schema does not know. Some of vLLM's schemas drop them."""
    task: Task = UNKNOWN
    options: LoopOptions | None = None
    """None if early exit is off for this request."""
    options_for_an_adapter: Callable[[], LoopOptions | None] = lambda: None
    """Gives what replaces `options` for an adapter. vLLM picks that only after they are set."""
    votes: VoteOptions | None = None
    """None if neither the request nor the settings want a vote."""
    deadline: float | None = None
    has_logprobs: bool = False
    keeps_chunks: bool = False
    """Whether the stream's tokens must not be merged under load."""
    sets_own_reserve: bool = False
    """Whether the request gave an `answer_reserve`, and so asked for its thinking to be cut."""
    on_report: Callable[["RequestContext", int], None] | None = None
    """Is called with a choice's index once that choice has its final report."""
    choices: list[Choice] = field(default_factory=list)
    """vLLM submits prompts, and each prompt's choices, in order: this is the response's order."""
    choice_group: str | None = None
    """The id that the choices now being submitted share."""
    vote: Vote | None = None
    """That of the choice now being submitted."""
    no_vote: NoVoteReason | None = None
    """Why the choices now being submitted have none, though `votes` is set."""

    @property
    def owner(self) -> Account:
        return Account(self.tenant.name, self.is_background)

    @property
    def has_reports(self) -> bool:
        return bool(self.options or self.votes)

    def begin_prompt(self, choices: int) -> None:
        """Call this before vLLM submits the choices of one prompt."""
        self.choice_group = uuid.uuid4().hex if choices > 1 or self.vote else None

    def finish(self, first: int, output: CompletionOutput) -> None:
        """Take a choice's last output, before vLLM makes any API's reply of it.

        `first` is the index in `choices` of the first choice for the same prompt.
        """
        index = first + output.index
        choice = self.choices[index]
        report = choice.report or (LoopReport() if choice.vote_report else None)
        if report is None or output.finish_reason in ("abort", "error"):
            return
        if (report.exit, report.reason) == ("early", "max_tokens") and not self.sets_own_reserve:
            # A rescued answer is often a guess, so the client must still see that it hit the limit.
            output.finish_reason, output.stop_reason = "length", None
        if output.finish_reason == "length" and report.exit != "early":
            report = replace(report, exit="length")
        choice.final_report = report
        if self.on_report and choice.report:
            self.on_report(self, index)


_current: ContextVar[RequestContext] = ContextVar("request_context")


@contextmanager
def new_context(
    limits: GatewaySettings, tenant: Tenant, meter: Meter | None = None
) -> Iterator[RequestContext]:
    """Set the context of this task, and of the tasks that it starts."""
    context = RequestContext(Admission(limits), tenant, meter)
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)
        context.admission.end()


def current_context() -> RequestContext:
    """Outside an HTTP request, this is a new context that reserves nothing."""
    if (context := _current.get(None)) is None:
        context = RequestContext(Admission(GatewaySettings()))
        context.admission.end()
    return context
