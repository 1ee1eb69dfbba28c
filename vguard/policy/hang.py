"""Decides whether a serving engine is stuck. It has no clock and does no I/O.

A stall begins when an engine has shown no progress for a while, and with it goes one request for one token.
Progress or an answer ends the stall. One that lasts is a hang only if something rules out a mere full queue:
the engine's own counters, a server that answers nothing, a stopped process, idle GPUs, or `/health_generate`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from vguard.core.samples import EngineSample, ProbeAnswer, ProbeOutcome
from vguard.core.text import duration

NEVER = -math.inf
_LONGEST_RETRY = 300.0
_WARN_AGAIN_AFTER = 600.0


@dataclass(frozen=True)
class HangTimeouts:
    """How long a stall may last, in seconds."""

    plain: float
    stopped: float  # with a stopped process
    idle_gpus: float
    waking: float  # when the engine was last heard to be asleep: loading new weights blocks its loop

    @classmethod
    def of(cls, hang_timeout: float | None, step_timeout: float, all_local: bool) -> "HangTimeouts":
        """`all_local`: every worker is in vguard's tree, so no GPU or compiler is out of its sight."""
        auto = max(step_timeout, 300.0) + 30.0
        if hang_timeout is None:
            return cls(auto, 20.0, 90.0 if all_local else auto, auto)
        return cls(hang_timeout, hang_timeout, hang_timeout, max(hang_timeout, auto))

    @property
    def quiet(self) -> float:
        """Without progress for this long, the engine is asked."""
        return min(30.0, self.plain / 2)

    @property
    def scrape_interval(self) -> float:
        return min(5.0, self.plain / 5)

    @property
    def scrape_timeout(self) -> float:
        return min(10.0, self.plain / 2)


@dataclass(frozen=True)
class ScrapeMetrics:
    """Read `/metrics`, then call `scraped`."""


@dataclass(frozen=True)
class ProbeEngine:
    """Drop any earlier request and ask for one token, then call `answered`."""

    rank: str | None


@dataclass(frozen=True)
class CheckLoop:
    """Ask whether the engine's loop turns or sleeps, then call `loop_checked`."""

    timeout: float


@dataclass(frozen=True)
class Warn:
    text: str


@dataclass(frozen=True)
class ReportHang:
    """Given once for each stall."""

    reason: str


HangAction = ScrapeMetrics | ProbeEngine | CheckLoop | Warn | ReportHang


@dataclass
class _EngineProgress:
    quiet_since: float
    worked_at: float  # for somebody other than vguard
    sample: EngineSample | None = None
    asked_at: float = NEVER
    waiting_since: float | None = None  # it has had requests, and has not worked on them
    warned: bool = False

    @property
    def has_requests(self) -> bool:
        return self.sample is not None and self.sample.requests > 0


@dataclass
class _Stall:
    name: str
    began: float
    unanswered_since: float | None  # None while the request is turned away, which proves nothing
    retry_at: float = math.inf
    refusals: int = 0
    detail: str = "a one-token request is unanswered"
    reported: bool = False


