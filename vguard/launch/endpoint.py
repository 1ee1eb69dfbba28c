"""Where a launch answers HTTP, and the name that follows from that. Pure."""

import os
import re
import zlib

from vguard.core.launch import Endpoint, Launch
from vguard.releases import features

DEFAULT_PORT = 8000
_CERT_REQUIRED = 2


def endpoint(launch: Launch) -> Endpoint:
    if launch.opaque and launch.given("--port") is None:
        return Endpoint(listens=False, unprobeable="its arguments cannot be seen", api_keys=_api_keys(launch))
    port = launch.integer("--port")
    uds = launch.text("--uds") or None
    servers = launch.integer("--api-server-count")
    headless = _dispatches(launch) and (bool(launch.switch("--headless")) or (servers is not None and servers < 1))
    # uvicorn turns TLS on with a certificate alone, whose file may hold the key as well.
    tls = bool(launch.text("--ssl-certfile"))
    has_port_for_each_rank = _dispatches(launch) and launch.switch("--data-parallel-multi-port-external-lb")
    ranks = launch.integer("--data-parallel-size-local") if has_port_for_each_rank and not uds else 1
    unprobeable = None
    if headless:
        unprobeable = "it is headless"
    elif _dispatches(launch) and launch.switch("--grpc"):
        unprobeable = "it serves gRPC"
    elif tls and launch.integer("--ssl-cert-reqs") == _CERT_REQUIRED:
        unprobeable = "it demands a client certificate"
    elif port == 0 and not uds:
        unprobeable = "it picks its own port"
    return Endpoint(
        host=launch.text("--host") or None,
        port=DEFAULT_PORT if port is None else port,
        port_count=max(1, ranks or 1),
        uds=uds,
        tls=tls,
        api_keys=_api_keys(launch),
        listens=not headless,
        unprobeable=unprobeable,
    )


def _dispatches(launch: Launch) -> bool:
    """Only `vllm serve` acts on --headless and --grpc; the `python -m` form always runs one HTTP server."""
    return launch.opaque or launch.program[-1:] == ("serve",)


def _api_keys(launch: Launch) -> tuple[str, ...]:
    given = launch.get("--api-key")
    flag = tuple(str(key) for key in (given if isinstance(given, list) else [given]) if key)
    variable = tuple(key for key in [launch.text("VLLM_API_KEY")] if key)
    if features.API_KEY_VARIABLE_BEATS_FLAG.holds_for(launch.version):
        return variable or flag
    return flag if given else variable


def instance_name(launch: Launch) -> str:
    """A folder name that is the same at each start, and differs between launches that can run side by side."""
    where = endpoint(launch)
    if not where.listens or (where.port == 0 and not where.uds):
        if launch.opaque or where.listens:
            return f"run-{_digest(*launch.program, *launch.words, launch.env.get('CUDA_VISIBLE_DEVICES', ''))}"
        ranks = ("--data-parallel-rank", "--data-parallel-start-rank", "--node-rank")
        rank = next((launch.integer(flag) for flag in ranks if launch.integer(flag) is not None), 0)
        group = ("--master-addr", "--master-port", "--data-parallel-address", "--data-parallel-rpc-port", "--model")
        return f"headless-{rank}-{_digest(*(str(launch.get(flag)) for flag in group))}"
    if where.uds:
        return f"{_plain(os.path.basename(where.uds).removesuffix('.sock'))}-{_digest(os.path.abspath(where.uds))}"
    if where.host in (None, "0.0.0.0", "::", "127.0.0.1", "localhost"):
        return str(where.port)
    return f"{_plain(str(where.host))}-{where.port}"


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", text).strip("-.")[:40] or "vllm"


def _digest(*parts: str) -> str:
    return f"{zlib.crc32(ascii(parts).encode()) & 0xFFFFFF:06x}"


def address_of(endpoint: Endpoint) -> str:
    """Where to connect: a server that binds every address is asked over loopback."""
    if endpoint.uds:
        return f"unix:{endpoint.uds}"
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host or "", endpoint.host or "")
    return f"{'https' if endpoint.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{endpoint.port}"
