"""The server's settings, a request's fields, and how they resolve to the loop's options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from cluster.config import change_body_for
from cluster.messages import AnswerKind, LoopOptions
from deployments.adaptive.methods import METHODS, load_method
from deployments.adaptive.presets import DRAFT_THRESHOLD, WINDOWS, Effort, preset_for
from deployments.adaptive.reading.task import Task
from deployments.adaptive.request_body import (
    EFFORT_FOR,
    NEVER_SETTLES,
    allows_draft,
    asks_for_early_exit,
    asks_only_for_a_draft,
    overrides_the_server,
)
from deployments.adaptive.votes.options import MOST_VOTES, VoteOptions
from deployments.adaptive.votes.rule import VoteRule

TokenInterval = Annotated[int, Field(ge=1, le=1_000_000_000)]
Prompt = Annotated[str, Field(min_length=1, max_length=1024)]
Threshold = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Window = Annotated[int, Field(ge=1, le=64)]
AnswerReserve = Annotated[int, Field(ge=0, le=1_000_000_000)]
Votes = Annotated[int, Field(ge=1, le=MOST_VOTES)]

_SWITCHES = ("settle_tool_calls", "settle_json")
_ANY_TASK = Task()

USUAL_AUDIT_SHARE = 0.05
SUGGESTED_LIMIT = 0.05


class AdaptiveSettings(BaseModel):
    """Stop thinking once the answer is settled. A request may override these."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    enabled: bool = False
    """Turn early exit on for every request that does not opt out. The model must think."""
    method: str = "answer"
    """The stop rule: answer, logprob, agreement, prompting, or your own as package.module:Class."""
    effort: Effort = "medium"
    """How hard to cut the thinking: heavy stops soonest. It sets the threshold and the window."""
    token_interval: TokenInterval = 64
    """The fewest tokens between two probes. Below 64, it also raises their budget."""
    prompt: Prompt | None = None
    """The text that a probe appends to the thinking, up to 1,024 characters. Unset: the
    method's own."""
    threshold: Threshold | None = None
    """The confidence above which to stop, for all methods but prompting. Unset: by effort."""
    window: Window | None = None
    """For prompting, how many equal answers in a row stop the thinking. Unset: by effort."""
    answer_reserve: AnswerReserve = 800
    """Tokens for the answer of a reply that runs out of tokens or time, up to half of max_tokens.
    0 turns those two exits off."""
    settle_tool_calls: bool | None = None
    """Whether a request with tools may exit once its call is settled. Unset: only under
    max_changed, or if the request asks for early exit itself."""
    settle_json: bool | None = None
    """The same, for a request for JSON."""
    draft_first: bool | None = None
    """Try the answer before any thinking, and keep it if the model is sure of it. Unset: only
    under max_changed, for the kinds of request on which the audit has shown that it pays."""
    audit_share: float = Field(default=0, ge=0, le=1)
    """The share of requests that think in full, while the audit counts what exits would have
    saved and changed. 1 is shadow mode. With max_changed, the default is 0.05."""
    max_changed: float | None = Field(default=None, gt=0, lt=1)
    """The share of answers that exits may change, among requests that could exit. The audit then
    chooses the threshold."""
    probe_timeout_s: float = Field(default=60, gt=0, le=3600)
    """How long a probe may hold tokens back before it is given up."""
    votes: Votes = 1
    """Draw up to this many samples, and reply with the answer that most give. 1 is no
    vote. This works with early exit on or off."""
    vote_rule: VoteRule = "lead"
    """lead starts few samples, and adds more on disagreement. exact starts them all, and always
    gives the answer of the full majority."""

    @model_validator(mode="before")
    @classmethod
    def _audit_for_a_limit(cls, values: Any) -> Any:
        has_limit = isinstance(values, dict) and values.get("max_changed") is not None
        return {"audit_share": USUAL_AUDIT_SHARE} | values if has_limit else values

    @field_validator("method")
    @classmethod
    def _is_name_or_import_path(cls, method: str) -> str:
        if method not in METHODS and not {".", ":"} & set(method):
            raise ValueError(f"must be one of {', '.join(METHODS)}, or package.module:Class")
        return method

    def check_method(self) -> None:
        """Import the method, so that a wrong path fails at start-up and not in a request."""
        try:
            load_method(self.method)
        except ValueError as error:
            raise InvalidOption("adaptive_compute.method", str(error)) from error


AdaptiveChange = change_body_for(AdaptiveSettings)


