"""The bounded queue of output that has been passed on and not yet scanned."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

CAPACITY = 4 * 2**20  # bytes for each stream, so that a flood on stdout cannot push out a crash on stderr
PIECE = 2**16  # the most that is scanned, or skipped, at a time
_OVERHEAD = 128  # bytes that holding a piece costs, however small it is

Call = Callable[[], None]


class OutputPiece(NamedTuple):
    data: bytes
    stream: int
    skipped_lines: int | None  # line ends in the skipped output just before this piece; None if nothing was skipped


@dataclass
class _StreamQueue:
    pieces: deque[tuple[int, bytes]] = field(default_factory=deque)  # each with its place in the order of arrival
    size: int = 0
    skipped_lines: int | None = None

    def pop(self) -> bytes:
        _, data = self.pieces.popleft()
        self.size -= len(data) + _OVERHEAD
        return data


class Backlog:
    """Output and calls come out in the order in which they went in. Only output is ever skipped. Not thread-safe."""

    def __init__(self) -> None:
        self._arrivals = itertools.count()
        self._streams: defaultdict[int, _StreamQueue] = defaultdict(_StreamQueue)
        self._calls: deque[tuple[int, Call]] = deque()

    def __bool__(self) -> bool:
        return bool(self._calls) or any(queue.pieces for queue in self._streams.values())

    def put_output(self, chunk: bytes, stream: int) -> None:
        queue = self._streams[stream]
        for start in range(0, len(chunk), PIECE):
            data = chunk[start : start + PIECE]
            queue.pieces.append((next(self._arrivals), data))
            queue.size += len(data) + _OVERHEAD
        self.keep_newest(CAPACITY)

    def put_call(self, call: Call) -> None:
        self._calls.append((next(self._arrivals), call))

    def keep_newest(self, size: int) -> None:
        """Skips the oldest output of each stream that holds more than `size` bytes."""
        for queue in self._streams.values():
            while queue.size > size:
                queue.skipped_lines = (queue.skipped_lines or 0) + queue.pop().count(b"\n")

    def take(self) -> OutputPiece | Call:
        """The oldest entry. The backlog must not be empty."""
        heads = ((queue.pieces[0][0], stream) for stream, queue in self._streams.items() if queue.pieces)
        oldest = min(heads, default=None)
        if oldest is None or (self._calls and self._calls[0][0] < oldest[0]):
            return self._calls.popleft()[1]
        stream = oldest[1]
        queue = self._streams[stream]
        skipped_lines, queue.skipped_lines = queue.skipped_lines, None
        return OutputPiece(queue.pop(), stream, skipped_lines)
