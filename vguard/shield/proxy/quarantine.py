"""Finds the request that crashes the engine. Pure: the time is passed in.

A crash makes suspects of the requests in flight. They are then tried one at a time while the others wait, so that
the next crash has one possible author. Suspects are known by digest: a client's retry is tried like a replay.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.text import duration
from vguard.shield.config import Blame, ShieldLimits
from vguard.shield.protocol.requests import ClientRequest, RequestKind

SOON = 60.0  # a crash this soon after a replay casts suspicion even without a traceback
MEMORY = 600.0  # how long after the restart a suspect that has not come back stays one
LINGER = 2.0  # a request may still be in the engine this long after its client left
# When every request crashes the engine, the engine is at fault, and its crashes must spend the restart budget.
MAX_BLAMED_IN_A_ROW = 3
# When only some do, they are quarantined. But so many of them point at the settings, which must be allowed to degrade.
MAX_REFUNDS = 3
STABLE = 600.0  # serving this long allows as many refunds again
MAX_BANNED = 1000


class RequestOutcome(Enum):
    SERVED = "served"
    REJECTED = "rejected"  # an error from a living engine
    UNSENT = "unsent"
    LEFT = "left"  # the client went away
    CUT = "cut"


@dataclass(frozen=True)
class _SentRequest:
    """A request that was in the engine, without its content."""

    digest: str | None
    size: int
    sent_at: float


@dataclass
class _CrashRecord:
    crashes: list[tuple[str, str | None]] = field(default_factory=list)  # incident and traceback
    sent_at: float = 0.0
    suspect: bool = False
    lone_deaths: int = 0


class Quarantine:
    def __init__(self, limits: ShieldLimits, banned: dict[str, float] | None = None) -> None:
        self._limits = limits
        self.banned = dict(banned or {})  # digest: until when
        self._flying: dict[ClientRequest, float] = {}
        self._cut: list[_SentRequest] = []
        self._left: deque[tuple[float, _SentRequest]] = deque(maxlen=1000)
        self._records: dict[str, _CrashRecord] = {}
        self._opened_at = 0.0
        self._closed_at: float | None = None
        self._forget_at: float | None = None
        self._replaying = False
        self._trial_left = 0.0
        self._trial_since: float | None = None
        self._in_a_row: list[str] = []  # quarantined since a request was last served
        self._refunds = 0

    def is_banned(self, job: ClientRequest, now: float) -> bool:
        while self.banned and self.banned[oldest := next(iter(self.banned))] <= now:
            del self.banned[oldest]
        return bool(self.banned) and job.digest in self.banned

    def opened(self, now: float) -> None:
        """A new engine serves."""
        self._replaying = bool(self._cut or self._flying)
        self._opened_at = now
        self._flying.clear()
        self._cut.clear()
        self._left.clear()
        self.reopened()
        if self._forget_at is None:
            self._forget_at = now + MEMORY

    def closed(self, now: float) -> None:
        """The engine is gone, or seems so."""
        self._pause_trial(now)
        if self._closed_at is None:
            self._closed_at = now

    def reopened(self) -> None:
        """It only seemed so."""
        self._closed_at = None
        self._cut.clear()

    def admit(self, waiting: Sequence[ClientRequest], now: float) -> Sequence[ClientRequest]:
        """Those of `waiting` that go to the engine now. Ask again when one ends, and at `trial_ends_at`."""
        chosen = self._choose(waiting, now) if self._records else waiting
        self._flying.update(dict.fromkeys(chosen, now))
        return chosen

    def accompany(self, job: ClientRequest, now: float) -> None:
        """A request that may change state never waits for a trial, but a suspect beside it is not alone."""
        if job.kind is RequestKind.OTHER:
            self._flying[job] = now

    def _choose(self, waiting: Sequence[ClientRequest], now: float) -> Sequence[ClientRequest]:
        self._pause_trial(now)
        if self._forget_at is not None and now >= self._forget_at:
            self._records = {
                job.digest: self._records[job.digest] for job in self._flying if job.digest in self._records
            }
        if self._trial_left <= 0:
            return waiting
        suspects = {job: record for job in waiting if (record := self._suspect(job))}
        if not suspects and not any(map(self._suspect, self._flying)):
            return waiting
        self._trial_since = now
        if self._flying:
            return ()
        # The latest arrival first: most such requests crash the engine in their first step.
        return (max(suspects, key=lambda job: suspects[job].sent_at),)

    def _suspect(self, job: ClientRequest) -> _CrashRecord | None:
        record = self._records.get(job.digest or "")
        return record if record and record.suspect else None

    def _pause_trial(self, now: float) -> None:
        if self._trial_since is not None:
            self._trial_left -= now - self._trial_since
            self._trial_since = None

    @property
    def is_busy(self) -> bool:
        """A suspect is in the engine, so no change among those that wait lets another in."""
        return self._trial_since is not None and any(map(self._suspect, self._flying))

    @property
    def trial_ends_at(self) -> float | None:
        return None if self._trial_since is None else self._trial_since + self._trial_left

    def ended(self, job: ClientRequest, outcome: RequestOutcome, now: float) -> None:
        sent_at = self._flying.pop(job, None)
        if sent_at is None:
            return
        if outcome is RequestOutcome.CUT or (outcome is RequestOutcome.LEFT and self._closed_at is not None):
            self._cut.append(_trace(job, sent_at))
        elif outcome is RequestOutcome.LEFT:
            self._left.append((now, _trace(job, sent_at)))
        elif outcome is not RequestOutcome.UNSENT:
            if outcome is RequestOutcome.SERVED and job.kind is RequestKind.INFERENCE:
                self._in_a_row.clear()
            if self._records:
                self._records.pop(job.digest or "", None)
        if not self._records:
            self._pause_trial(now)

    def crashed(self, incident: str, traceback: str | None, now: float) -> Blame | None:
        self.closed(now)
        died_at = now if self._closed_at is None else self._closed_at
        present = [*self._cut, *(_trace(job, sent_at) for job, sent_at in self._flying.items())]
        present += [trace for left_at, trace in self._left if left_at >= died_at - LINGER]
        known = [(trace, trace.digest) for trace in present if trace.digest]
        suspicious = (
            traceback is not None
            or (self._replaying and died_at - self._opened_at < SOON)
            or any(digest in self._records for _, digest in known)
        )
        if died_at - self._opened_at >= STABLE:
            self._refunds = 0
        self._forget_at, self._trial_left = None, self._limits.trial_seconds
        for trace, digest in known:
            record = self._records.setdefault(digest, _CrashRecord())
            tried_alone = record.suspect and len(present) == 1
            if (incident, traceback) not in record.crashes:
                record.crashes.append((incident, traceback))
            record.sent_at, record.suspect = trace.sent_at, suspicious
            record.lone_deaths += tried_alone and traceback is None
            alike = tuple(name for name, seen in record.crashes if seen == traceback)
            proved = len(alike) >= 2 if traceback else record.lone_deaths >= 2
            if tried_alone and proved:
                if len(self._in_a_row) < MAX_BLAMED_IN_A_ROW:
                    return self._ban(digest, trace.size, alike, now)
                for wronged in self._in_a_row:
                    self.banned.pop(wronged, None)
        return None

    def _ban(self, digest: str, size: int, incidents: tuple[str, ...], now: float) -> Blame:
        self._in_a_row.append(digest)
        self._refunds += 1
        self._records.clear()  # the others were suspects of the crashes now explained
        self._cut.clear()
        self._flying.clear()
        self.banned[digest] = now + self._limits.quarantine_seconds
        if len(self.banned) > MAX_BANNED:
            del self.banned[next(iter(self.banned))]
        period = duration(self._limits.quarantine_seconds)
        detail = f"caused by one request (sha256 {digest}, {size} bytes), quarantined for {period}"
        return Blame(incidents if self._refunds <= MAX_REFUNDS else (), detail)


def _trace(job: ClientRequest, sent_at: float) -> _SentRequest:
    return _SentRequest(job.digest, len(job.body or b""), sent_at)
