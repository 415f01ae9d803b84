"""Refuse values that vLLM's checks pass, and that an engine core cannot hold.

A core does not refuse a request: an exception in its step, or in its input thread, ends it.
"""

import math
from copy import copy
from typing import Any, NoReturn

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from deployments.gateway.openai.request_context import RequestContext

SAMPLER_TABLES = {"logit_bias": 1024, "allowed_token_ids": 1024, "stop_token_ids": 128}
"""The entries that the sampler has for each request, on a GPU as on a CPU."""

MAX_ID_CHARS = 1024
"""A request's id travels with every token."""

_INT64 = np.iinfo(np.int64)
_RANGES = {
    # Logits are float32. They must stay finite when they are multiplied or divided by this, and
    # then by the temperature.
    "repetition_penalty": (1e-20, 1e20),
    "top_p": (float(np.finfo(np.float32).tiny), 1),
    "top_k": (-1, _INT64.max),
}
_UNSENDABLE = (msgspec.MsgspecError, OverflowError, TypeError, ValueError)
_ENCODER = MsgpackEncoder()  # Threads may share it, as no value here is a tensor.
_PARAMS_DECODER = MsgpackDecoder(SamplingParams)


def check(request: EngineCoreRequest, reasoning_parser_kwargs: Any = None) -> None:
    """`request` has passed vLLM's own checks, which cover token ids, logprobs and priority."""
    params = request.sampling_params
    _check_numbers(params)
    _check_tables(params)
    _check_a_token_is_left(params)
    _check_extra_args(params.extra_args or {})
    _check_arrival(params, reasoning_parser_kwargs)
    for name, text in (("request_id", request.request_id), ("session_id", request.session_id)):
        if len(text or "") > MAX_ID_CHARS:
            _refuse(name, f"is longer than {MAX_ID_CHARS} characters")
    if request.prompt_embeds is not None and not request.prompt_embeds.isfinite().all():
        _refuse("prompt_embeds", "must be finite in the model's dtype")


def _check_numbers(params: SamplingParams) -> None:
    # Each choice has its own seed, one above the last.
    ranges = _RANGES | {"seed": (_INT64.min, _INT64.max - (params.n - 1))}
    for name, (low, high) in ranges.items():
        if (value := getattr(params, name)) is not None and not low <= value <= high:
            _refuse(name, f"must be from {low} to {high}, not {value!s:.40}")


def _check_tables(params: SamplingParams) -> None:
    entries = {
        "logit_bias": params.logit_bias,
        "allowed_token_ids": params.allowed_token_ids,
        # The sampler sees these only under `min_tokens`, and the model's own are among them.
        "stop_token_ids": params.min_tokens and params.all_stop_token_ids,
    }
    for name, limit in SAMPLER_TABLES.items():
        if (count := len(entries[name] or ())) > limit:
            _refuse(name, f"comes to {count} entries; the limit is {limit}")


def _check_a_token_is_left(params: SamplingParams) -> None:
    """With every token masked, the probabilities are NaN and the sampled id is undefined."""
    banned = {word[-1] for word in params.bad_words_token_ids or ()}
    if params.min_tokens:
        banned |= params.all_stop_token_ids
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        _refuse("allowed_token_ids", "has only tokens that bad_words or min_tokens may forbid")


def _check_extra_args(args: dict[str, Any]) -> None:
    """These come from `vllm_xargs`, which has no schema, and from the fields of the same names."""
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance(args.get(name, {}), dict):
            _refuse(f"vllm_xargs.{name}", f"must be an object, given as the field {name}")
    cached = args.get("kv_transfer_params", {}).get("remote_prefill_cached_tokens")
    if isinstance(cached, int) and cached < 0:
        _refuse("kv_transfer_params", "must not have a negative remote_prefill_cached_tokens")
    for name, value in args.items():
        if isinstance(value, float) and not math.isfinite(value):
            _refuse(f"vllm_xargs.{name[:100]}", "must be finite")


def _check_arrival(params: SamplingParams, reasoning_parser_kwargs: Any) -> None:
    """Encode and decode as the way to a core does, which finds any value that does not fit."""
    params = copy(params)
    args = (params.extra_args or {}).items()
    params.extra_args = {k: v for k, v in args if not isinstance(v, RequestContext)}
    try:
        _PARAMS_DECODER.decode(_ENCODER.encode(params))
        _ENCODER.encode(reasoning_parser_kwargs)
    except _UNSENDABLE as error:
        fields = msgspec.structs.asdict(params) | {"chat_template_kwargs": reasoning_parser_kwargs}
        name = next((name for name, value in fields.items() if not _encodes(value)), "The request")
        _refuse(name, f"has a value that an engine cannot hold: {error}")


def _encodes(value: Any) -> bool:
    try:
        _ENCODER.encode(value)
    except _UNSENDABLE:
        return False
    return True


def _refuse(name: str, problem: str) -> NoReturn:
    raise VLLMValidationError(f"{name} {problem}.", parameter=name)
