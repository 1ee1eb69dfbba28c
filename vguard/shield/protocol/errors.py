"""How an engine's death looks to a client, and the errors that the shield itself gives.

No answer proves a death: a healthy vLLM gives 500s too, and its 400s quote the request. An answer is only a sign,
which says how long to wait for /health or the supervisor to confirm it.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from vguard.releases import routes, wording
from vguard.shield.config import Ban
from vguard.shield.protocol.requests import parse_object


class DeathSign(Enum):
    """How strongly an answer suggests a death. The value is how many seconds /health must pass to rule one out."""

    FAINT = 0.0
    LIKELY = 1.0
    # Without features.HEALTH_SEES_A_DEAD_ENGINE, /health stays 200 until vLLM's watchdog, which runs every 5 s, acts.
    STRONG = 8.0


_ERROR_BODY = re.compile(rb'\s*\{\s*"(?:error"\s*:\s*[{"]|object"\s*:\s*"error")')
# A vLLM that is told to stop ends its requests like this, with status 200 and half a text.
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')
_ERROR_WORDS = re.compile(rb'"(?:error|abort|response\.failed)"')


def sign_in_answer(status: int, body: bytes) -> DeathSign | None:
    """`body` may be just the beginning."""
    if status < 400 and not _ERROR_BODY.match(body):
        return DeathSign.LIKELY if _ABORTED.search(body) else None
    if wording.DEAD_ENGINE.search(body) or (status == 500 and body in (b"", b"Internal Server Error")):
        return DeathSign.STRONG
    if status == 500:
        return DeathSign.LIKELY
    return DeathSign.FAINT if status > 500 or status < 400 else None


def sign_in_event(event: bytes) -> DeathSign | None:
    if not _ERROR_WORDS.search(event):
        return None
    if _ABORTED.search(event):
        return DeathSign.LIKELY
    fields = parse_object(event.partition(b"data:")[2]) or {}
    if fields.get("error") or fields.get("object") == "error" or fields.get("type") in ("error", "response.failed"):
        return DeathSign.STRONG if wording.DEAD_ENGINE.search(event) else DeathSign.LIKELY
    return None


@dataclass
class ShieldError(Exception):
    """Ends a request with an error of the shield's own."""

    status: int
    code: str
    message: str

    def _error(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": f"vguard: {self.message}", "type": kind, "param": None, "code": self.code}

    def body(self) -> bytes:
        return json.dumps({"error": self._error()}).encode()

    def event(self, route: str, earlier: int = 0) -> bytes:
        """For a stream whose status has been sent, and `earlier` events."""
        if route in routes.WITH_NAMED_EVENTS:
            fields = {**self._error(), "type": "error", "error": self._error()}
            if route == routes.RESPONSES:
                fields["sequence_number"] = earlier
            return b"event: error\ndata: " + json.dumps(fields).encode() + b"\n\n"
        return b"data: " + self.body() + b"\n\ndata: [DONE]\n\n"


def unavailable(why: str) -> ShieldError:
    return ShieldError(503, "engine_unavailable", f"{why}. Try again later.")


def interrupted(why: str) -> ShieldError:
    return ShieldError(
        502, "stream_interrupted", f"vLLM stopped during this stream, which is incomplete and cannot go on: {why}."
    )


def outcome_unknown() -> ShieldError:
    return ShieldError(
        502, "request_interrupted", "vLLM stopped answering, and this request cannot be sent again safely."
    )


def hung_up() -> ShieldError:
    return ShieldError(502, "request_interrupted", "vLLM keeps closing the connection before its answer is complete.")


def quarantined(ban: Ban) -> ShieldError:
    if ban.digest:
        why = f"this request (sha256 {ban.digest[:16]}) crashed the engine when it ran alone, and is quarantined"
    else:
        why = f"requests with {listed(ban.fields)} as set here crash the engine, and are quarantined"
    return ShieldError(422, "request_quarantined", f"{why}. Do not retry it unchanged.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def failed_too_often() -> ShieldError:
    return unavailable("vLLM has failed too often during this request")
