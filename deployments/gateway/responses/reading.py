"""The routes that read and cancel a stored response. They need no model, so none has to be up."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from fastapi import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Scope
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from deployments.gateway.http.errors import error_events, unavailable
from deployments.gateway.http.intake import TENANT
from deployments.gateway.responses.finder import Finder, Found, OutOfReach
from deployments.gateway.responses.record import END_OF_EVENT, PAGE_BYTES, UNFINISHED, Key

_NO_EVENTS = "Only a response that was made with `background` and `stream` can be streamed again."


class Reading:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder

    async def retrieve_responses(
        self,
        response_id: str,
        request: Request,
        starting_after: int | None = None,
        stream: bool | None = False,
    ) -> Response:
        async def replay(found: Found) -> Response:
            if not found.head.has_events:
                return _refusal(_NO_EVENTS, param="stream")
            events = self.events(found, request.scope, starting_after)
            return StreamingResponse(events, media_type="text/event-stream")

        return await self._answer(request.scope, response_id, replay if stream else self._reply)

    async def cancel_responses(self, response_id: str, request: Request) -> Response:
        async def cancel(found: Found) -> Response:
            if found.head.status == UNFINISHED:
                found = await self._finder.cancel(found)
                if found.head.status == "cancelled":
                    return await self._reply(found)
            return _refusal("Cannot cancel a synchronous response.")  # As vLLM words it.

        return await self._answer(request.scope, response_id, cancel)

    async def events(
        self, found: Found, scope: Scope, starting_after: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Each message holds whole events, so that no keep-alive comment lands inside one."""
        to_skip = 0 if starting_after is None else starting_after + 1
        unsent: list[bytes] = []
        try:
            async for page in self._finder.pages(found, "events"):
                whole = 0
                for piece in page:
                    if to_skip > 0:
                        to_skip -= piece.endswith(END_OF_EVENT)
                        continue
                    unsent.append(piece)
                    whole = len(unsent) if piece.endswith(END_OF_EVENT) else whole
                if whole:
                    yield b"".join(unsent[:whole])
                    del unsent[:whole]
        except OutOfReach as error:
            yield error_events(scope, 503, str(error))

    async def _answer(
        self, scope: Scope, response_id: str, read: Callable[[Found], Awaitable[Response]]
    ) -> Response:
        try:
            reply = await self._finder.use(Key(scope[TENANT].owner, response_id), read)
        except OutOfReach as error:
            return unavailable(scope, str(error))
        return reply or _refusal(f"Response with id '{response_id}' not found.", 404)

    async def _reply(self, found: Found) -> Response:
        """A large reply passes through a page at a time, unless it is about to change."""
        head, media_type = found.head, JSONResponse.media_type
        if head.reply_bytes <= PAGE_BYTES or head.status == UNFINISHED:
            return Response(b"".join(await self._finder.whole(found, "reply")), 200, {}, media_type)
        headers = {"content-length": str(head.reply_bytes)}
        body = _joined(self._finder.pages(found, "reply"))
        return StreamingResponse(body, 200, headers, media_type)


async def _joined(pages: AsyncIterator[list[bytes]]) -> AsyncIterator[bytes]:
    async for page in pages:
        yield b"".join(page)


def _refusal(message: str, status: int = 400, param: str = "response_id") -> Response:
    error = create_error_response(message, "invalid_request_error", HTTPStatus(status), param)
    return JSONResponse(error.model_dump(mode="json", by_alias=True), status)
