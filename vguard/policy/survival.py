"""Decides which of the log's alarms the engine has outlived, from the work that it is seen to do. It does no I/O."""

from collections import deque

# Tokens that were already on their way can arrive after the error that ends an engine.
SURVIVED_AFTER = 5.0
_REMEMBERED = 1024


class SurvivalJudge:
    """A new alarm does not put off the proof for older ones, so a client cannot prevent it by causing alarms."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)  # when each count was first seen
        self._latest: int | None = None

    def outlived(self, now: float, alarms: int, worked_after: float) -> int | None:
        """The count of alarms up to which the engine has newly outlived them, if any."""
        if alarms != self._latest:
            self._latest = alarms
            self._counts.append((now, alarms))
        outlived = None
        while self._counts and self._counts[0][0] + SURVIVED_AFTER < worked_after:
            outlived = self._counts.popleft()[1]
        return outlived
