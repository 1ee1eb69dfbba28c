"""The HTTP server on the user's port."""

import logging
import os
import socket

from aiohttp import web

from vguard.shield import tls
from vguard.shield.config import ProxyConfig
from vguard.shield.protocol.errors import ShieldError
from vguard.shield.protocol.requests import kind_of
from vguard.shield.proxy import access
from vguard.shield.proxy.admission import Admission
from vguard.shield.proxy.client import Client, ClientGone, RequestBudget
from vguard.shield.proxy.connections import Connections
from vguard.shield.proxy.exchange import Exchange
from vguard.shield.proxy.upstream import MAX_HEADER_BYTES, READ_BYTES
from vguard.shield.proxy.websocket import WebSocketExchange, is_websocket

log = logging.getLogger(__name__)


class Proxy:
    def __init__(self, listener: socket.socket, config: ProxyConfig, admission: Admission) -> None:
        """Accepts clients from the next turn of the loop."""
        self.config = config
        self._admission = admission
        self._keys = access.ApiKeys(config)
        limits = config.limits
        self._budget = RequestBudget(limits.hold_count, limits.kept_bytes, limits.kept_bytes)
        # Some routes need no key. Clients without one must not be able to use up the budget of those with one.
        self._keyless_budget = RequestBudget(limits.hold_count // 10, limits.kept_bytes // 10, 0)
        self._context = tls.server_context(config.tls) if config.tls else None
        self._tls_stamp = self._stamp()
        quiet = logging.getLogger("vguard.shield.http")  # aiohttp logs malformed requests, and quotes them
        quiet.disabled = True
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=quiet,
            keepalive_timeout=limits.idle_seconds,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=READ_BYTES,
        )
        self.connections = Connections(listener, server, self._context, limits)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = self.connections.of(request)
        if connection:
            connection.mark(busy=True)
        try:
            response = await self._answer(request)
        finally:
            if connection:
                connection.mark(busy=False)
        if not response.prepared and not self.connections.may_keep_alive:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        route = access.route_of(request.rel_url.raw_path, self.config.root_path)
        has_key = self._keys.accept(request.headers.get("Authorization"))
        if not has_key and self._keys.demanded(request.method, route):
            return web.Response(status=401, body=b'{"error":"Unauthorized"}', content_type="application/json")
        if not route.startswith("/") and route:
            return web.Response(status=400, text="Invalid request target")
        room = self._budget if has_key else self._keyless_budget
        client = Client(request, route, self.config, room, lambda: self.connections.may_keep_alive)
        exchange = WebSocketExchange if is_websocket(request) else Exchange
        try:
            try:
                return await exchange(client, kind_of(request.method, route), self._admission, self.config.limits).run()
            except ClientGone:
                raise
            except Exception:
                log.exception("a request failed")
                return await client.fail(ShieldError(502, "shield_error", "the shield failed to pass this request on."))
        except ClientGone:
            client.drop()
            return web.Response(status=400) if client.response is None else client.response
        finally:
            client.release()

    def reconfigure(self, config: ProxyConfig) -> None:
        self.config, self._keys = config, access.ApiKeys(config)
        self.refresh_tls()

    def tidy(self) -> None:
        """About once a second."""
        self.connections.tidy()
        if self.config.tls and self.config.tls.refresh:
            self.refresh_tls()

    def _stamp(self) -> list[tuple[int, int]] | None:
        files = self.config.tls
        if files is None:
            return None
        try:
            found = [os.stat(path) for path in (files.certfile, files.keyfile, files.ca_certs) if path]
        except OSError:
            return None
        return [(each.st_ino, each.st_mtime_ns) for each in found]

    def refresh_tls(self) -> None:
        stamp = self._stamp()
        if stamp is None or stamp == self._tls_stamp or not (self._context and self.config.tls):
            return
        self._tls_stamp = stamp
        try:
            tls.server_context(self.config.tls)  # a failed load would spoil the context in use
            tls.load_files(self._context, self.config.tls)
        except OSError:
            log.warning("the new TLS files cannot be loaded, so the old ones stay in use")
