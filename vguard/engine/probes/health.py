"""Asking `/health`."""

import errno
import ssl
from collections.abc import Callable
from typing import Any

import httpx
from tenacity import AsyncRetrying, retry_if_exception

from vguard.core.health import health_in_answer, health_in_error
from vguard.core.launch import Endpoint
from vguard.core.samples import Health
from vguard.launch.endpoint import address_of
from vguard.releases import routes

TIMEOUT = 5.0


def client_for(endpoint: Endpoint) -> httpx.AsyncClient:
    # The certificate is not verified: it is for the public name, and the probe goes to vLLM's local address.
    # No connection is kept, so that a probe never meets one that the server has just closed.
    transport = httpx.AsyncHTTPTransport(
        uds=endpoint.uds, verify=False, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
    )
    url = f"{'https' if endpoint.tls else 'http'}://localhost" if endpoint.uds else address_of(endpoint)
    try:
        return httpx.AsyncClient(base_url=url, transport=transport, trust_env=False, timeout=TIMEOUT)
    except httpx.InvalidURL:  # vLLM will fail on that host too, and say why
        return httpx.AsyncClient(transport=transport, trust_env=False)


async def ask_health(client: httpx.AsyncClient) -> Health:
    try:
        answer = await client.get(routes.HEALTH)
    except (httpx.HTTPError, OSError, OverflowError) as error:
        return health_in_error(error)
    return health_in_answer(answer.status_code, answer.content)


async def request_without_timeout(
    client: httpx.AsyncClient, method: str, path: str, on_status_line: Callable[[], None] | None = None, **content: Any
) -> httpx.Response:
    """With no time limit, not even the kernel's on connecting: clients soon fill the backlog of a frozen server."""

    async def request() -> httpx.Response:
        async with client.stream(method, path, timeout=None, **content) as response:
            if on_status_line and response.is_success:
                on_status_line()
            await response.aread()
            return response

    return await AsyncRetrying(retry=retry_if_exception(_kernel_gave_up_connecting))(request)


def _kernel_gave_up_connecting(error: BaseException) -> bool:
    return isinstance(error, httpx.ConnectError) and errno_of(error) == errno.ETIMEDOUT


def errno_of(error: BaseException | None) -> int | None:
    """The errno of the OSError that httpx has wrapped, if any."""
    while error is not None:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
            return error.errno
        error = next(iter(getattr(error, "exceptions", ())), None) or error.__cause__ or error.__context__
    return None
