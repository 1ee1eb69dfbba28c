"""Finds the requests that crash the engine. Pure: the time is passed in.

A crash makes suspects of the requests that were in the engine. After the restart comes a trial: the suspects are sent
one at a time while other requests wait, so that the next crash has only one possible cause. One crash alone may be
chance, so `experiments` then arranges a second, beside a control. Requests are known by digest, so a client's retry
counts like a replay.

The engine and the trial move like this:

    engine   _EngineServing  -> _EngineDead      `closed` or `crashed`
             _EngineDead     -> _EngineServing   `reopened` (a false alarm) or `opened` (a new `_EngineRun`)

    trial    any state       -> _TrialPaused     a crash, which grants the trial's time anew
             _TrialPaused    -> _TrialRunning    a suspect waits, or is in the engine
             _TrialRunning   -> _TrialPaused     no suspect is left there, or the engine goes down
             _TrialRunning   -> _NoTrial         the time is used up

A spare serves before the crash of the former engine has its diagnosis. Until `crashed` or `forget_former`, and for
`VERDICT_SECONDS` at most, the requests that were in that engine wait. If there were suspects already, all do.

Invariants:
- Apart from that, `admit` holds requests back only in `_TrialRunning`, so for at most the trial's time.
- In `_TrialRunning`, `admit` lets in one request, and only when no other is in the engine.
- A ban needs two crashes with the same signature, each with one request alone, and the second after a control.
- An answer from a living engine, even an error, clears a request of suspicion.
- No request's content is kept after it has ended, only its digest, its size and the names of its fields.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.text import duration
from vguard.shield.config import Ban, Blame, EngineCrash, ShieldLimits
from vguard.shield.protocol.errors import listed
from vguard.shield.protocol.fields import Fields, matches
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.evidence import CrashEvidence, LoneCrash, SentRequest
from vguard.shield.proxy.experiments import ControlRequest, Experiments

SUSPECT_SECONDS = 600.0  # how long after the restart a suspect that has not come back stays one
LINGER_SECONDS = 2.0  # a request may still be in the engine this long after its client left
VERDICT_SECONDS = 5.0
MAX_DOUBLINGS = 2  # of the trial's time
MAX_LONE_CRASHES = 3  # a request that was alone in this many, and still cannot be blamed, is not sent again
# If one more ban than this is due with no client served in between, the engine is assumed to be at fault.
# Those bans are lifted, and further crashes spend the restart budget.
MAX_BLAMED_IN_A_ROW = 3
# The crashes behind this many bans spend no restarts. More bans suggest that the settings are at fault, so their
# crashes count, and lead to remedies.
MAX_REFUNDS = 3
STABLE_SECONDS = 600.0  # serving this long allows as many refunds again
MAX_BANS = 100


class RequestOutcome(Enum):
    SERVED = "served"
    REJECTED = "rejected"  # an error from a living engine
    UNSENT = "unsent"
    LEFT = "left"  # the client went away
    CUT = "cut"  # by the engine's death


def _as_sent(request: ClientRequest, sent_at: float) -> SentRequest:
    """A control that crashes the engine is evidence against the request that it was made from."""
    source = request.source if isinstance(request, ControlRequest) and request.without is not None else request
    digest = None if isinstance(source, ControlRequest) else source.digest
    return SentRequest(digest, request.route, request.fields, len(source.body or b""), sent_at, source.had_output)


@dataclass(frozen=True)
class _EngineServing:
    pass


@dataclass(frozen=True)
class _EngineDead:
    """Dead, or seemingly so."""

    since: float


@dataclass
class _EngineRun:
    """One start of the engine, and the requests that would be suspects if it crashed now."""

    opened_at: float = 0.0
    state: _EngineServing | _EngineDead = field(default_factory=_EngineServing)
    in_flight: dict[ClientRequest, float] = field(default_factory=dict)  # with the time at which each was sent
    experiments: Experiments = field(default_factory=Experiments)
    given_up_on: str | None = None  # a digest
    given_up_until: float = math.inf
    cut: list[SentRequest] = field(default_factory=list)
    abandoned: deque[tuple[float, SentRequest]] = field(default_factory=lambda: deque(maxlen=1000))  # and when

    def go_down(self, now: float) -> _EngineDead:
        if isinstance(self.state, _EngineServing):
            self.state = _EngineDead(now)
        return self.state

    def present_at(self, died_at: float) -> list[SentRequest]:
        return [
            *self.cut,
            *(_as_sent(request, sent_at) for request, sent_at in self.in_flight.items()),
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

    sent: SentRequest  # at the last of them
    crashes: list[EngineCrash] = field(default_factory=list)
    is_suspect: bool = False
    has_run_alone: bool = False

    def incidents_with(self, signature: str) -> tuple[str, ...]:
        return tuple(crash.incident for crash in self.crashes if crash.signature == signature)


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
    active: list[Ban]  # oldest first
    since_last_success: list[Ban] = field(default_factory=list)
    count_since_stable: int = 0

    def add(self, ban: Ban) -> None:
        self.since_last_success.append(ban)
        self.count_since_stable += 1
        self.active = [*self.active, ban][-MAX_BANS:]

    def drop_expired(self, now: float) -> None:
        while self.active and self.active[0].until <= now:
            del self.active[0]

    def lift_since_last_success(self) -> None:
        self.active = [ban for ban in self.active if ban not in self.since_last_success]


def _covers(ban: Ban, request: ClientRequest | SentRequest) -> bool:
    if request.route not in ban.routes:
        return False
    return request.digest == ban.digest if ban.digest else matches(ban.fields, request.fields)


def _describe(sent: SentRequest) -> str:
    fields = f"with {listed(sent.fields)}" if sent.fields else "with no optional field"
    return f"one request to {sent.route} {fields} (sha256 {sent.digest}, {sent.size} bytes)"


class Quarantine:
    def __init__(self, limits: ShieldLimits, bans: Sequence[Ban] = ()) -> None:
        self._limits = limits
        self._run = _EngineRun()
        self._former: _EngineRun | None = None
        self._withheld: set[str | None] = set()  # digests
        self.verdict_due: float | None = None  # while requests wait for the verdict on the former engine
        self._suspects = _Suspects()
        self._evidence = CrashEvidence()
        self._signature = ""  # of the last crash
        self._repeats = 0  # of that crash in a row, with a suspect in the engine
        self._trial: _Trial = _NoTrial()
        self._bans = _Bans(list(bans))

    @property
    def bans(self) -> tuple[Ban, ...]:
        return tuple(self._bans.active)

    def ban_on(self, request: ClientRequest, now: float) -> Ban | None:
        self._bans.drop_expired(now)
        return next((ban for ban in self._bans.active if _covers(ban, request)), None)

    def has_given_up_on(self, request: ClientRequest, now: float) -> bool:
        """It is not blamed, and its client may retry it once vLLM is back."""
        run = self._run
        return run.given_up_on is not None and request.digest == run.given_up_on and now < run.given_up_until

    def reset(self) -> None:
        self._suspects, self._evidence, self._bans, self._trial = _Suspects(), CrashEvidence(), _Bans([]), _NoTrial()

    # What happens to the engine.

    def opened(self, now: float, *, keeps_former: bool = False) -> None:
        """A new engine serves. With `keeps_former`, the last one may yet be reported as crashed."""
        if keeps_former:
            self._former = self._run
            if isinstance(self._run.state, _EngineDead):
                self.former_closed(now)
        self._run = _EngineRun(now)
        self._start_forgetting(now)

    def _start_forgetting(self, now: float) -> None:
        if self._suspects.forget_at is None:
            self._suspects.forget_at = now + SUSPECT_SECONDS

    def former_closed(self, now: float) -> None:
        if self._former and self.verdict_due is None:
            self._withheld = {sent.digest for sent in self._former.present_at(self._former.go_down(now).since)}
            self.verdict_due = now + VERDICT_SECONDS

    def forget_former(self) -> None:
        self._former = self.verdict_due = None

    def closed(self, now: float) -> None:
        """The engine is dead, or seems so."""
        self._pause_trial(now)
        self._run.go_down(now)

    def reopened(self) -> None:
        """The engine that seemed dead answers again."""
        self._run.state = _EngineServing()
        self._run.cut.clear()

    def crashed(self, crash: EngineCrash, now: float) -> Blame | None:
        """Records the crash against each request that was in the engine. A `Blame` if that was one isolated request."""
        former = self._former
        if former is None or isinstance(former.state, _EngineServing):
            return self._record_crash(self._run, crash, now)
        self.forget_former()
        blame = self._record_crash(former, crash, now)
        self._start_forgetting(now)
        return blame

    @property
    def has_crash_to_record(self) -> bool:
        return any(run and isinstance(run.state, _EngineDead) for run in (self._former, self._run))

    def _record_crash(self, run: _EngineRun, crash: EngineCrash, now: float) -> Blame | None:
        died_at = run.go_down(now).since
        present, records = run.present_at(died_at), self._suspects.records
        if died_at - run.opened_at >= STABLE_SECONDS:
            self._bans.count_since_stable = 0
        self._evidence.forget_before(now - self._limits.quarantine_seconds)
        if not records and not self._evidence.lone_crashes:
            self._evidence = CrashEvidence()
        known = set(records)
        has_suspect = any(records[sent.digest].is_suspect for sent in present if sent.digest in known and sent.digest)
        self._repeats = self._repeats + 1 if has_suspect and crash.signature == self._signature else 0
        self._signature, self._suspects.forget_at = crash.signature, None
        self._trial = _trial_with(self._limits.trial_seconds * 2 ** min(self._repeats, MAX_DOUBLINGS))
        for sent in present:
            if sent.digest:
                record = records.setdefault(sent.digest, _CrashRecord(sent))
                record.sent, record.is_suspect = sent, crash.suspects_at_once or sent.digest in known
                if crash not in record.crashes:
                    record.crashes.append(crash)
        if not has_suspect or len(present) > 1:
            return None
        incidents = records[present[0].digest or ""].incidents_with(crash.signature)
        return self._judge(LoneCrash(present[0], crash.signature, incidents, run.experiments.served, died_at), run, now)

    def _judge(self, crash: LoneCrash, run: _EngineRun, now: float) -> Blame | None:
        sent, until = crash.request, now + self._limits.quarantine_seconds
        is_first = not any(each.signature == crash.signature for each in self._evidence.lone_crashes)

        def repeats(earlier: LoneCrash) -> bool:
            return earlier.signature == crash.signature and earlier.is_controlled_by(crash.served_before)

        own = self._evidence.of(sent.digest)
        self._evidence.add(crash)
        if (shared := run.experiments.implicated.get(sent.digest)) and repeats(shared.earlier):
            ban = Ban(tuple(sorted({sent.route, shared.earlier.request.route})), None, shared.pattern, until)
            incidents = tuple(dict.fromkeys((*shared.earlier.incidents, *crash.incidents)))
            return self._blame(ban, f"requests to {' and '.join(ban.routes)} with {listed(ban.fields)}", incidents)
        if own and repeats(own[-1]):
            return self._blame(Ban((sent.route,), sent.digest, sent.fields, until), _describe(sent), crash.incidents)
        if len(own) + 1 >= MAX_LONE_CRASHES:
            self._run.given_up_on = sent.digest
            # A spare is back already, so no next start would end this.
            self._run.given_up_until = math.inf if run is self._run else now + VERDICT_SECONDS
            self._acquit(sent.digest)
        return Blame((), f"{_describe(sent)} was alone in the engine, which may be chance", is_first_lead=is_first)

    def _blame(self, ban: Ban, culprit: str, incidents: tuple[str, ...]) -> Blame | None:
        if len(self._bans.since_last_success) >= MAX_BLAMED_IN_A_ROW:
            self._bans.lift_since_last_success()
            return None
        self._bans.add(ban)
        # The crashes are explained, so only those that had one of their own stay suspects.
        self._suspects.records = {
            digest: record
            for digest, record in self._suspects.records.items()
            if self._evidence.of(digest) and not _covers(ban, record.sent)
        }
        self._repeats = 0
        detail = f"caused by {culprit}, quarantined for {duration(self._limits.quarantine_seconds)}"
        if self._bans.count_since_stable > MAX_REFUNDS:
            return Blame((), f"{detail}; the crash counts all the same, since so many requests cause one")
        return Blame(incidents, detail)

    def _acquit(self, digest: str | None) -> None:
        self._suspects.records.pop(digest or "", None)
        self._evidence.forget(digest)

    # What happens to requests.

    def admit(self, waiting: Sequence[ClientRequest], now: float) -> Sequence[ClientRequest]:
        """What goes to the engine now: some of `waiting`, or a control. Ask again at each end, and `trial_ends_at`."""
        if self.verdict_due is not None and now >= self.verdict_due:
            self.verdict_due = None
        if self.verdict_due is not None:
            if self._suspects.records:
                return ()
            waiting = [request for request in waiting if request.digest not in self._withheld]
        chosen = self._choose(waiting, now) if self._suspects.records else waiting
        self._run.in_flight.update(dict.fromkeys(chosen, now))
        return chosen

    def note_bypass(self, request: ClientRequest, now: float) -> None:
        """Only inference waits for a trial. But beside a request that may change state, a suspect is not alone."""
        if request.kind is RequestKind.OTHER:
            self._run.in_flight[request] = now

    def ended(self, request: ClientRequest, outcome: RequestOutcome, now: float) -> None:
        run = self._former if self._former and request in self._former.in_flight else self._run
        sent_at = run.in_flight.pop(request, None)
        if sent_at is None:
            return
        if outcome is RequestOutcome.CUT or (outcome is RequestOutcome.LEFT and isinstance(run.state, _EngineDead)):
            run.cut.append(_as_sent(request, sent_at))
        elif outcome is RequestOutcome.LEFT:
            run.abandoned.append((now, _as_sent(request, sent_at)))
        elif outcome is not RequestOutcome.UNSENT and request.kind is RequestKind.INFERENCE:
            self._answered(request, run, served=outcome is RequestOutcome.SERVED)
        if not self._suspects.records:
            self._pause_trial(now)

    def _answered(self, request: ClientRequest, run: _EngineRun, *, served: bool) -> None:
        run.experiments.served += served
        if isinstance(request, ControlRequest):
            run.experiments.control_ended(request, served=served)
        elif served:
            self._bans.since_last_success.clear()
        if self._suspects.records or self._evidence.lone_crashes:  # without any, no body need be parsed
            if served:
                self._evidence.note_served(request.fields)
            if not isinstance(request, ControlRequest):
                self._acquit(request.digest)

    # The trial.

    @property
    def is_trying_suspect(self) -> bool:
        """A suspect is in the engine, so `admit` would let nothing in, whichever requests wait."""
        return isinstance(self._trial, _TrialRunning) and self._suspects.any_among(self._run.in_flight)

    @property
    def isolating(self) -> int:
        """How many suspects are left, while they hold others back."""
        running = isinstance(self._trial, _TrialRunning)
        return sum(record.is_suspect for record in self._suspects.records.values()) if running else 0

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
        chosen = self._experiment(waiting) or max(suspects, key=lambda request: self._suspicion(suspects[request]))
        if (sent := _as_sent(chosen, now)).digest:
            record = self._suspects.records.setdefault(sent.digest, _CrashRecord(sent))
            record.is_suspect = record.has_run_alone = True
        return (chosen,)

    def _experiment(self, waiting: Sequence[ClientRequest]) -> ClientRequest | None:
        def fields_of(request: ClientRequest) -> Fields:
            """Less those without which it has crashed the engine all the same."""
            own = self._evidence.of(request.digest)
            return own[-1].request.fields if own else request.fields

        for earlier in reversed(self._evidence.lone_crashes):
            if earlier.signature == self._signature and (
                chosen := self._run.experiments.next_request(waiting, earlier, self._evidence, fields_of)
            ):
                return chosen
        return None

    def _suspicion(self, record: _CrashRecord) -> tuple[bool, bool, int, bool, float]:
        """Most requests that crash the engine do so in their first step, before any output."""
        sent = record.sent
        untried = self._evidence.has_untried(sent.fields)
        return not record.has_run_alone, not sent.had_output, len(record.crashes), untried, sent.sent_at

    def _pause_trial(self, now: float) -> None:
        if isinstance(self._trial, _TrialRunning):
            self._trial = _trial_with(self._trial.ends_at - now)
