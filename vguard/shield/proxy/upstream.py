"""Connections to one start of vLLM."""

import asyncio
from types import SimpleNamespace

import aiohttp
from yarl import URL

from vguard.shield.config import ServerTraits

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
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


class Upstream:
    def __init__(self, address: str | int, traits: ServerTraits, idle_seconds: float) -> None:
        """`address` is a socket file, or a port on the loopback interface."""
        self.traits = traits
        self.gone = False  # the supervisor has reported this start's end
        self._address = address
        self.pooled = self._session(idle_seconds)
        # On a reused connection, a break may mean that vLLM closed it first. On a fresh one, vLLM had the request.
        self.fresh = self._session(0)

    def _session(self, idle_seconds: float) -> aiohttp.ClientSession:
        idle = idle_seconds or None
        connector: aiohttp.BaseConnector
        if isinstance(self._address, str):
            connector = aiohttp.UnixConnector(self._address, force_close=not idle, keepalive_timeout=idle, limit=0)
        else:
            connector = aiohttp.TCPConnector(force_close=not idle, keepalive_timeout=idle, limit=0)
        return aiohttp.ClientSession(
            connector=connector,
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

    async def is_healthy(self) -> bool:
        """A timeout counts as healthy, since the server is only busy. So does a 4xx, which some middleware sent."""
        try:
            async with self.fresh.get(self.url("/health"), timeout=_PROBE_TIMEOUT) as answer:
                return answer.status < 500
        except aiohttp.ClientError:
            return False
        except asyncio.TimeoutError:
            return True

    async def close(self) -> None:
        await self.pooled.close()
        await self.fresh.close()
