"""The clients' connections: how many there may be, and when one is dropped."""

import asyncio
import socket
import ssl
import time
from dataclasses import dataclass

from aiohttp import web

from vguard.shield.acceptor import Acceptor, ClientSocket
from vguard.shield.config import ShieldLimits


@dataclass
class Connection:
    client: ClientSocket
    since: float  # when `busy` or `unsent` last changed
    transport: asyncio.Transport | None = None  # None during the TLS handshake
    busy: bool = False
    unsent: int = 0

    def mark(self, *, busy: bool) -> None:
        self.busy, self.since = busy, time.monotonic()

    @property
    def unwritten(self) -> int:
        """What the kernel has not taken yet."""
        try:
            return self.transport.get_write_buffer_size() if self.transport else 0
        except (AttributeError, TypeError):  # a closed transport has let go of its buffer
            return 0


class Connections:
    def __init__(
        self, listener: socket.socket, server: web.Server, context: ssl.SSLContext | None, limits: ShieldLimits
    ) -> None:
        self._server = server
        self._context = context
        self._limits = limits
        self._by_handler: dict[web.RequestHandler, Connection] = {}
        self._acceptor = Acceptor(listener, limits.connections, self._serve)

    async def _serve(self, client: ClientSocket) -> None:
        handler = self._server()
        connection = self._by_handler[handler] = Connection(client, time.monotonic())
        connection.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: handler, client, ssl=self._context
        )

    def of(self, request: web.BaseRequest) -> Connection | None:
        return self._by_handler.get(request.protocol)

    @property
    def may_keep_alive(self) -> bool:
        """Connections are kept for a next request only while half the places are free, so they never take them all."""
        return len(self._acceptor.clients) <= self._acceptor.capacity // 2

    @property
    def are_idle(self) -> bool:
        return not any(each.busy or each.unwritten for each in self._by_handler.values())

    def tidy(self) -> None:
        """About once a second: drops clients that do not read or do not ask, and sooner if others wait for a place."""
        now, limits = time.monotonic(), self._limits
        crowded = self._acceptor.keeps_clients_waiting
        for handler, connection in list(self._by_handler.items()):
            if connection.client not in self._acceptor.clients:
                del self._by_handler[handler]
                continue
            # The kernel takes more only when megabytes have gone, so a slow reader's progress shows in its share alone.
            unsent = unwritten + connection.client.unsent() if (unwritten := connection.unwritten) else 0
            if unsent != connection.unsent:
                connection.unsent, connection.since = unsent, now
            if unsent:
                allowed = limits.stall_seconds if crowded else limits.unread_seconds
            elif connection.busy:
                continue
            else:
                allowed = limits.crowded_idle_seconds if crowded else limits.idle_seconds + 1
            if now - connection.since > allowed:
                connection.client.hang_up()
