"""What replicas send one another, apart from the token streams of `stream.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import urlencode

from pydantic import BaseModel

from scheduler_plugin.shares import Account

Config = TypeVar("Config", bound=BaseModel)


class Demand(NamedTuple):
    """What some open requests ask of a rank."""

    tokens: int = 0
    """Still to compute: `prompt_tokens`, and a fixed amount for each request."""
    chains: int = 0
    """The requests that need a slot, which probes do not."""
    starting: int = 0
    """The new requests that have no token yet."""
    prompt_tokens: int = 0
    """What those have to prefill."""


class RankRoom(NamedTuple):
    """A rank's slots, and its KV cache in tokens. A block that requests share counts once."""

    slots: int
    capacity: int
    held: int = 0
    background_held: int = 0
    """The part of `held` that background work would give up."""
    preempted: int = 0
    """What the ordinary requests that were preempted need to go on."""


class RankLoad(NamedTuple):
    """What an Engine has to compute, by the id of the pool that sent it, and what it holds."""

    ordinary: Mapping[str, Demand]
    background: Mapping[str, Demand]
    queued: Mapping[Account, int]
    """The tokens of the requests that have no token yet."""
    room: RankRoom | None = None
    """None if the model has no KV cache."""
    missing_adapters: frozenset[int] = frozenset()
    """The ids of the adapters that it could not load."""


@dataclass(frozen=True)
class Versioned(Generic[Config]):
    """One version of a live resource's settings."""

    version: int
    config: Config


class ResourceAddress(NamedTuple):
    """Which live resource an admin call is for, as in `/admin/NAME?model=MODEL&role=ROLE`."""

    name: str
    role: Literal["decode", "prefill"] = "decode"
    """`decode` also stands for the engines of a server with no prefill groups."""
    model: str = ""

    def __str__(self) -> str:
        query = {"model": self.model, "role": "prefill" if self.role == "prefill" else ""}
        given = urlencode({name: value for name, value in query.items() if value})
        return f"/admin/{self.name}?{given}".removesuffix("?")


@dataclass(frozen=True)
class KeptConfig:
    """What a Gateway needs to build the app of a model that is asleep."""

    pickled: bytes
    """See `deployments/engine/kept_config.py`."""
    hf_token: str | None = field(repr=False)


@dataclass(frozen=True)
class AdminReply:
    """An admin call's outcome. A refusal is data, since Ray adds a traceback to an exception."""

    status: int
    body: dict[str, Any]


AnswerKind = Literal["short", "tool_call", "json", "open"]
"""What a request asks for. `open` is text, code, or several things, which no probe can read."""

ToolDefaults = Mapping[str, Mapping[str, Any]]
"""By a tool's name, the default of each of its optional arguments that has one."""

ExitReason = Literal["settled", "draft", "max_tokens", "deadline", "loop", "load", "unclosed"]
"""After `draft` the model did not think. `unclosed` means that it ended its turn mid-thought."""


@dataclass(frozen=True, slots=True)
class AuditPlan:
    """Marks a request that is probed as usual, but thinks in full."""

    rule: str
    """A hash of the model and of the settings that decide what a probe finds."""
    threshold: float | None
    """The threshold that other requests of its kind exit at. None if they do not."""
    is_shadow: bool = False
    """Whether the cutoffs are off too, so that the reply is as with no loop."""
    arrived_at: float = field(default=0, compare=False)
    """In seconds since the epoch."""
    draft_threshold: float | None = None
    """That above which other requests of its kind keep a draft. None if they try none."""
    writes_at: float | None = None
    """If set, the answer that an exit at this threshold would get is written after the reply has
    ended. One more delta, which has no tokens, then follows the finished one."""


class Effect(NamedTuple):
    """What one exit does to a reply, or is expected to do."""

    changed: float
    """The chance that the answer differs from that of the full run."""
    saved: float
    """Generated tokens, net of those of probes."""


@dataclass(frozen=True, slots=True)
class DraftAudit:
    """What each threshold for drafts would have done with one audited request's draft."""

    written: tuple[bool, ...]
    """Whether the draft would have been begun. A short answer's unsure guess rules it out."""
    kept: tuple[bool, ...]
    spent: tuple[int, ...]
    """The tokens generated: all of the request's if it is kept, and otherwise those it wastes."""
    computed: tuple[int, ...]
    """As `spent`, with prefill."""
    is_changed: bool
    """Whether its answer is not the full run's. If that has none: whether it is in doubt."""


