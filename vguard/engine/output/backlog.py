"""Decides when output that has been passed on is scanned, so that scanning never holds vLLM up for long.

Only time that vLLM may have spent waiting at a full pipe counts. While there is credit for it, all is scanned at once.
Beyond that, the newest output is kept for a quiet moment, and the older is skipped unless it speaks of trouble.
"""

from collections import deque
from collections.abc import Iterator

ALLOWANCE = 0.5  # seconds of credit at most: a crash dump of many ranks takes less
RESERVE = 0.5  # of further credit, for pieces that speak of an error
CRASH_RESERVE = 1.5  # for those in which a crash begins, so that no flood of lesser errors can hide it
LAST_RESERVE = 0.1  # what is left of RESERVE at a diagnosis, which a restart waits for
SECONDS_PER_BYTE = 1 / 200e6  # earned by passing output on; ordinary logs are scanned at about this speed
SHARE_OF_TIME = 0.1  # earned by waiting
KEPT = 2**20
PIECE = 2**16  # the cost of one is known only afterwards, and must not use up the reserve
_OVERHEAD = 64  # of holding a chunk, however small

# Few and plain, since each is searched for in all that is skipped. Not `error`: prompts hold that too often.
_ERROR = (b"Error", b"ERROR", b"Traceback")
_CRASH = (
    b"encountered a fatal",
    b"EngineCore failed",
    b"WorkerProc ",
    b"OutOfMemoryError",
    b"CUDA error",
    b"NCCL WARN",
    b"terminate called",
    b"Fatal Python error",
)


class Backlog:
    """Of one stream. Pure: the caller tells the time, and what its work cost."""

    def __init__(self, now: float) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._credit = ALLOWANCE
        self._added_at = now
        self._spent = 0.0  # since then
        self._after_crash = False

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

    def spend(self, seconds: float, *, scanned: bool) -> None:
        if not scanned:  # on a slow machine, merely looking for crashes must not use up their reserve
            seconds = max(0.0, min(seconds, self._credit + CRASH_RESERVE / 2))
        self._credit -= seconds
        self._spent += seconds

    def take_due(self) -> Iterator[tuple[bytes, bool]]:
        """The pieces that must be dealt with now, and whether to scan each. The caller spends after each."""
        while self._size > KEPT or (self._chunks and self._credit > 0):
            piece = self.take()
            yield piece, self._credit > 0 or self._is_worth_debt(piece)

    def take_rest(self) -> Iterator[tuple[bytes, bool]]:
        """The same for a diagnosis: only errors and the very last words are worth the time."""
        self._credit = LAST_RESERVE - RESERVE
        while self._chunks:
            piece = self.take()
            yield piece, self._is_worth_debt(piece) or self._size < PIECE

    def _is_worth_debt(self, piece: bytes) -> bool:
        # A traceback may go on in the next piece.
        follows, self._after_crash = self._after_crash, False
        if self._credit > -CRASH_RESERVE:
            self._after_crash = any(word in piece for word in _CRASH)
        return follows or self._after_crash or (self._credit > -RESERVE and any(word in piece for word in _ERROR))

    def take(self) -> bytes:
        """The oldest chunk, whatever the credit."""
        chunk = self._chunks.popleft()
        self._size -= len(chunk) + _OVERHEAD
        return chunk
