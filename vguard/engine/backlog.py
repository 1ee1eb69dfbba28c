"""Decides when output that has been passed on is scanned, so that scanning never holds vLLM up for long.

Only time that vLLM may have spent waiting at a full pipe counts. While there is credit for it, all is scanned at once.
Beyond that, the newest output is kept for a quiet moment, and the older is skipped unless it speaks of an error.
"""

from collections import deque
from collections.abc import Iterator

ALLOWANCE = 0.5  # seconds of credit at most: a crash dump of many ranks takes less
RESERVE = 0.5  # of further credit, for output that speaks of an error
SECONDS_PER_BYTE = 1 / 200e6  # earned by passing output on; ordinary logs are scanned at about this speed
SHARE_OF_TIME = 0.1  # earned by waiting
KEPT = 2**20
PIECE = 2**16  # the cost of one is known only afterwards, and must not use up the reserve
_OVERHEAD = 64  # of holding a chunk, however small


def _speaks_of_trouble(chunk: bytes) -> bool:
    # Not `error`: prompts and traces hold that too often, and would use up the reserve.
    return b"Error" in chunk or b"ERROR" in chunk or b"Traceback" in chunk


class Backlog:
    """Of one stream. Pure: the caller tells the time, and what its work cost."""

    def __init__(self, now: float) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._credit = ALLOWANCE
        self._added_at = now
        self._spent = 0.0  # since then

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, chunk: bytes, now: float, *, had_piled_up: bool) -> None:
        """`had_piled_up`: the pipe was well filled, so vLLM may have waited for the work since the chunk before."""
        earned = len(chunk) * SECONDS_PER_BYTE + (now - self._added_at) * SHARE_OF_TIME
        self._credit = min(ALLOWANCE, self._credit + earned + (0 if had_piled_up else self._spent))
        self._added_at, self._spent = now, 0.0
        for start in range(0, len(chunk), PIECE):
            self._chunks.append(chunk[start : start + PIECE])
            self._size += len(self._chunks[-1]) + _OVERHEAD

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
        self._spent += seconds

    def take_due(self) -> tuple[bytes, bool] | None:
        """The oldest chunk if it must be dealt with now, and whether it is to be scanned or skipped."""
        if self._chunks and self._credit > 0:
            return self.take(), True
        if self._size <= KEPT:
            return None
        chunk = self.take()
        return chunk, self._credit > -RESERVE and _speaks_of_trouble(chunk)

    def take_rest(self) -> Iterator[tuple[bytes, bool]]:
        """For a diagnosis, which a restart waits for: only errors and the very last words are worth the time."""
        while self._chunks:
            chunk = self.take()
            yield chunk, self._size < PIECE or _speaks_of_trouble(chunk)

    def take(self) -> bytes:
        """The oldest chunk, whatever the credit."""
        chunk = self._chunks.popleft()
        self._size -= len(chunk) + _OVERHEAD
        return chunk