class InvalidOption(ValueError):
    """A field has a value that we cannot use. The message starts with the field's name."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class SettingsWithOwnThreshold(AdaptiveSettings):
    """Those of a tenant that names its effort or threshold. The audit may only tighten that."""


def check_overrides(values: Mapping[str, Any]) -> None:
    """Check a tenant's `adaptive_compute`. The `ValueError` names the field, and not its value."""
    try:
        AdaptiveChange.model_validate(dict(values))
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"]
        if first["type"] in ("extra_forbidden", "invalid_key"):
            reason = f"is not one of {', '.join(AdaptiveChange.model_fields)}"
        raise InvalidOption(str(first["loc"][0]), reason) from None
    # A closed list: a change of the file must never make the server import something.
    if "method" in values and values["method"] not in METHODS:
        reason = f"must be one of {', '.join(METHODS)}. Leave it out to use the server's own"
        raise InvalidOption("method", reason)


def with_overrides(settings: AdaptiveSettings, values: Mapping[str, Any]) -> AdaptiveSettings:
    """The server's `settings` under a tenant's `values`, which have passed `check_overrides`."""
    if not values:
        return settings
    if values.get("max_changed") is not None and not settings.audit_share:
        values = {"audit_share": USUAL_AUDIT_SHARE, **values}
    has_own_threshold = "effort" in values or values.get("threshold") is not None
    model = SettingsWithOwnThreshold if has_own_threshold else AdaptiveSettings
    return model.model_validate(dict(_overridden(settings, values)))


def resolve(
    settings: AdaptiveSettings,
    body: Mapping[str, Any],
    model: str,
    has_markers: bool,
    task: Task = _ANY_TASK,
) -> LoopOptions | None:
    """The options for a request with the fields `body`. None if early exit is off for it."""
    field, dynasor = body.get("adaptive_compute"), body.get("dynasor")
    if not isinstance(field, bool | dict | None):
        raise InvalidOption("adaptive_compute", "must be true, false or an object")
    has_tools = task.kind == "tool_call"  # Whatever kind the client states.
    asked: dict[str, Any] = {}
    if dynasor is not None:
        asked |= _parse(_DynasorField, "dynasor", dynasor).as_overrides()
    if isinstance(field, dict):
        asked |= _parse(_RequestField, "adaptive_compute", field).model_dump(exclude_none=True)

    is_asked_for = asks_for_early_exit(field) or dynasor is not None
    if field is False or not (is_asked_for or (settings.enabled and has_markers)):
        return None
    if kind := asked.pop("kind", None):
        task = Task(kind, tool_defaults=task.tool_defaults)
    if (is_explicit := overrides_the_server(body)) and not asks_only_for_a_draft(body):
        asked = {name: True for name in _SWITCHES if getattr(settings, name) is None} | asked
    if not allows_draft(body):
        asked["draft_first"] = False
    options = options_for(_overridden(settings, asked), model, has_markers, task)
    options = replace(options, has_tools=has_tools)
    reasoning_effort = "" if is_explicit else str(body.get("reasoning_effort"))
    if effort := EFFORT_FOR.get(reasoning_effort):
        usual = options_for(_overridden(settings, {"effort": effort}), model, has_markers)
        # Asking for more thought must never get less than the server's own values give.
        pick = max if effort == "light" else min
        threshold, window = (
            pick(usual.threshold, options.threshold),
            pick(usual.window, options.window),
        )
        return replace(options, threshold=threshold, window=window)
    return replace(options, may_settle=False) if reasoning_effort in NEVER_SETTLES else options


def resolve_votes(
    settings: AdaptiveSettings, body: Mapping[str, Any], task: Task
) -> VoteOptions | None:
    """The vote for a request with the fields `body`. None if it is to have one sample."""
    field = body.get("adaptive_compute")
    is_object = isinstance(field, dict)
    asked = _parse(_RequestField, "adaptive_compute", field) if is_object else _NOTHING_ASKED
    if field is False or (votes := asked.votes or settings.votes) == 1:
        return None
    return VoteOptions(
        votes,
        asked.vote_rule or settings.vote_rule,
        replace(task, kind=asked.kind, is_known=True) if asked.kind else task,
        has_tools=task.kind == "tool_call",
        is_asked_for=asked.votes is not None,
    )


