"""The bounded queue of output that has been passed on and not yet scanned."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

CAPACITY = 4 * 2**20  # bytes for each stream, so that a flood on stdout cannot push out a crash on stderr
SPARED = 2**19  # bytes more, of pieces that hold the engine's own lines, so that a flood cannot push out a crash
PIECE = 2**16  # the most that is scanned, or skipped, at a time
_OVERHEAD = 128  # bytes that holding a piece costs, however small it is

Call = Callable[[], None]


class OutputPiece(NamedTuple):
    data: bytes
    stream: int
    skipped_lines: int | None  # line ends in the skipped output just before this piece; None if nothing was skipped


@dataclass
class _Pieces:
    """Of one stream."""

    queue: deque[tuple[int, OutputPiece]] = field(default_factory=deque)  # each with its place in the order of arrival
    size: int = 0
    skipped_lines: int | None = None  # since the piece that was last taken out

    def put(self, arrival: int, piece: OutputPiece) -> None:
        self.queue.append((arrival, piece))
        self.size += len(piece.data) + _OVERHEAD

    def take(self) -> tuple[int, OutputPiece]:
        arrival, piece = self.queue.popleft()
        self.size -= len(piece.data) + _OVERHEAD
        if self.skipped_lines is not None:
            piece = piece._replace(skipped_lines=self.skipped_lines + (piece.skipped_lines or 0))
            self.skipped_lines = None
        return arrival, piece

    def skip(self, piece: OutputPiece) -> None:
        """`piece` stood just before this queue's first."""
        self.skipped_lines = (self.skipped_lines or 0) + (piece.skipped_lines or 0) + piece.data.count(b"\n")


class Backlog:
    """Output and calls come out in the order in which they went in. Only output is ever skipped. Not thread-safe."""

    def __init__(self, is_from_engine: Callable[[bytes], bool] = lambda data: False) -> None:
        self._is_from_engine = is_from_engine
        self._arrivals = itertools.count()
        self._newest: defaultdict[int, _Pieces] = defaultdict(_Pieces)
        self._spared: defaultdict[int, _Pieces] = defaultdict(_Pieces)  # older than all of `_newest`
        self._calls: deque[tuple[int, Call]] = deque()

    def __bool__(self) -> bool:
        return bool(self._calls or self._waiting())

    def put_output(self, chunk: bytes, stream: int) -> None:
        for start in range(0, len(chunk), PIECE):
            self._newest[stream].put(next(self._arrivals), OutputPiece(chunk[start : start + PIECE], stream, None))
        self.keep_newest(CAPACITY)

    def put_call(self, call: Call) -> None:
        self._calls.append((next(self._arrivals), call))

    def keep_newest(self, size: int) -> None:
        """Skips the oldest output of each stream that holds more than `size` bytes, the engine's own lines last."""
        for stream, newest in self._newest.items():
            spared = self._spared[stream]
            while newest.size > size:
                arrival, piece = newest.take()
                if self._is_from_engine(piece.data):
                    spared.put(arrival, piece)
                else:
                    newest.skip(piece)
                while spared.size > SPARED:
                    spared.skip(spared.take()[1])

    def take(self) -> OutputPiece | Call:
        """The oldest entry. The backlog must not be empty."""
        oldest = min(self._waiting(), key=lambda pieces: pieces.queue[0][0], default=None)
        if oldest is None or (self._calls and self._calls[0][0] < oldest.queue[0][0]):
            return self._calls.popleft()[1]
        return oldest.take()[1]

    def _waiting(self) -> list[_Pieces]:
        return [pieces for pieces in (*self._spared.values(), *self._newest.values()) if pieces.queue]
