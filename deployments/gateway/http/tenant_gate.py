"""The guard's part on a server with tenants: who sends a request, and whether they may."""

from collections.abc import Awaitable, Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.gateway.http.errors import api_error, unauthorized
from deployments.gateway.http.intake import METER, TENANT
from deployments.gateway.http.routes import Key, Kind, Route, route_for
from deployments.gateway.openai.meter import Meter
from deployments.gateway.tenants.account import TenantAccount
from deployments.gateway.tenants.identity import Credentials, Stranger
from deployments.gateway.tenants.tenancy import Tenancy
from deployments.patches import choice_states
from deployments.patches.route_path import get_route_path


class TenantGate:
    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy

    def identify(
        self, scope: Scope, route: Route, digests: Sequence[bytes], plain_key: int | None
    ) -> Response | None:
        """Put the request's tenant in `scope`, or return the response that refuses it."""
        directory = self._tenancy.directory
        named = Headers(scope=scope).getlist(directory.header) if directory.header else []
        sender = directory.identify(Credentials([each.hex() for each in digests], plain_key, named))
        if isinstance(sender, Stranger):
            return api_error(scope, *sender) if sender.why else unauthorized()
        scope[TENANT] = sender.tenant
        if route.key is Key.PLAIN and not sender.has_plain_key:
            return api_error(scope, 403, f"{route.path} concerns every tenant. It needs --api-key.")
        return None

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run `app` within the tenant's limits, and count what it generates."""
        path = get_route_path(scope)
        if scope["method"] != "POST" or not _starts_work(route_for(path)):
            return await app(scope, receive, send)
        account = self._tenancy.account_of(scope[TENANT].name)
        if account.has_limits:
            send = _with_limit_headers(send, account)
            if why := await self._tenancy.limits.refusal(account):
                return await api_error(scope, 429, why)(scope, receive, send)
        meter = scope[METER] = Meter(account)
        scope["state"] = dict(scope.get("state", ()))  # A server may share one among requests.
        try:
            await app(scope, receive, send)
        finally:
            if usage := choice_states.stated_usage(scope):
                details = usage.prompt_tokens_details, usage.completion_tokens_details
                meter.take_reply(usage.prompt_tokens, usage.completion_tokens or 0, *details)
            meter.close()


def _starts_work(route: Route | None) -> bool:
    return route is not None and route.kind is Kind.WORK and "{response_id}" not in route.path


def _with_limit_headers(send: Send, account: TenantAccount) -> Send:
    def send_on(message: Message) -> Awaitable[None]:
        if "status" in message:
            headers = account.limit_headers()
            if message["status"] == HTTPStatus.TOO_MANY_REQUESTS:
                headers["retry-after"] = str(account.retry_after_s())
            message["headers"] = [*message.get("headers", ()), *Headers(headers).raw]
        return send(message)

    return send_on
