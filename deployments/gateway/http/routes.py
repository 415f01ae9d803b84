"""Every route of `vllm serve` and of ours: the app that answers it, and the key that it needs."""

from enum import Enum, auto
from typing import NamedTuple

from starlette.routing import compile_path


class App(Enum):
    OPENAI = auto()
    """vLLM's own app. Some of its routes exist only if a flag turns them on."""
    OPERATOR = auto()


class Key(Enum):
    NONE = auto()
    API = auto()
    """Needed only if the server has one."""
    PLAIN = auto()
    """The same, but the route affects or reveals every tenant, so only `--api-key` opens it."""
    ADMIN = auto()
    """Always needed. On a server that has none, the route is closed."""


class Kind(Enum):
    WORK = auto()
    """It uses the model or the tokenizer. The limits apply, errors count, and a drain waits."""
    HEALTH = auto()
    """It fails during a drain."""
    OTHER = auto()


class Route(NamedTuple):
    path: str
    """A template in FastAPI's syntax."""
    app: App
    key: Key
    kind: Kind = Kind.OTHER
    refusal: str = ""
    """Why the route gets a 501 where `vllm serve` would offer it."""


def _rows(paths: str, app: App, key: Key, kind: Kind = Kind.OTHER, why: str = "") -> list[Route]:
    return [Route(path, app, key, kind, why) for path in paths.split()]


def _refused(paths: str, why: str) -> list[Route]:
    return _rows(paths, App.OPENAI, Key.API, why=why)


_WORK = """
    /v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/models /invocations
    /v1/responses /v1/responses/{response_id} /v1/responses/{response_id}/cancel
    /v1/messages /v1/messages/count_tokens /cohere/v2/chat
    /generative_scoring /v1/decisions /v1/systemone /tokenize /detokenize /tokenizer_info
    /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
    /v1/chat/completions/derender /v1/completions/derender /inference/v1/generate
"""
_ON_EVERY_RANK = "/start_profile /stop_profile /reset_prefix_cache /reset_encoder_cache"
_ABOUT_THE_SERVER = """
    /version /is_scaling_elastic_ep /openapi.json /docs /docs/oauth2-redirect /redoc
    /static/{path:path}
"""
ADAPTER_PATHS = (
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/adapters",
    "/adapters/{adapter_name}",
)
"""As in vLLM, these exist only with `VLLM_ALLOW_RUNTIME_LORA_UPDATING`."""

ROUTES = (
    *_rows(_WORK, App.OPENAI, Key.API, Kind.WORK),
    *_rows(f"{_ON_EVERY_RANK} /reset_mm_cache /server_info", App.OPENAI, Key.PLAIN),
    *_rows(_ABOUT_THE_SERVER, App.OPENAI, Key.NONE),
    *_rows("/health_generate", App.OPENAI, Key.NONE, Kind.HEALTH),
    *_rows("/health /ping", App.OPERATOR, Key.NONE, Kind.HEALTH),
    *_rows("/metrics /load /kv_event_sources", App.OPERATOR, Key.NONE),
    *_rows("/admin/{path:path}", App.OPERATOR, Key.ADMIN),
    *(Route(path, App.OPERATOR, Key.ADMIN) for path in ADAPTER_PATHS),
    *_refused(
        "/abort_requests /inference/v1/abort_requests",
        "the request may be on another Gateway. Close its connection to abort it.",
    ),
    *_refused("/scale_elastic_ep", "a group scales whole. Set cluster.max_groups."),
    *_refused(
        "/sleep /wake_up /is_sleeping /release_kv_cache_memory /pause /resume /is_paused "
        "/checkpoint/prepare /checkpoint/restore /checkpoint/status",
        "a group that restarts or is added would come up awake. Delete the application to free "
        "its GPUs.",
    ),
    *_refused(
        "/init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update "
        "/start_draft_weight_update /update_weights /finish_weight_update /update_weight_version "
        "/weight_info /weight_checker /get_world_size /collective_rpc",
        "a group that restarts or is added would not have the change. Redeploy instead.",
    ),
)
"""A test checks that all of vLLM's routes are here. A plugin's routes need the API key."""

_LITERAL = {route.path: route for route in ROUTES if "{" not in route.path}
_PATTERNS = [(compile_path(route.path)[0], route) for route in ROUTES if "{" in route.path]


def route_for(path: str) -> Route | None:
    if path in _LITERAL:
        return _LITERAL[path]
    return next((route for pattern, route in _PATTERNS if pattern.match(path)), None)
