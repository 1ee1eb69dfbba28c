"""Finds the request that crashes the engine. Pure: the time is passed in.

A crash makes suspects of the requests that were in the engine. After the restart comes a trial: the suspects are sent
one at a time while other requests wait, so that the next crash has only one possible cause. A suspect that crashes
the engine again when alone is banned. Requests are known by digest, so a client's retry counts like a replay.

The state has four parts: `_EngineRun`, `_Suspects`, the trial and `_Bans`. The engine and the trial move like this:

    engine   _EngineServing  -> _EngineDown      `closed` or `crashed`
             _EngineDown     -> _EngineServing   `reopened` (a false alarm) or `opened` (a new `_EngineRun`)

    trial    any state       -> _TrialPaused     a crash, which grants `trial_seconds` anew
             _TrialPaused    -> _TrialRunning    a suspect waits, or is in the engine
             _TrialRunning   -> _TrialPaused     no suspect is left there, or the engine goes down
             _TrialRunning   -> _NoTrial         the time is used up

Invariants:
- `admit` holds requests back only in `_TrialRunning`, so one crash delays others by at most `trial_seconds` in all.
- In `_TrialRunning`, `admit` lets in one suspect, and only when no other request is in the engine.
- Only a request that was already a suspect, and was alone in the engine at the crash, is banned.
- An answer from a living engine, even an error, clears a request of suspicion.
- No request's content is kept after it has ended, only its digest and size.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.text import duration
from vguard.shield.config import Blame, ShieldLimits
from vguard.shield.protocol.requests import ClientRequest, RequestKind

REPLAY_CRASH_SECONDS = 60.0  # a crash this soon after a replay makes suspects even without a traceback
SUSPECT_SECONDS = 600.0  # how long after the restart a suspect that has not come back stays one
LINGER_SECONDS = 2.0  # a request may still be in the engine this long after its client left
# If one more request than this crashes the engine with no success in between, the engine is assumed to be at fault.
# Those requests are released, and further crashes spend the restart budget.
MAX_BLAMED_IN_A_ROW = 3
# The crashes behind this many bans spend no restarts. More bans suggest that the settings are at fault, so their
# crashes count, and lead to remedies.
MAX_REFUNDS = 3
STABLE_SECONDS = 600.0  # serving this long allows as many refunds again
MAX_BANNED = 1000


class RequestOutcome(Enum):
    SERVED = "served"
    REJECTED = "rejected"  # an error from a living engine
    UNSENT = "unsent"
    LEFT = "left"  # the client went away
    CUT = "cut"  # by the engine's death


@dataclass(frozen=True)
class _SentRequest:
    """A request that was in the engine, without its content."""

    digest: str | None  # None if its body was not kept
    size: int
    sent_at: float

    @classmethod
    def of(cls, request: ClientRequest, sent_at: float) -> "_SentRequest":
        return cls(request.digest, len(request.body or b""), sent_at)


@dataclass(frozen=True)
class _EngineServing:
    pass


@dataclass(frozen=True)
class _EngineDown:
    """Dead, or seemingly so."""

    since: float


@dataclass
class _EngineRun:
    """One start of the engine, and the requests that would be suspects if it crashed now."""

    opened_at: float = 0.0
    began_with_replays: bool = False
    state: _EngineServing | _EngineDown = field(default_factory=_EngineServing)
    in_flight: dict[ClientRequest, float] = field(default_factory=dict)  # with the time at which each was sent
    cut: list[_SentRequest] = field(default_factory=list)
    abandoned: deque[tuple[float, _SentRequest]] = field(default_factory=lambda: deque(maxlen=1000))  # and when

    def go_down(self, now: float) -> _EngineDown:
        if isinstance(self.state, _EngineServing):
            self.state = _EngineDown(now)
        return self.state

    def present_at(self, died_at: float) -> list[_SentRequest]:
        return [
            *self.cut,
            *(_SentRequest.of(request, sent_at) for request, sent_at in self.in_flight.items()),
            *(sent for left_at, sent in self.abandoned if left_at >= died_at - LINGER_SECONDS),
        ]


@dataclass(frozen=True)
class _NoTrial:
    """Every request goes in at once, suspect or not."""


@dataclass(frozen=True)
class _TrialPaused:
    seconds_left: float


@dataclass(frozen=True)
class _TrialRunning:
    ends_at: float


_Trial = _NoTrial | _TrialPaused | _TrialRunning


def _trial_with(seconds_left: float) -> _Trial:
    return _TrialPaused(seconds_left) if seconds_left > 0 else _NoTrial()


@dataclass
class _CrashRecord:
    """The crashes at which one request was in the engine."""

    crashes: list[tuple[str, str | None]] = field(default_factory=list)  # incident and traceback
    sent_at: float = 0.0
    is_suspect: bool = False  # not after one crash without a traceback: a kill from outside looks the same
    silent_crashes_alone: int = 0

    def incidents_with(self, traceback: str | None) -> tuple[str, ...]:
        return tuple(incident for incident, seen in self.crashes if seen == traceback)

    def proves_blame(self, traceback: str | None) -> bool:
        """Asked after a crash when alone. It takes the same traceback twice, or two crashes alone without one."""
        return len(self.incidents_with(traceback)) >= 2 if traceback else self.silent_crashes_alone >= 2


@dataclass
class _Suspects:
    records: dict[str, _CrashRecord] = field(default_factory=dict)  # by digest
    forget_at: float | None = None  # None from a crash until the next engine serves

    def record_of(self, request: ClientRequest) -> _CrashRecord | None:
        """None unless the request is a suspect."""
        record = self.records.get(request.digest or "")
        return record if record and record.is_suspect else None

    def any_among(self, requests: Iterable[ClientRequest]) -> bool:
        return any(map(self.record_of, requests))

    def forget_if_due(self, in_flight: Iterable[ClientRequest], now: float) -> None:
        if self.forget_at is not None and now >= self.forget_at:
            self.records = {each.digest: self.records[each.digest] for each in in_flight if each.digest in self.records}


@dataclass
class _Bans:
    until: dict[str, float]  # by digest, oldest first
    since_last_success: list[str] = field(default_factory=list)
    count_since_stable: int = 0

    def add(self, digest: str, until: float) -> None:
        self.since_last_success.append(digest)
        self.count_since_stable += 1
        self.until[digest] = until
        if len(self.until) > MAX_BANNED:
            del self.until[next(iter(self.until))]

    def drop_expired(self, now: float) -> None:
        while self.until and self.until[oldest := next(iter(self.until))] <= now:
            del self.until[oldest]

    def lift_since_last_success(self) -> None:
        for digest in self.since_last_success:
            self.until.pop(digest, None)


class Quarantine:
    def __init__(self, limits: ShieldLimits, banned: dict[str, float] | None = None) -> None:
        self._limits = limits
        self._run = _EngineRun()
        self._suspects = _Suspects()
        self._trial: _Trial = _NoTrial()
        self._bans = _Bans(dict(banned or {}))

    @property
    def banned(self) -> dict[str, float]:
        """The time at which each ban ends, by digest."""
        return self._bans.until

    def is_banned(self, request: ClientRequest, now: float) -> bool:
        self._bans.drop_expired(now)
        return bool(self.banned) and request.digest in self.banned  # without bans, no digest need be computed

    # What happens to the engine.

    def opened(self, now: float) -> None:
        """A new engine serves."""
        self._run = _EngineRun(now, began_with_replays=bool(self._run.cut or self._run.in_flight))
        if self._suspects.forget_at is None:
            self._suspects.forget_at = now + SUSPECT_SECONDS

    def closed(self, now: float) -> None:
        """The engine is dead, or seems so."""
        self._pause_trial(now)
        self._run.go_down(now)

    def reopened(self) -> None:
        """The engine that seemed dead answers again."""
        self._run.state = _EngineServing()
        self._run.cut.clear()

    def crashed(self, incident: str, traceback: str | None, now: float) -> Blame | None:
        """Records the crash against each request that was in the engine. Returns a `Blame` if one is now banned."""
        died_at = self._run.go_down(now).since
        uptime, present = died_at - self._run.opened_at, self._run.present_at(died_at)
        records = self._suspects.records
        makes_suspects = (
            traceback is not None
            or (self._run.began_with_replays and uptime < REPLAY_CRASH_SECONDS)
            or any(sent.digest in records for sent in present)
        )
        if uptime >= STABLE_SECONDS:
            self._bans.count_since_stable = 0
        self._suspects.forget_at = None
        self._trial = _trial_with(self._limits.trial_seconds)
        for sent in present:
            if not sent.digest:
                continue
            record = records.setdefault(sent.digest, _CrashRecord())
            tried_alone = record.is_suspect and len(present) == 1
            if (incident, traceback) not in record.crashes:
                record.crashes.append((incident, traceback))
            record.sent_at, record.is_suspect = sent.sent_at, makes_suspects
            if tried_alone and traceback is None:
                record.silent_crashes_alone += 1
            if tried_alone and record.proves_blame(traceback):
                return self._blame(sent.digest, sent.size, record.incidents_with(traceback), now)
        return None

    def _blame(self, digest: str, size: int, incidents: tuple[str, ...], now: float) -> Blame | None:
        if len(self._bans.since_last_success) >= MAX_BLAMED_IN_A_ROW:
            self._bans.lift_since_last_success()
            return None
        self._bans.add(digest, now + self._limits.quarantine_seconds)
        self._suspects.records.clear()  # the others were suspects of the crashes that are now explained
        self._run.cut.clear()
        self._run.in_flight.clear()
        period = duration(self._limits.quarantine_seconds)
        detail = f"caused by one request (sha256 {digest}, {size} bytes), quarantined for {period}"
        return Blame(incidents if self._bans.count_since_stable <= MAX_REFUNDS else (), detail)

    # What happens to requests.

    def admit(self, waiting: Sequence[ClientRequest], now: float) -> Sequence[ClientRequest]:
        """Those of `waiting` that go to the engine now. Ask again when one ends, and at `trial_ends_at`."""
        chosen = self._choose(waiting, now) if self._suspects.records else waiting
        self._run.in_flight.update(dict.fromkeys(chosen, now))
        return chosen

    def note_bypass(self, request: ClientRequest, now: float) -> None:
        """Only inference waits for a trial. But beside a request that may change state, a suspect is not alone."""
        if request.kind is RequestKind.OTHER:
            self._run.in_flight[request] = now

    def ended(self, request: ClientRequest, outcome: RequestOutcome, now: float) -> None:
        run, records = self._run, self._suspects.records
        sent_at = run.in_flight.pop(request, None)
        if sent_at is None:
            return
        if outcome is RequestOutcome.CUT or (outcome is RequestOutcome.LEFT and isinstance(run.state, _EngineDown)):
            run.cut.append(_SentRequest.of(request, sent_at))
        elif outcome is RequestOutcome.LEFT:
            run.abandoned.append((now, _SentRequest.of(request, sent_at)))
        elif outcome is not RequestOutcome.UNSENT:
            if outcome is RequestOutcome.SERVED and request.kind is RequestKind.INFERENCE:
                self._bans.since_last_success.clear()
            if records:  # without any, no digest need be computed
                records.pop(request.digest or "", None)
        if not records:
            self._pause_trial(now)

    # The trial.

    @property
    def is_trying_suspect(self) -> bool:
        """A suspect is in the engine, so `admit` would let nothing in, whichever requests wait."""
        return isinstance(self._trial, _TrialRunning) and self._suspects.any_among(self._run.in_flight)

    @property
    def trial_ends_at(self) -> float | None:
        return self._trial.ends_at if isinstance(self._trial, _TrialRunning) else None

    def _choose(self, waiting: Sequence[ClientRequest], now: float) -> Sequence[ClientRequest]:
        in_flight = self._run.in_flight
        self._pause_trial(now)
        self._suspects.forget_if_due(in_flight, now)
        if not isinstance(self._trial, _TrialPaused):
            return waiting
        suspects = {request: record for request in waiting if (record := self._suspects.record_of(request))}
        if not suspects and not self._suspects.any_among(in_flight):
            return waiting
        self._trial = _TrialRunning(now + self._trial.seconds_left)
        if in_flight:
            return ()
        # The one sent last goes first: most requests that crash the engine do so in their first step.
        return (max(suspects, key=lambda request: suspects[request].sent_at),)

    def _pause_trial(self, now: float) -> None:
        if isinstance(self._trial, _TrialRunning):
            self._trial = _trial_with(self._trial.ends_at - now)
