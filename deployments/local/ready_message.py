"""What a user needs once the server is up: where it is, and something to try."""

import json
import shlex
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from deployments.gateway.ingress import Greeting
from deployments.local.model_starts import ModelStarts

_QUESTION = {"role": "user", "content": "What is the capital of Peru?"}
_CHAT = "chat/completions", {"messages": [_QUESTION], "max_tokens": 32}
_COMPLETION = "completions", {"prompt": "The capital of Peru is", "max_tokens": 32}


def ready_message(
    greeting: Greeting, url: str, dashboard: str, seconds: float, starts: ModelStarts | None = None
) -> str:
    """`starts` is None on a server with no `models` section."""
    path, fields = _CHAT if greeting.has_chat_template else _COMPLETION
    subject, models = greeting.model or "The model", []
    if starts:
        subject, models = "thinkserve", list(_models(starts, greeting.failures))
        usable = [greeting.model, *starts.named("ready"), *starts.named("asleep")]
        fields = {"model": next(filter(None, usable))} | fields
    # The next start would take a tenant's key in VLLM_API_KEY for one of the server's own.
    variable = "OPENAI_API_KEY" if greeting.tenants_file else "VLLM_API_KEY"
    needs_key = greeting.needs_key or greeting.tenants_file
    key = f' -H "Authorization: Bearer ${variable}"' if needs_key else ""
    lines = [
        f"\n{subject} is ready at {url}, after {seconds:.0f} s.",
        *models,
        greeting.way_in,
        *_tenants(greeting),
        *([dashboard] if dashboard else []),
        f"\n  curl {shlex.quote(f'{url}v1/{path}')} -H 'Content-Type: application/json'{key} \\",
        f"    -d {shlex.quote(json.dumps(fields))}\n",
    ]
    return "\n".join(lines)


def _models(starts: ModelStarts, failures: Mapping[str, str]) -> Iterator[str]:
    width = max(map(len, starts.models))
    for name, start in starts.models.items():
        state, cause = (
            ("failed", failures[name]) if name in failures else (start.state, start.cause)
        )
        cause = "The first request starts it." if state == "asleep" else cause
        yield f"  {name:{width}}  {state}" + (f". {cause}" if cause else "")


def _tenants(greeting: Greeting) -> Iterator[str]:
    if path := greeting.tenants_file:
        yield f"Tenants are on, from {path}, and a request needs a key. This makes one:"
        yield f"  export OPENAI_API_KEY=$(thinkserve tenants add NAME --file {shlex.quote(path)})"
    if header := greeting.tenant_header:
        yield f"Tenants are named by the header {header}, which a trusted proxy must set."


def dashboard_line(address: str | None, needs_token: bool) -> str:
    """Where Ray's dashboard is and how to get in, or "" if it is not running."""
    if not address:
        return ""
    line = f"The Ray dashboard is at http://{address}"
    if not needs_token:
        return line
    # By its path, because `make serve` runs in an environment that the user's shell may not have.
    ray = shlex.quote(str(Path(sysconfig.get_path("scripts"), "ray")))
    return f"{line}\nIt asks for a token, which this prints: {ray} get-auth-token"


def url_of(host: str, port: int, route_prefix: str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{route_prefix.rstrip('/')}/"
