"""The admin port: probes, the status and metrics. Nothing here can change the instance."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from typing import TYPE_CHECKING

from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from vguard.core.documents import status_document
from vguard.core.status import Status
from vguard.core.text import printable
from vguard.report.reporter import Reporter

if TYPE_CHECKING:
    from aiohttp import web

ROUTES = ("/livez", "/readyz", "/acceptz", "/status", "/metrics")
# Idle clients must not use up the descriptors that the next start of vLLM needs.
MAX_CONNECTIONS = 128
_REBIND_SECONDS = 1.0

# aiohttp logs a traceback for each malformed request. That would let any port scanner write to vLLM's log.
_SILENT = logging.Logger("vguard.admin", logging.CRITICAL + 1)


class AdminServer(Reporter):
    """It answers from the supervisor's loop, so an answer to /livez proves that the loop turns."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._status: Status | None = None
        self._has_served = False
        self._listener: asyncio.Server | None = None
        self._rebinding: asyncio.Task[None] | None = None
        self._connections: list[web.RequestHandler] = []

    async def start(self) -> None:
        try:
            # Imported only now: a launch without --admin is spared 0.3 s, and a broken package must cost the admin
            # port, not vLLM's start. The methods below import what has been loaded here.
            import aiohttp.web  # noqa: F401

            import vguard.report.metrics  # noqa: F401
        except Exception as error:
            raise OSError(f"--admin is off, as a package that it needs is broken: {error!r}") from None
        try:
            await self._listen()
        except OSError as error:
            # The port may belong to a predecessor that is still stopping, or the address may not be up yet.
            self._rebinding = asyncio.create_task(self._listen_when_possible())
            why = error.strerror if isinstance(error, socket.gaierror) or not error.errno else os.strerror(error.errno)
            raise OSError(
                f"--admin cannot listen on port {self._port} of {printable(self._host) or 'this host'} ({why or error})"
                " and keeps trying; free the port or name another"
            ) from None

    def show(self, status: Status) -> None:
        self._status = status
        self._has_served = self._has_served or status.state == "serving"

    async def close(self) -> None:
        if self._rebinding is not None:
            self._rebinding.cancel()
        if self._listener is not None:
            self._listener.close()
        for connection in self._connections:
            _drop(connection)

    async def _listen(self) -> None:
        from aiohttp import web

        server = web.Server(self._answer, logger=_SILENT, access_log=None)

        def accept() -> web.RequestHandler:
            # The oldest gives way, so that a probe always gets through.
            self._connections = server.connections
            for connection in [each for each in self._connections if each.transport][: -MAX_CONNECTIONS + 1]:
                _drop(connection)
            self._connections.append(server())
            return self._connections[-1]

        self._listener = await asyncio.get_running_loop().create_server(accept, self._host or None, self._port)

    async def _listen_when_possible(self) -> None:
        await AsyncRetrying(retry=retry_if_exception_type(OSError), wait=wait_fixed(_REBIND_SECONDS))(self._listen)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        from aiohttp import web

        from vguard.report.metrics import CONTENT_TYPE, render_metrics

        status = self._status
        if request.path not in ROUTES:
            return web.Response(status=404, text=f"vguard's admin port has {', '.join(ROUTES)}\n")
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"}, text="vguard's admin port is read-only\n")
        if request.path == "/livez":
            return web.Response(text="alive\n")
        if status is None:
            return web.Response(status=503, text="starting\n")
        if request.path in ("/readyz", "/acceptz"):
            holds = status.state == "restarting" and status.holds_requests and self._has_served
            passes = status.state == "serving" or (holds and request.path == "/acceptz")
            return web.Response(status=200 if passes else 503, text=f"{status.state}\n")
        if request.path == "/status":
            return web.json_response(status_document(status))
        return web.Response(body=render_metrics(status), headers={"Content-Type": CONTENT_TYPE})


def _drop(connection: web.RequestHandler) -> None:
    if connection.transport is not None:
        connection.transport.abort()  # close() would wait for a client that does not read
