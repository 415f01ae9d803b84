"""A Gateway's own HTTP server, for a Ray that has no Serve proxy."""

import asyncio
import socket
from contextlib import nullcontext

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KEEP_ALIVE_S = 90  # As Serve's proxy.


class Listener:
    """Serves `app` on `bound` for the length of its lifespan, which Serve runs."""

    def __init__(self, app: ASGIApp, bound: socket.socket) -> None:
        self._app = app
        self._socket = bound
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
            log_config=None,
            access_log=False,
        )
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore[assignment]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self._app(scope, receive, send)

        async def listen_once_started(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._socket.listen()  # Here, so that the port is open before Serve says "ready".
                self._serving = asyncio.create_task(self._server.serve([self._socket]))
            await send(message)

        async def drain_before_shutdown() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                self._server.should_exit = True
                await self._serving
            return message

        return await self._app(scope, drain_before_shutdown, listen_once_started)
