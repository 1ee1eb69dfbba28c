"""Checks API keys, and chooses the headers to forward and to answer with. All work as in vLLM and uvicorn."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import unquote

from vguard.shield.config import CorsConfig, ProxyConfig

Headers = list[tuple[str, str]]

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
)


def route_of(raw_path: str, root_path: str) -> str:
    """The path as vLLM's router and its key check see it."""
    path = unquote(raw_path)
    if root_path and (path == root_path or path.startswith(root_path + "/")):
        return path[len(root_path) :]
    return path


class ApiKeys:
    def __init__(self, config: ProxyConfig) -> None:
        self._hashes = [_hash(key) for key in config.api_keys]
        self._guarded = config.guarded

    def accept(self, authorization: str | None) -> bool:
        """True for every request if vLLM has no key."""
        if not self._hashes:
            return True
        scheme, _, key = (authorization or "").partition(" ")
        # The server decodes headers as UTF-8, and vLLM as Latin-1.
        given = _hash(key.encode(errors="surrogateescape").decode("latin-1"))
        return sum(hmac.compare_digest(given, known) for known in self._hashes) > 0 and scheme.lower() == "bearer"

    def demanded(self, method: str, route: str) -> bool:
        return method != "OPTIONS" and route.startswith(self._guarded)


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def cors_headers(cors: CorsConfig, origin: str | None) -> dict[str, str]:
    """What vLLM's CORS middleware adds to an answer. Without these, a browser hides the answer from the page."""
    if origin is None:
        return {}
    headers = {"Access-Control-Allow-Credentials": "true"} if cors.credentials else {}
    if "*" in cors.origins and not cors.credentials:
        headers["Access-Control-Allow-Origin"] = "*"
    elif "*" in cors.origins or origin in cors.origins:
        headers |= {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
    return headers


def end_to_end(headers: Iterable[tuple[str, str]]) -> Headers:
    """Without those that concern one connection only."""
    pairs = list(headers)
    dropped = _HOP_BY_HOP.union(
        word.strip().lower() for name, value in pairs if name.lower() == "connection" for word in value.split(",")
    )
    return [(name, value) for name, value in pairs if name.lower() not in dropped]


def forwarded(headers: Headers, peer: str | None, scheme: str, trusted: str) -> Headers:
    """Headers from which vLLM reads the address and scheme that it would have seen without the shield.

    vLLM trusts the shield and takes the first address, so one that an untrusted client supplied must not come first.
    """
    kept, claims = [], []
    believed = _trusts(trusted, peer or "")
    for name, value in headers:
        lower = name.lower()
        if lower == "x-forwarded-for":
            claims += [part.strip() for part in value.split(",")]
        elif lower != "x-forwarded-proto":
            kept.append((name, value))
        elif believed:
            scheme = value
    chain = [peer] if peer else []
    if believed:
        strangers = [index for index, claim in enumerate(claims) if not _trusts(trusted, claim[:100])]
        chain = claims[strangers[-1] if strangers else 0 :] + chain
    if claims and chain[: len(claims)] != claims:
        kept.append(("X-Original-Forwarded-For", ", ".join(claims)))
    if chain:
        kept.append(("X-Forwarded-For", ", ".join(chain)))
    return [*kept, ("X-Forwarded-Proto", scheme)]


@lru_cache(maxsize=1024)
def _trusts(trusted: str, host: str) -> bool:
    if trusted == "*":
        return True
    for entry in filter(None, map(str.strip, trusted.split(","))):
        try:
            if entry == host or ipaddress.ip_address(host) in ipaddress.ip_network(entry):
                return True
        except ValueError:
            continue
    return False
