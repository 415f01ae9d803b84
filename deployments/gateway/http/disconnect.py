"""Serve reports a client's disconnect by cancelling; vLLM listens for ASGI's message.

If one of vLLM's non-streaming routes is cancelled, its handler runs on and keeps its engine slot.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def run_until_disconnect(
    app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send
) -> None:
    """Run `app` on a request whose body has been read already."""
    unread = [{"type": "http.request", "body": body, "more_body": False}]
    # With the body read, the only message left to receive is the disconnect.
    disconnect = asyncio.ensure_future(receive())

    async def replay() -> Message:
        if unread:
            return unread.pop()
        await asyncio.wait([disconnect])
        return {"type": "http.disconnect"}

    async def send_while_connected(message: Message) -> None:
        if not disconnect.done():
            await send(message)

    # From ASGI 2.4 on, Starlette's streaming responses do not listen for the disconnect.
    scope["asgi"] = {"version": "3.0", "spec_version": "2.3"}
    try:
        await asyncio.shield(app(scope, replay, send_while_connected))
    finally:
        disconnect.cancel()
