"""Follows a start through its stages, and decides whether it has stopped moving. It has no clock and does no I/O."""

from collections.abc import Mapping

from vguard.core.samples import ProcessIo, ProcessKey
from vguard.core.text import duration

# A waiting process still wakes its threads through pipes and eventfds, a few bytes at a time.
_LEAST_BYTES_A_SECOND = 1024
_LEAST_GROWTH = 16 * 2**20
# Written by the tree and not yet read by vguard: a pipe's worth for each stream.
_LOG_IN_TRANSIT = 2 * 65536
_FIRST_REMINDER, _LONGEST_REMINDER = 60.0, 600.0


class StartJudge:
    def __init__(self, timeout: float, now: float) -> None:
        """A `timeout` of 0 is none."""
        self.stage: str | None = None
        self.stage_began = self.progressed_at = now
        self._timeout = timeout
        self._window = min(10.0, timeout / 4) if timeout else 10.0
        self._remind_after = _FIRST_REMINDER
        self._milestones = self._log_bytes = self._most_resident = 0
        self._traffic: dict[ProcessKey, ProcessIo] = {}
        self._unwritten_log = self._moved = 0
        self._window_began = now
        self._reported_at: float | None = None

    def saw_log(self, now: float, stage: str | None, milestones: int) -> str | None:
        """Returns a line for the console, if there is news."""
        if milestones != self._milestones:
            self._milestones, self.progressed_at = milestones, now
        spent = now - self.stage_began
        if stage is not None and stage != self.stage:
            before = f"{self.stage} took {duration(spent)}" if self.stage else f"after {duration(spent)}"
            self.stage, self.stage_began, self.progressed_at, self._remind_after = stage, now, now, _FIRST_REMINDER
            return f"starting: {stage} ({before})"
        if spent < self._remind_after:
            return None
        self._remind_after = spent + min(spent, _LONGEST_REMINDER)
        silence = now - self.progressed_at
        still = f"starting: still {self.stage}" if self.stage else "still starting"
        note = f", with no sign of progress for {duration(silence)}" if silence >= _FIRST_REMINDER else ""
        return f"{still} after {duration(spent)}{note}"

    def saw_traffic(self, now: float, traffic: Mapping[ProcessKey, ProcessIo], log_bytes: int) -> None:
        written = 0
        for key, total in traffic.items():
            last = self._traffic.get(key, ProcessIo())
            self._moved += max(0, total.read - last.read)
            written += max(0, total.written - last.written)
        # The log is counted after the writes, so it may be ahead of them; the difference is carried over.
        beyond_log = written - (log_bytes - self._log_bytes) - self._unwritten_log
        self._moved += max(0, beyond_log)
        self._unwritten_log = min(max(0, -beyond_log), _LOG_IN_TRANSIT)
        self._traffic, self._log_bytes = dict(traffic), log_bytes

        resident = sum(total.resident for total in traffic.values())
        if resident >= self._most_resident + _LEAST_GROWTH:
            self._most_resident, self.progressed_at = resident, now
        elapsed = now - self._window_began
        if moving := self._moved >= _LEAST_BYTES_A_SECOND * max(elapsed, self._window):
            self.progressed_at = now
        if moving or elapsed >= self._window:
            self._window_began, self._moved = now, 0

    def stuck(self, now: float) -> str | None:
        """The reason, once for each standstill."""
        silence = now - self.progressed_at
        if not self._timeout or silence < self._timeout or self._reported_at == self.progressed_at:
            return None
        self._reported_at = self.progressed_at
        where = f" while {self.stage}" if self.stage else ""
        return f"the start made no progress for {duration(silence)}{where}: no milestone, and no I/O but its log"
