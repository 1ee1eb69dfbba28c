"""What kind of request this is: whether it may wait, whether it may be sent twice, and what counts as its repeat."""

import hashlib
import json
import re
from collections.abc import Sequence
from enum import Enum
from functools import cached_property
from typing import Any

from vguard.releases import routes
from vguard.shield.protocol.fields import INCIDENTAL, Fields, optional_fields

# Parsed JSON can take thirty times its size, and parsing holds up every other stream.
MAX_PARSED = 4 * 2**20

_STATEFUL = re.compile(rb'"(?:background|kv_transfer_params|ec_transfer_params|requestType|tools)"')


class RequestKind(Enum):
    PROBE = "probe"  # asks how vLLM is now, so it never waits
    INFERENCE = "inference"
    LOOKUP = "lookup"  # changes nothing and does not run the model
    OTHER = "other"  # may change state: so may every route that is not known here


def kind_of(method: str, route: str) -> RequestKind:
    if route.rstrip("/") in routes.PROBES:
        return RequestKind.PROBE
    if method in ("GET", "HEAD", "OPTIONS"):
        return RequestKind.LOOKUP
    if method != "POST":
        return RequestKind.OTHER
    if route in routes.INFERENCE:
        return RequestKind.INFERENCE
    if routes.is_lookup(route):
        return RequestKind.LOOKUP
    return RequestKind.OTHER


def parse_object(data: bytes, limit: int = MAX_PARSED) -> dict[str, Any] | None:
    if len(data) > limit:
        return None
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class ClientRequest:
    """One client's request. `body` is None if it is not kept."""

    def __init__(
        self,
        kind: RequestKind,
        route: str,
        body: bytes | None,
        content_type: str = "",
        headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.kind = kind
        self.route = route
        self.body = body
        self.headers = headers
        self.had_output = False  # the engine has produced some of its answer
        self._content_type = content_type

    def parsed(self) -> dict[str, Any] | None:
        """Not kept, because of its size."""
        return parse_object(self.body or b"")

    @cached_property
    def fields(self) -> Fields:
        return optional_fields(self.parsed() or {})

    @property
    def may_crash(self) -> bool:
        return self.kind in (RequestKind.INFERENCE, RequestKind.OTHER)

    @cached_property
    def replayable(self) -> bool:
        if self.body is None or self.kind not in (RequestKind.INFERENCE, RequestKind.LOOKUP):
            return False
        fields = parse_object(self.body) if _STATEFUL.search(self.body) else {}
        if fields is None:  # too large to look into: go by the names alone
            names = set(_STATEFUL.findall(self.body))
            return names == {b'"tools"'} and self.route != routes.RESPONSES
        # These depend on state in the server: a stored job, blocks from another server, or a SageMaker session.
        if any(fields.get(name) for name in ("background", "kv_transfer_params", "ec_transfer_params", "requestType")):
            return False
        tools = fields.get("tools")
        if self.route == routes.RESPONSES and isinstance(tools, list):  # vLLM itself runs all tools but functions
            return all(isinstance(tool, dict) and tool.get("type") == "function" for tool in tools)
        return True

    @cached_property
    def digest(self) -> str | None:
        """Equal for a request and its retries. Worked out only around a crash."""
        if self.body is None or self.kind is not RequestKind.INFERENCE:  # only inference can be quarantined
            return None
        content = self.body
        if boundary := re.search(r'boundary="?([^";]+)', self._content_type):  # clients pick a new one for a retry
            content = content.replace(b"--" + boundary[1].encode(errors="surrogateescape"), b"--")
        elif (fields := parse_object(content)) is not None:
            essence = {name: value for name, value in fields.items() if name not in INCIDENTAL}
            content = json.dumps(essence, sort_keys=True).encode()
        digest = hashlib.sha256(self.route.encode() + b"\n")
        digest.update(content)
        return digest.hexdigest()
