"""The time by which vLLM is judged."""

import time
from collections.abc import Callable

# The loop reads the clock every second, so a longer gap means that vguard itself was not running.
LONGEST_GAP = 2.0


class WatchClock:
    """Monotonic seconds that stand still while vguard is stopped, or vLLM may be waiting for its output to be read."""

    def __init__(self, is_blocked: Callable[[], bool], source: Callable[[], float] = time.monotonic) -> None:
        self._is_blocked, self._source = is_blocked, source
        self._last = source()
        self._time = 0.0

    def __call__(self) -> float:
        now = self._source()
        gap, self._last = now - self._last, now
        if not self._is_blocked():
            self._time += gap if gap <= LONGEST_GAP else LONGEST_GAP / 2
        return self._time
