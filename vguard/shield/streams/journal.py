"""Resumes a stream with vguard's hook in vLLM. `hooks/vguard_hooks/resume/transport.py` is the other end.

The hook reports what the engine generates, in comment lines that the client never gets. The shield keeps them unread.
After a cut it sends them back ahead of the client's request, and vLLM writes the whole stream again. The events that
the client has are skipped, and must have the same digest as the first time.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

from vguard.shield.config import ServerTraits
from vguard.shield.protocol.errors import interrupted
from vguard.shield.streams.formats import DONE, WireFormat

HEADER = "X-Vguard-Resume"
ENTRIES, CANNOT, FAILED = b": vguard ", b": vguard-cannot ", b": vguard-failed "
_DIFFERS = "the resumed stream differs from what was already sent"


@dataclass(frozen=True)
class JournalPlan:
    format: WireFormat
    traits: ServerTraits


class _Lane:
    """Events that come in a fixed order."""

    def __init__(self) -> None:
        self.count = self.to_skip = 0
        self.sent, self.skipped = hashlib.sha256(), hashlib.sha256()


class StreamJournal:
    closed = False  # it never ends a stream before vLLM does

    def __init__(self, wire: WireFormat) -> None:
        self._format = wire
        self._entries: bytearray | None = bytearray()
        self._lanes: defaultdict[bytes, _Lane] = defaultdict(_Lane)
        self._first_values: list[bytes] = []  # of the fields that are drawn anew, in the order of their appearance
        self._as_first: dict[bytes, bytes] = {}  # the same, by what this vLLM has drawn for them
        self._is_resumed = self._only_done_is_due = False

    @property
    def size(self) -> int:
        return len(self._entries or b"")

    @property
    def is_behind(self) -> bool:
        """Whether vLLM has still to repeat events that the client has."""
        return any(lane.to_skip for lane in self._lanes.values())

    def note(self, entries: bytes) -> None:
        if self._entries is not None:
            self._entries += b"," + entries

    def drop_entries(self) -> None:
        self._entries = None

    def take(self, event: bytes) -> bytes:
        """One event of vLLM's, with its blank line, as the client is to get it."""
        wire = self._format
        if event.startswith(b":"):
            return event
        parts = wire.drawn.split(event)
        for index in range(2, len(parts), 3):
            parts[index] = self._as_first.get(parts[index]) or self._pair(parts[index])
        is_usage = wire.usage is not None and wire.usage in event
        if self._is_resumed:
            event = b"".join(parts)
            if (is_usage or event.startswith(wire.last)) and self.is_behind:
                raise interrupted(_DIFFERS)
        found = wire.lane and wire.lane.search(event)
        lane = self._lanes[found[1] if found else b""]
        if lane.to_skip:
            lane.to_skip -= 1
            lane.skipped.update(event)
            if not lane.to_skip and lane.skipped.digest() != lane.sent.digest():
                raise interrupted(_DIFFERS)
            return b""
        lane.count += 1
        lane.sent.update(event)
        self._only_done_is_due = is_usage
        return event

    def _pair(self, value: bytes) -> bytes:
        position = len(self._as_first)
        if position == len(self._first_values):
            self._first_values.append(value)
        self._as_first[value] = self._first_values[position]
        return self._first_values[position]

    def ending(self) -> bytes | None:
        """The rest of the stream, if vLLM is not needed for that."""
        return DONE if self._only_done_is_due else None

    def resume(self, request: bytes) -> tuple[int, bytes]:
        """The journal's length, and the body that begins with it. What `take` gets next is the answer's beginning."""
        self._is_resumed, self._as_first = True, {}
        for lane in self._lanes.values():
            lane.to_skip, lane.skipped = lane.count, hashlib.sha256()
        if self._format.id_field and self._first_values and (fields := request.rstrip()).endswith(b"}"):
            request = b'%b,"%b":%b}' % (fields[:-1], self._format.id_field, self._first_values[0])
        entries = bytes(self._entries or b"")[1:]
        return len(entries), entries + request