class HangJudge:
    def __init__(self, limits: HangTimeouts, now: float) -> None:
        self.limits = limits
        self.unseen: str | None = None  # why a hang could not be seen
        self.idle_since: float | None = None
        self.worked_after = NEVER  # every engine with work is proved to have done some after this time
        self._engines = {"": _EngineProgress(now, now)}
        self._stall: _Stall | None = None
        self._asleep = self._has_served = self._has_metrics = False
        self._asked_at = self._own_work_until = self._warned_at = NEVER
        self._scrape_asked_at = self._sampled_at = NEVER
        self._scraping = False
        self._loop_asked_at: float | None = None
        self._loop_due = now + limits.quiet
        self._loop_failure: tuple[float, float, str] | None = None  # from, to, how
        self._stopped: tuple[float, str] | None = None  # since when, and which process
        self._gpus_idle_since: float | None = None
        self._completed = 0

    @property
    def is_stalled(self) -> bool:
        return self._stall is not None

    @property
    def is_stuck(self) -> bool:
        return self._stall is not None and self._stall.reported

    def saw_host(self, now: float, stopped: str | None, gpus_idle: bool, completed: int) -> None:
        """`stopped` names a stopped engine process. `completed` counts the requests in the access log."""
        self._stopped = None if stopped is None else (self._stopped[0] if self._stopped else now, stopped)
        if not gpus_idle:
            self._gpus_idle_since = None
        elif self._gpus_idle_since is None:
            self._gpus_idle_since = now
        # A stream is logged when it opens, even by a frozen server, so the log yields to any other evidence.
        doubted = self._stopped or self._loop_failure or _since(self._gpus_idle_since, now) >= self.limits.quiet
        if completed != self._completed and not self._metrics_are_current(now) and not doubted:
            self._start_afresh(now)
        self._completed = completed

    def scraped(self, now: float, samples: Mapping[str, EngineSample] | None) -> None:
        self._scraping, self._has_metrics = False, bool(samples)
        if not samples:
            if samples is not None:
                self.idle_since = None
            return
        before, self._sampled_at = self._sampled_at, self._scrape_asked_at
        self._engines = {name: self._engines.get(name) or _EngineProgress(now, now) for name in samples}
        if self._stall and self._stall.name not in samples:
            self._stall = None
        moved = {name for name, sample in samples.items() if self._update(name, sample, now, before)}
        engines = self._engines
        if moved and all(name in moved for name, engine in engines.items() if engine.has_requests):
            self.worked_after = before
        if any(sample.asleep for sample in samples.values()):
            self._asleep = True
            self._start_afresh(now)
        # A frozen engine shows the empty queue that it last had.
        own = 1 if before <= self._own_work_until else 0
        frozen = self._stall and _since(self._stall.unanswered_since, now) > self.limits.quiet
        if frozen or sum(sample.requests for sample in samples.values()) > own:
            self.idle_since = None
        elif self.idle_since is None or any(engine.worked_at == now for engine in engines.values()):
            self.idle_since = now

    def _update(self, name: str, sample: EngineSample, now: float, before: float) -> bool:
        engine = self._engines[name]
        last, engine.sample = engine.sample, sample
        if last is not None and last.asleep and not sample.asleep:
            self._asleep = False
        moved = last is not None and sample.progress != last.progress
        if moved and last is not None:
            engine.quiet_since, self._asleep = now, False
            if self._stall and self._stall.name == name:
                self._stall = None
                if self._stopped:  # the work may date from before the stop, so it is asked again once it stands still
                    engine.asked_at = NEVER
            if before > self._own_work_until or sample.generated - last.generated > 1:
                engine.worked_at, engine.waiting_since, engine.warned = now, None, False
        if not engine.has_requests:
            engine.waiting_since = None
        elif engine.waiting_since is None:
            engine.waiting_since = now
        return moved

    def answered(self, now: float, answer: ProbeAnswer) -> None:
        # The counters may show vguard's token a little after its answer.
        self._own_work_until = now + self.limits.scrape_interval / 2
        stall = self._stall
        if answer.outcome is ProbeOutcome.ASLEEP:
            self._asleep = True
            self._start_afresh(now)
            return
        self._asleep = False
        if answer.outcome is ProbeOutcome.SERVED:
            self.unseen, self._has_served, self._loop_failure = None, True, None
            if len(self._engines) == 1:
                self.worked_after = self._asked_at
        if stall is None:
            return
        engine = self._engines[stall.name]
        if answer.outcome is ProbeOutcome.SERVED:
            others_work = any(e.worked_at > engine.quiet_since for e in self._engines.values() if e is not engine)
            if engine.has_requests and others_work:
                # Had it reached this engine, the next scrape will show it and end the stall.
                stall.detail = "a one-token request did not get through to it"
            else:
                engine.quiet_since, self._stall = now, None
        elif answer.outcome is not ProbeOutcome.REFUSED and (
            (self._has_metrics and engine.has_requests) or (self._has_served and answer.outcome is ProbeOutcome.FAILED)
        ):
            stall.detail, stall.retry_at = answer.detail, now + self.limits.quiet
        else:
            self.unseen, stall.unanswered_since = answer.detail, None
            stall.retry_at = now + min(self.limits.quiet * 2 ** min(stall.refusals, 20), _LONGEST_RETRY)
            stall.refusals += 1

    def loop_checked(self, now: float, answer: ProbeAnswer | None) -> None:
        asked_at, self._loop_asked_at = self._loop_asked_at, None
        if answer is not None and answer.outcome is ProbeOutcome.FAILED and asked_at is not None:
            self._loop_failure = (self._loop_failure[0] if self._loop_failure else asked_at, now, answer.detail)
            # Again at once: a turn of the loop between two checks would go unseen.
            self._loop_due = asked_at + self.limits.scrape_interval
            return
        self._loop_failure, self._loop_due = None, now + self.limits.quiet
        if answer is not None and answer.outcome is ProbeOutcome.ASLEEP:
            self._asleep = True
            self._start_afresh(now)

    def decide(self, now: float) -> list[HangAction]:
        actions: list[HangAction] = []
        interval = min(self.limits.scrape_interval, 1.0 if self._stopped else math.inf)
        if not self._scraping and now - self._scrape_asked_at >= interval:
            self._scraping, self._scrape_asked_at = True, now
            actions.append(ScrapeMetrics())
        if self._metrics_are_current(now) and any(e.sample and e.sample.asleep for e in self._engines.values()):
            return actions
        actions += self._ask(now)
        actions += self._check_loop(now)
        actions += self._warn_of_starving(now)
        if self._stall and not self._stall.reported:
            actions += self._judge(self._stall, now)
        return actions

    def _start_afresh(self, now: float) -> None:
        self._stall = None
        for engine in self._engines.values():
            engine.quiet_since, engine.waiting_since = now, None

    def _metrics_are_current(self, now: float) -> bool:
        timeout = min(self.limits.scrape_timeout, 1.0 if self._stopped else math.inf)
        return self._has_metrics and not (self._scraping and now - self._scrape_asked_at > timeout)

    def _suspects(self, now: float) -> list[str]:
        """The engines worth asking, the likeliest first."""
        known_until = self._sampled_at if self._metrics_are_current(now) else now
        quiet = {name for name, e in self._engines.items() if known_until - e.quiet_since >= self.limits.quiet}
        suspects = []
        for name, engine in self._engines.items():
            # Beside engines that work, one without requests is only unemployed.
            due = name in quiet and (engine.has_requests or len(quiet) == len(self._engines) or self._stopped)
            if due or (self._stopped and engine.asked_at < self._stopped[0] and known_until > engine.quiet_since):
                suspects.append(name)
        return sorted(suspects, key=lambda name: (not self._engines[name].has_requests, self._engines[name].asked_at))

    def _ask(self, now: float) -> list[HangAction]:
        stall = self._stall
        if stall and not self._stopped and not self._engines[stall.name].has_requests:
            others = (engine for name, engine in self._engines.items() if name != stall.name)
            if any(engine.quiet_since > stall.began for engine in others):
                stall = self._stall = None
        if stall is None:
            if not (suspects := self._suspects(now)):
                return []
            stall = self._stall = _Stall(suspects[0], now, now)
        elif now < stall.retry_at:
            return []
        if stall.unanswered_since is None:
            stall.unanswered_since = now
        stall.retry_at = self._own_work_until = math.inf
        self._asked_at = self._engines[stall.name].asked_at = now
        return [ProbeEngine(stall.name if len(self._engines) > 1 else None)]

    def _check_loop(self, now: float) -> list[HangAction]:
        stalled = self._stall is not None and now - self._stall.began >= self.limits.scrape_interval
        if self._has_metrics and not stalled:
            self._loop_failure = None
        elif self._loop_asked_at is None and now >= self._loop_due:
            self._loop_asked_at = now
            return [CheckLoop(self.limits.scrape_timeout)]
        return []

    def _warn_of_starving(self, now: float) -> list[HangAction]:
        for engine in self._engines.values():
            waited = _since(engine.waiting_since, engine.quiet_since)
            if engine.sample and not engine.warned and waited >= min(self.limits.plain, 60.0):
                engine.warned = True
                others = f"{engine.sample.requests:.0f} more made no progress for {duration(waited)}"
                return [Warn(f"only vguard's own requests move: {others}")]
        return []

    def _judge(self, stall: _Stall, now: float) -> list[HangAction]:
        if evidence := self._evidence(stall, now):
            stall.reported = True
            who = f"engine {stall.name}" if len(self._engines) > 1 else "the engine"
            still = duration(now - self._engines[stall.name].quiet_since)
            return [ReportHang(f"{who} made no progress for {still}: {evidence}")]
        waited = _since(stall.unanswered_since, now)
        overdue = waited >= self.limits.plain and not (self._has_metrics or self._asleep or self._loop_failure)
        if overdue and not self._stopped and now - self._warned_at >= _WARN_AGAIN_AFTER:
            self._warned_at = now
            return [
                Warn(
                    f"a one-token request has waited for {duration(waited)}. Without engine metrics a full queue "
                    "looks like a hang, so vLLM is left alone; drop --disable-log-stats to tell them apart"
                )
            ]
        return []

    def _evidence(self, stall: _Stall, now: float) -> str | None:
        limits, since = self.limits, stall.unanswered_since

        def lasted(start: float | None, end: float, limit: float) -> bool:
            if since is None or start is None:
                return False
            return end - max(start, since) >= (limits.waking if self._asleep else limit)

        if self._stopped and lasted(self._stopped[0], now, limits.stopped):
            return f"{stall.detail}, and {self._stopped[1]} is stopped"
        if lasted(self._gpus_idle_since, now, limits.idle_gpus):
            return f"{stall.detail}, and the GPUs are idle"
        # Up to the last scrape, not up to now: the counters must have been seen to stand still for the whole time.
        if self._has_metrics and lasted(since, self._sampled_at, limits.plain):
            return stall.detail
        if self._scraping and lasted(self._scrape_asked_at, now, limits.plain):
            return "the server answers nothing, not even /health"
        if self._loop_failure and not self._asleep:
            first, last, how = self._loop_failure
            if last - max(first, stall.began) >= limits.plain:
                return how if since is None else f"{stall.detail}, and {how}"
        return None


def _since(start: float | None, now: float) -> float:
    return NEVER if start is None else now - start
