"""What differs between the routes' streams, as far as resuming from a journal goes.

vLLM writes a resumed stream again, event for event, so indices, sequence numbers and usage come out as they were.
Only what it draws anew for each request has to be put back.
"""

import re
from dataclasses import dataclass

from vguard.releases import routes


@dataclass(frozen=True)
class WireFormat:
    drawn: re.Pattern[bytes]  # its groups are the name and the value of each field that is drawn anew
    last: tuple[bytes, ...]  # how the event begins that completes the stream
    lane: re.Pattern[bytes] | None = None  # names the choice, where choices may take turns in any order
    usage: bytes | None = None  # marks an event after which only [DONE] is due
    id_field: bytes | None = None  # sets the answer's id in a request; vLLM may store the answer under it


def _fields(names: bytes) -> re.Pattern[bytes]:
    """Inside a JSON string a quote is escaped, so generated text cannot match."""
    return re.compile(rb'("(?:%b)": ?)("[^"\\]*(?:\\.[^"\\]*)*"|\d+(?=[,}]))' % names)


DONE = b"data: [DONE]\n\n"
_OPENAI = _fields(b"id|created|system_fingerprint")

FORMATS = {
    routes.CHAT: WireFormat(_OPENAI, (DONE,), usage=b'"choices":[]'),
    routes.COMPLETIONS: WireFormat(_OPENAI, (DONE,), re.compile(rb'"index": ?(\d+)'), b'"choices":[]'),
    routes.RESPONSES: WireFormat(
        _fields(b"id|item_id|call_id|created_at"),
        (b"event: response.completed\n", b"event: response.incomplete\n", b"event: response.failed\n"),
        id_field=b"request_id",
    ),
    routes.MESSAGES: WireFormat(_fields(b"id|signature"), (b"event: message_stop\n",)),
}
