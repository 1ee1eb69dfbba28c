"""Connections to one start of vLLM."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from vguard.core.health import health_in_answer, health_in_error
from vguard.core.samples import Health
from vguard.releases import routes
from vguard.shield.config import ProxyConfig, ServerTraits
from vguard.shield.sockets import Dialer

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
BROKEN = (aiohttp.ClientError, OSError, asyncio.TimeoutError)
MAX_HEADER_BYTES = 32 * 2**10
READ_BYTES = 64 * 2**10


def _no_second_try() -> aiohttp.TraceConfig:
    """When a connection breaks, aiohttp sends a PUT or DELETE again by itself, and it has no switch for that."""

    async def begin(_: aiohttp.ClientSession, state: SimpleNamespace, request: aiohttp.TraceRequestStartParams) -> None:
        state.changes, state.sent = request.method not in ("GET", "HEAD", "OPTIONS"), False

    async def connect(_: aiohttp.ClientSession, state: SimpleNamespace, __: object) -> None:
        if state.changes and state.sent:
            raise aiohttp.ServerDisconnectedError
        state.sent = True

    trace = aiohttp.TraceConfig()
    trace.on_request_start.append(begin)
    trace.on_connection_create_start.append(connect)
    return trace


class NotSent(aiohttp.ClientConnectionError):
    """Nobody listens at vLLM's address, so it never had the request."""


class _Connector(aiohttp.BaseConnector):
    def __init__(self, dialer: Dialer, idle_seconds: float | None) -> None:
        super().__init__(force_close=not idle_seconds, keepalive_timeout=idle_seconds, limit=0)
        self._dialer = dialer

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        try:
            connected = await self._dialer.connect()
        except OSError as error:
            raise NotSent from error
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: ResponseHandler(loop), sock=connected))[1]


class Upstream:
    def __init__(self, address: str | int, traits: ServerTraits, config: ProxyConfig) -> None:
        """`address` is a socket file, or a port on the loopback interface."""
        self.traits = traits
        self.health_failed = False  # and the supervisor has not reported a death yet
        self._places = asyncio.Semaphore(config.limits.forwarded)
        self._users = 0
        self._address = address
        self._dialer = Dialer(address)
        has_spare_descriptors = config.limits.forwarded >= config.limits.connections
        self.pooled = self._session(config.upstream_idle_seconds if has_spare_descriptors else 0)
        # On a reused connection, a break may mean that vLLM closed it first. On a fresh one, vLLM had the request.
        self.fresh = self._session(0)

    @property
    def gone(self) -> bool:
        """The supervisor has reported this start's end."""
        return self._dialer.closed

    @property
    def is_in_use(self) -> bool:
        return self._users > 0

    def mark_gone(self) -> None:
        self._dialer.closed = True

    @contextlib.asynccontextmanager
    async def place(self, *, is_probe: bool) -> AsyncIterator[None]:
        """For one request, as long as it uses a connection. A probe does not wait for one."""
        async with contextlib.nullcontext() if is_probe else self._places:
            if self.gone:
                raise NotSent
            self._users += 1
            try:
                yield
            finally:
                self._users -= 1

    def _session(self, idle_seconds: float) -> aiohttp.ClientSession:
        idle = idle_seconds or None
        return aiohttp.ClientSession(
            connector=_Connector(self._dialer, idle),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            trace_configs=None if idle else [_no_second_try()],
            read_bufsize=READ_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    def url(self, raw_path: str, raw_query: str = "") -> URL:
        authority = "localhost" if isinstance(self._address, str) else f"127.0.0.1:{self._address}"
        return URL.build(scheme="http", authority=authority, path=raw_path, query_string=raw_query, encoded=True)

    async def health(self) -> Health:
        try:
            async with self.fresh.get(self.url(routes.HEALTH), timeout=_PROBE_TIMEOUT) as answer:
                return health_in_answer(answer.status, await answer.read())
        except BROKEN as error:
            return health_in_error(error)

    async def close(self) -> None:
        while self._users:  # slow clients are still reading what this start of vLLM wrote
            await asyncio.sleep(1)
        await self.pooled.close()
        await self.fresh.close()
