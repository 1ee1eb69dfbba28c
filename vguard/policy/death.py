"""Decides from `/health` whether an engine that has served is dead. It has no clock and does no I/O.

Three failures in a row, a second apart, are a death. So is one, when a process has just been lost and the log has
just shown a fatal line: three signs from three sources, and vLLM would spend seconds more on its own exit.
A lost process or a fatal line alone only brings the next probe forward.
"""

import math

from vguard.core.health import DEAD
from vguard.core.samples import Health

CALM_INTERVAL = 8.0  # a death nearly always shows sooner, and each probe is a line in vLLM's access log
FAILING_INTERVAL = 1.0
JITTER = 0.04  # a probe that is a second after the last may be answered a little sooner
ALERT_INTERVAL = 0.05
ALERT_FOR = 2.0  # after a lost process
RECENT = 30.0  # from a worker's death to the API server's knowing of it
FAILURES_FOR_DEATH = 3


class DeathJudge:
    def __init__(self, alarms: int, now: float) -> None:
        self._alarms = alarms
        self._probed_at = now
        self._alarmed_at = self._lost_at = self._failed_at = -math.inf
        self._failures = 0

    def saw(self, now: float, alarms: int, lost_process: bool) -> None:
        if alarms != self._alarms:
            self._alarms, self._alarmed_at = alarms, now
        if lost_process:
            self._lost_at = now

    def pause(self, now: float) -> float:
        """Until the next look at the log."""
        if now - self._lost_at < RECENT:
            return ALERT_INTERVAL if now - self._lost_at < ALERT_FOR else FAILING_INTERVAL / 4
        return FAILING_INTERVAL

    def is_due(self, now: float) -> bool:
        if self._failures or now - self._lost_at < RECENT or now - self._alarmed_at < CALM_INTERVAL:
            return True
        return now - self._probed_at >= CALM_INTERVAL

    def is_dead(self, now: float, health: Health) -> bool:
        self._probed_at = now
        if health is Health.WELL:
            self._failures = 0
        if health not in DEAD:
            return False
        if not self._failures or now - self._failed_at >= FAILING_INTERVAL - JITTER:
            self._failures, self._failed_at = self._failures + 1, now
        return self._failures >= FAILURES_FOR_DEATH or now - min(self._lost_at, self._alarmed_at) < RECENT
