"""What can be changed on a running scheduler, within which limits, and what it reports back."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, create_model


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class _Strict(_Frozen):
    """Does not coerce: `true`, `8.0` and `"8"` are all refused for an integer."""

    model_config = ConfigDict(strict=True)


class LiveConfig(_Strict):
    """The scheduler settings that can change under traffic.

    To add one, declare it here under its name in vLLM's `SchedulerConfig`, which gives its boot
    value, and write it to the scheduler in `LiveMixin._apply`.
    """

    max_num_seqs: int = Field(ge=1)
    """The most requests that run at once, probes aside."""

    max_num_batched_tokens: int = Field(ge=1)
    """The most tokens computed in one step."""

    long_prefill_token_threshold: int = Field(ge=0)
    """The most prompt tokens one request computes in a step while others want a turn; 0 is off."""

    policy: str = Field(min_length=1)
    """The order of admission: fcfs, priority, deadline, or the name of an installed policy."""

    def merged(self, change: "SchedulerReconfigure | LiveConfig") -> Self:
        """These settings, overridden by the fields that `change` sets."""
        return self.model_copy(update=change.model_dump(exclude_none=True))


def _with_optional_fields(model: type[BaseModel]) -> Any:
    fields: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        kind: Any = field.annotation
        optional = Field(default=None, description=field.description)
        fields[name] = (Annotated[kind | None, *field.metadata, optional], None)
    return create_model(f"Optional{model.__name__}", __base__=_Strict, **fields)


_OptionalLiveConfig: Any = _with_optional_fields(LiveConfig)


class SchedulerReconfigure(_OptionalLiveConfig):
    """A change to any subset of `LiveConfig`. Fields left out keep their values."""


class ReconfigureError(ValueError):
    """A refused change. The message names the field, its value and the limit it breaks."""

    def __init__(self, field: str, value: int | str, limit: str) -> None:
        super().__init__(field, value, limit)  # These arguments let it cross a process boundary.
        self.field = field
        self.value = value
        self.limit = limit

    def __str__(self) -> str:
        return f"{self.field}={self.value!r} {self.limit}"


class Ceiling(_Frozen):
    """The sizes an engine booted with. Its buffers and CUDA graphs allow no more."""

    max_num_seqs: int = Field(ge=1)
    """The most requests that can run at once, without the probe slots."""

    max_num_batched_tokens: int = Field(ge=1)
    """The most tokens a step can compute, without any added for the probe slots."""


class Limits(_Frozen):
    """Everything needed to tell whether an engine can run with a `LiveConfig`."""

    ceiling: Ceiling
    """The upper bounds fixed at boot."""

    max_model_len: int = Field(ge=1)
    """The context length."""

    chunked_prefill: bool = True
    """Whether a prompt may be spread over several steps."""

    speculative_tokens: int = Field(default=0, ge=0)
    """The tokens that speculative decoding adds to each decoding request in a step."""

    min_chunk_tokens: int = Field(default=1, ge=1)
    """The longest run of prompt tokens that the model must compute in one step."""

    probe_slots: int = Field(default=0, ge=0)
    """Slots above `max_num_seqs` that only probes may take."""

    policies: tuple[str, ...] = ("fcfs", "priority", "deadline")
    """The names of the policies installed in the engine."""

    @property
    def tokens_per_decode(self) -> int:
        return 1 + self.speculative_tokens

    def lowered(self, config: LiveConfig, seqs: int | None, budget: int | None) -> LiveConfig:
        """A valid `config` with no more than `seqs` and `budget`, as far as that stays valid."""
        seqs = min(config.max_num_seqs, seqs or config.max_num_seqs)
        least = max(self.min_chunk_tokens, 0 if self.chunked_prefill else self.max_model_len)
        most = config.max_num_batched_tokens
        budget = min(most, max(budget or most, least, self.tokens_per_decode))
        if budget < most:
            seqs = min(seqs, budget // self.tokens_per_decode)
        return config.model_copy(update={"max_num_seqs": seqs, "max_num_batched_tokens": budget})

    def within_ceiling(self, config: LiveConfig) -> LiveConfig:
        return self.lowered(config, self.ceiling.max_num_seqs, self.ceiling.max_num_batched_tokens)

    def check(self, config: LiveConfig) -> None:
        """Raise `ReconfigureError` unless the engine can run with `config`."""
        for violation in self.violations(config):
            raise violation

    def violations(self, config: LiveConfig) -> Iterator[ReconfigureError]:
        yield from self._ceiling_violations(config)
        yield from self._budget_violations(config)
        yield from self._threshold_violations(config.long_prefill_token_threshold)
        if config.policy not in self.policies:
            limit = f"is not installed; choose from {', '.join(self.policies)}"
            yield ReconfigureError("policy", config.policy, limit)

    def _ceiling_violations(self, config: LiveConfig) -> Iterator[ReconfigureError]:
        for field, ceiling in self.ceiling:
            if (value := getattr(config, field)) > ceiling:
                limit = f"is above the ceiling of {ceiling}; raising that takes a restart"
                yield ReconfigureError(field, value, limit)

    def _budget_violations(self, config: LiveConfig) -> Iterator[ReconfigureError]:
        budget = config.max_num_batched_tokens
        if budget == self.ceiling.max_num_batched_tokens:
            return  # vLLM accepted this budget at boot, for as many requests as can ever run.

        decodes = f"one step of max_num_seqs={config.max_num_seqs} requests"
        if self.speculative_tokens:
            decodes += f" with {self.speculative_tokens} speculative tokens each"
        floors = {
            decodes: config.max_num_seqs * self.tokens_per_decode,
            "the longest input that this model cannot split": self.min_chunk_tokens,
        }
        if not self.chunked_prefill:
            floors["max_model_len, as chunked prefill is off"] = self.max_model_len
        reason, floor = max(floors.items(), key=lambda item: item[1])
        if budget < floor:
            floor = min(floor, self.ceiling.max_num_batched_tokens)
            limit = f"is below the minimum of {floor}: it must hold {reason}"
            yield ReconfigureError("max_num_batched_tokens", budget, limit)

    def _threshold_violations(self, threshold: int) -> Iterator[ReconfigureError]:
        if threshold == 0:
            return
        floor = max(self.min_chunk_tokens, self.tokens_per_decode)
        if not self.chunked_prefill:
            limit = "must be 0, as chunked prefill is off"
        elif threshold > self.max_model_len:
            limit = f"is above max_model_len={self.max_model_len}"
        elif threshold < floor:
            limit = (
                f"is below the minimum of {floor}, the shortest chunk the engine allows; 0 is off"
            )
        else:
            return
        yield ReconfigureError("long_prefill_token_threshold", threshold, limit)


class SchedulerStatus(_Frozen):
    """One engine core's scheduler, read between two steps."""

    version: int = Field(ge=0)
    """The version of `config`. A fresh core is at 0."""

    config: LiveConfig
    """The settings in force."""

    boot: LiveConfig
    """The settings the core started with."""

    limits: Limits
    """What a change is checked against."""

    running: int = Field(ge=0)
    """Requests in the batch, probes included."""

    waiting: int = Field(ge=0)
    """Requests in the queue."""

    steps: int = Field(ge=0)
    """Steps scheduled since boot."""

    applied_at_step: int = Field(default=0, ge=0)
    """The value of `steps` when this version was applied."""

    probe_prefill_tokens: int = Field(default=0, ge=0)
    """Prompt tokens computed for probes and continuations since boot."""

    held_for_transfer: int = Field(default=0, ge=0)
    """Finished requests that keep their KV blocks until a transfer to or from them has ended."""

    background_running: int = Field(default=0, ge=0)
    """How many of `running` are background work."""

    background_kv_usage: float = Field(default=0, ge=0, le=1)
    """The share of the KV cache that only background work holds."""

    preempted_tokens: int = Field(default=0, ge=0)
    """The length of the ordinary requests that were preempted, and wait to go on."""

    background_waiting: int = Field(default=0, ge=0)
    """How many of `waiting` are background work."""

    displaced: dict[str, int] = {}
    """Requests that gave way since boot: as `background` work, or for another tenant's `share`."""