@dataclass(frozen=True, slots=True)
class Audit:
    """What exits would have done to one audited request. It holds counts, and no text.

    `spent`, `computed`, `exits` and `changed` have a column for each threshold and cap.
    """

    plan: AuditPlan
    kind: AnswerKind
    tokens: int
    """Those of the full run, without its probes."""
    spent: tuple[int, ...]
    """The tokens that it would have generated, with probes."""
    computed: tuple[int, ...]
    """As `spent`, with all else that early exit would have made an engine compute for it."""
    overhead: int
    """What an engine computed for the full run's probes and questions, prefill included."""
    exits: tuple[bool, ...]
    changed: tuple[bool, ...] | None
    """Whether its answer would have changed. None if it has no answer to compare."""
    is_lost: bool = False
    """Whether the full run ended before its answer, so that no exit could have changed one."""
    cutoff: tuple[ExitReason, Effect | None] | None = None
    """The rule that closed its thinking with no probe, or would have, and the effect if known."""
    blind_cuts: tuple[Effect | None, ...] = ()
    """The effect of closing the thinking at each cap that it reached, lowest first, unprobed."""
    doubtful: tuple[bool, ...] | None = None
    """In place of `changed`: whether its later probes or its prose speak against the exit."""
    draft: DraftAudit | None = None
    """If one was tried. Only `overhead` includes its cost."""


@dataclass(frozen=True, slots=True)
class WrittenAnswer:
    """How the answer that was written after an audit's cut compares. It holds no text."""

    plan: AuditPlan
    is_box_changed: bool
    """Whether the probe at the cut differed from the full run, which is what the audit counted."""
    is_changed: bool | None = None
    """Whether this answer differs from the full run's. None if it was not finished."""
    extra_tokens: int = 0
    """How much longer it is than the full run's answer, which is what the audit charged."""
    tokens: int = 0
    """All that an engine generated for it."""
    prefill: int = 0


Effort = Literal["light", "medium", "heavy"]
"""How hard the thinking is cut."""


@dataclass(frozen=True)
class Cut:
    """How much less the autopilot has one tenant's requests think. By default, no less."""

    effort: Effort | None = None
    """Settle at this effort's threshold, where that is looser than a request's own."""
    thinking_cap: int | None = None
    """Close the thinking at the first probe past this many tokens that finds an answer."""
    confidence: float | None = None
    """Close the thinking at a probe above this. It is too low for the exit to count as settled."""
    priority: int | None = None
    """That of the tenant's queue. Its more urgent requests, with a lower number, are spared."""


@dataclass(frozen=True)
class Allowance:
    """How far the audit lets the autopilot cut. By default there is no limit, and no evidence."""

    max_changed: float | None = None
    """The limit on changed answers. With none, only the efforts may be used."""
    confidences: tuple[float, ...] = ()
    """Those that are shown to be within the limit, from the strictest."""
    lowest_cap: int | None = None
    """The lowest cap that is within the limit, together with the last of `confidences`."""
    tokens_per_request: float | None = None
    """What an engine would compute for an average request's output, under the deepest cut."""
    uncut_tokens_per_request: float | None = None
    is_by_tenant: bool = False
    """Whether the server has tenants, each of which has an allowance of its own."""


@dataclass(frozen=True, slots=True)
class Chains:
    """One tenant's running chains of thought that the autopilot may cut."""

    lengths: Sequence[int] = ()
    """In tokens, of those that are still thinking."""
    cut: int = 0
    """How many have been closed for load, and so will soon leave their slots."""
    priority: int | None = None
    """That of the most urgent one."""


@dataclass(frozen=True, slots=True)
class LoopOptions:
    """How the loop runs for one request."""

    method: str
    token_interval: int
    prompt: str
    threshold: float
    window: int
    must_close_thinking: bool
    ignores_closing_brace: bool
    answer_reserve: int = 0
    may_settle: bool = True
    """If not, there are no probes, and only a cutoff closes the thinking."""
    kind: AnswerKind = "short"
    asks_for_kind: bool = False
    """Whether the model must first say that one short answer is all that the request wants."""
    reads_past_code: bool = False
    """Whether code in the thinking is only quoted, so that probes go on after it."""
    has_tools: bool = False
    """Whether the model may call one. If not, the start of a call in its thinking is a quote."""
    tool_defaults: ToolDefaults | None = None
    probe_timeout_s: float | None = None
    """Unset: the value that the replica started with."""
    draft_threshold: float | None = None
    """If set, try a draft first, and keep it above this confidence. An audit never keeps one."""
    audit: AuditPlan | None = None
    under_load: Mapping[Effort, tuple[float, int]] | None = None
    """The threshold and the window for each `Cut.effort`. If None, no `Cut` applies at all."""


@dataclass(frozen=True, slots=True)
class Probe:
    """What the model wrote when it was asked for its answer partway through its thinking."""

    position: int
    """How many output tokens came before the probe."""
    cost: int
    """How many tokens the reply took."""
    text: str = ""
    answer: str = ""
    """Empty if the probe failed, or found nothing that could be an answer."""
    logprobs: tuple[float, ...] = ()
    closed_thinking: bool = False
    failed: bool = False
    """Whether it timed out, or its engine gave an error or was lost."""
    tokens: tuple[str, ...] = ()
    """The text of each token of `logprobs`. Some traces do not have it."""
    prefill: int = 0
    """How many tokens of its prompt the engine had to compute."""