def options_for(
    settings: AdaptiveSettings, model: str, has_markers: bool = True, task: Task = _ANY_TASK
) -> LoopOptions:
    """Fill in what `settings` leave unset from the model's preset."""
    preset = preset_for(model)
    threshold = settings.threshold
    if threshold is None:
        threshold = preset.threshold(settings.method, settings.effort)
    kind = _kind_to_probe_for(task.kind, settings, has_markers)
    drafts = settings.draft_first and kind != "open" and has_markers and can_judge_drafts(settings)
    wants_one_value = task.kind == "short" and task.is_known
    return LoopOptions(
        method=settings.method,
        token_interval=settings.token_interval,
        prompt=settings.prompt or load_method(settings.method).default_prompt,
        threshold=threshold,
        window=settings.window or WINDOWS[settings.effort],
        must_close_thinking=preset.must_close_thinking and has_markers,
        ignores_closing_brace=preset.ignores_closing_brace,
        answer_reserve=settings.answer_reserve,
        may_settle=_may_settle(task.kind, kind, settings),
        kind=kind,
        asks_for_kind=kind == "short" and not (wants_one_value or settings.prompt),
        reads_past_code=wants_one_value or kind in ("tool_call", "json"),
        tool_defaults=task.tool_defaults,
        draft_threshold=DRAFT_THRESHOLD if drafts else None,
    )


def can_judge_drafts(settings: AdaptiveSettings) -> bool:
    """Only the method `answer`, with its own prompt, reads every kind of answer."""
    return settings.method == "answer" and not settings.prompt


def values_under_load(settings: AdaptiveSettings, model: str) -> dict[Effort, tuple[float, int]]:
    """The threshold and the window for each effort that the autopilot may ask for."""
    preset = preset_for(model)
    return {each: (preset.threshold(settings.method, each), WINDOWS[each]) for each in WINDOWS}


def _may_settle(asked_for: AnswerKind, probed_for: AnswerKind, settings: AdaptiveSettings) -> bool:
    switch = {"tool_call": settings.settle_tool_calls, "json": settings.settle_json}.get(asked_for)
    if switch is not None:
        return switch
    # Shadow mode takes no exit, and reports those that it could have taken.
    is_on_trial = settings.max_changed is not None or settings.audit_share == 1
    return probed_for == "short" or (probed_for != "open" and is_on_trial)


def _kind_to_probe_for(
    kind: AnswerKind, settings: AdaptiveSettings, has_markers: bool
) -> AnswerKind:
    """The kind of answer that a request's probes will read.

    A prompt of the user's own is asked as it is. Only `answer` can read a call or an object.
    """
    if settings.prompt and kind != "open":
        return "short"
    can_read_whole = settings.method == "answer" and has_markers
    return kind if kind == "open" or can_read_whole else "short"


def _overridden(settings: AdaptiveSettings, asked: Mapping[str, Any]) -> AdaptiveSettings:
    """Apply a request's or a tenant's fields. Values for another method or effort are dropped."""
    stale: list[str] = []
    if asked.get("method", settings.method) != settings.method:
        stale = ["prompt", "threshold", "window"]
    elif "effort" in asked:
        stale = ["threshold", "window"]
    return settings.model_copy(update={**dict.fromkeys(stale), **asked})


class _RequestField(BaseModel):
    """A request's `adaptive_compute` object. The aliases are the names that Dynasor uses."""

    model_config = ConfigDict(extra="forbid", strict=True)

    # A closed list: a client must never be able to make the server import something.
    method: Literal["answer", "logprob", "agreement", "prompting"] | None = Field(
        None, validation_alias=AliasChoices("method", "mode")
    )
    kind: AnswerKind | None = None
    effort: Effort | None = None
    token_interval: TokenInterval | None = None
    prompt: Prompt | None = Field(None, validation_alias=AliasChoices("prompt", "probe_text"))
    threshold: Threshold | None = None
    window: Window | None = Field(None, validation_alias=AliasChoices("window", "certainty_window"))
    answer_reserve: AnswerReserve | None = None
    settle_tool_calls: bool | None = None
    settle_json: bool | None = None
    draft_first: bool | None = None
    votes: Votes | None = None
    vote_rule: VoteRule | None = None
    # Dynasor appends this to an answer that it writes itself. Here the model writes the answer.
    probe_text_end: Prompt | None = Field(None, exclude=True)


_NOTHING_ASKED = _RequestField.model_validate({})


class _DynasorField(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    saving_effort: Literal["mild", "low", "mid", "high", "crazy"] = "mid"

    def as_overrides(self) -> dict[str, Any]:
        window = {"mild": 8, "low": 5, "mid": 3, "high": 2, "crazy": 2}[self.saving_effort]
        interval = 32 if self.saving_effort == "crazy" else 64
        return {"method": "prompting", "window": window, "token_interval": interval}


_Model = TypeVar("_Model", bound=BaseModel)


def _parse(model: type[_Model], name: str, value: Any) -> _Model:
    if not isinstance(value, dict):
        raise InvalidOption(name, "must be an object")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"]
        if first["type"] == "extra_forbidden":
            reason = "unknown field, or an alias of a field that is already given"
        raise InvalidOption(".".join([name, *map(str, first["loc"])]), reason) from None