@dataclass(frozen=True, slots=True)
class Draft:
    """What came of trying the answer before any thinking."""

    confidences: tuple[float, ...]
    """The confidence after each token that was generated for it. It never rises."""
    answer: str = ""
    """Empty unless the draft was finished, and could be kept at a low enough threshold."""
    prefill: int = 0
    """How many prompt tokens the engine computed for it."""
    dropped: int = 0
    """How many tokens the model had thought by the time that the draft took its place."""
    lead: int = 0
    """The tokens of the empty thinking block, which come before it in the reply."""
    restart: int = 0
    """How many prompt tokens the engine computed again, so that the model could think after all."""
    overrun: int = 0
    """If it was thrown away, the further tokens that were generated before the thinking resumed."""


@dataclass(frozen=True, slots=True)
class LoopReport:
    """What the loop has spent on one choice."""

    exit: Literal["early", "natural", "length"] = "natural"
    probes: int = 0
    probe_tokens: int = 0
    prefill_tokens: int = 0
    """The prompt tokens that an engine computed for its probes, questions and continuations."""
    discarded_tokens: int = 0
    confidence: float = 0.0
    """The method's confidence at the last probe."""
    probe_latencies: tuple[float, ...] = ()
    """Seconds that each probe took. For metrics only."""
    last_probe: Probe | None = None
    """With the earlier reports, this lets another replica take the loop over."""
    reason: ExitReason | None = None
    """Why the thinking was closed, after an early exit."""
    audit: Audit | None = None
    """In the last report of an audited request."""
    written: WrittenAnswer | None = None
    """In the delta that follows the finished one. See `AuditPlan.writes_at`."""
    kind: AnswerKind | None = None
    """What the model said that the request wants, if it was asked."""
    closed_at: int = 0
    """After an early exit, how many tokens were delivered before the thinking was closed."""
    threshold: float | None = None
    """After an exit at a probe, the loosest threshold that applied, the autopilot's included."""
    draft: Draft | None = None
    """If one was tried. Unless they are the reply, its tokens count as discarded."""

    def as_json(self) -> dict[str, Any]:
        return {
            "exit": self.exit,
            **({"reason": self.reason} if self.reason else {}),
            "probes": self.probes,
            "probe_tokens": self.probe_tokens,
            "discarded_tokens": self.discarded_tokens,
            "confidence": self.confidence,
        }


@dataclass(frozen=True, slots=True)
class LoopProgress:
    """How far a choice had got when the replica that ran its loop was lost."""

    token_ids: list[int]
    reports: list[LoopReport]


NoVoteReason = Literal["open", "no_answer", "greedy", "several_choices", "unsupported"]
"""Why a reply is one sample's, and not that of a vote."""

VoteReason = NoVoteReason | Literal["deadline", "failed"]
"""Those, and why the leader so far won before the vote was decided."""


@dataclass(frozen=True, slots=True)
class VoteReport:
    """How the vote for one choice went."""

    started: int = 1
    finished: int = 1
    answers: Mapping[str, int] = field(default_factory=dict)
    """The votes for each answer."""
    reason: VoteReason | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "started": self.started,
            "finished": self.finished,
            "agreeing": max(self.answers.values(), default=0),
            "answers": dict(self.answers),
            **({"reason": self.reason} if self.reason else {}),
        }


@dataclass(frozen=True)
class AdaptiveOutcome:
    """How one choice that went through the loop ended, and what its probes cost."""

    exit: str
    probes: int
    probe_tokens: int
    discarded_tokens: int
    probe_seconds: tuple[float, ...]
    reason: ExitReason | None = None


FailoverCause = Literal["engine_died", "link_reset", "loop_lost"]


@dataclass(frozen=True)
class Failover:
    """A stream that was taken over after a fault."""

    cause: FailoverCause


@dataclass(frozen=True)
class ProfilerCall:
    """The arguments of vLLM's `profile_async`."""

    is_start: bool = True
    profile_prefix: str | None = None
    delay_iterations: int | None = None
    max_iterations: int | None = None
    profiler_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class Crash:
    """An Engine's last message when its core has died or stalled."""

    on_trial: str | None = None
    """The id of the request that was on trial, and so takes the blame."""
    tenants: frozenset[str] = frozenset()
    """Those whose requests the core has ever had."""
    waiting: frozenset[str] = frozenset()
    """The ids of the requests that still waited for their trial."""


@dataclass(frozen=True)
class TenantsServed:
    """The tenants whose requests an Engine's core has ever had."""

    names: frozenset[str]


@dataclass(frozen=True)
class Rejection:
    """A request that a Gateway did not admit."""

    reason: str
