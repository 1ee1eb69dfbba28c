"""Decides whether a serving engine hangs.

    no stall --- no progress for a while: probe ---> IN_API_SERVER <---> TURNED_AWAY
       ^                                                   |
       +---- progress, an answer, or a sleep ---------- AT_ENGINE --- timeout, with evidence ---> reported as a hang

The canary counts as progress, so an idle engine that answers it in time is never probed.

A probe is a request for one token. Time counts against the engine only once the probe has reached it, since a healthy
API server can take minutes to tokenize what clients sent before. From then on, one that stays unanswered is a hang only
if something rules out a full queue: the engine's own counters, a stopped process, idle GPUs, or `/health_generate`.
Long before that, the engine may be in `doubt`, which is enough to move its traffic to a hot spare.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from vguard.core.samples import CanaryTrip, CpuUse, EngineSample, ProbeAnswer, ProbeOutcome, StoppedProcess
from vguard.core.text import duration
from vguard.policy.hang.signs import (
    NEVER,
    CpuSigns,
    EngineProgress,
    HostSigns,
    LongCallSigns,
    LoopChecks,
    LoopFailure,
    OwnProbes,
    OwnWork,
    Scrapes,
    time_since,
)
from vguard.policy.hang.timeouts import HangTimeouts

_LONGEST_RETRY = 300.0
_WARN_AGAIN_AFTER = 600.0
_LEAST_DOUBT = 10.0
_DOUBT_FACTOR = 10  # times the longest wait that a probe has been seen to survive
_API_SERVER_IS_BUSY = "the API server is too busy to pass on vguard's one-token request"
_LONG_CALL = "the log shows a profile being written or a weight update, which may take up to an hour"
_NO_METRICS = "without engine metrics, a full queue looks like a hang"


@dataclass(frozen=True)
class ScrapeMetrics:
    """Read `/metrics`, then call `scraped`."""


@dataclass(frozen=True)
class ProbeEngine:
    """Drop any earlier probe and ask for one token. Call `stream_opened` if it gets that far, then `answered`."""

    rank: str | None


@dataclass(frozen=True)
class CheckTokenizer:
    """Have a word tokenized, then call `tokenizer_answered`. It queues behind the probe, so that has passed too."""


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


HangAction = ScrapeMetrics | ProbeEngine | CheckTokenizer | CheckLoop | Warn | ReportHang


class Wakefulness(Enum):
    AWAKE = "awake"
    ASLEEP = "last seen asleep or paused"  # it may be waking now, which can block it for long


class StallState(Enum):
    IN_API_SERVER = "the probe may still be waiting for the tokenizer"
    AT_ENGINE = "the probe waits for the engine, or fails in a way that points at it"
    TURNED_AWAY = "the probe does not reach the engine, which proves nothing"


class ProbePath(Enum):
    """How far the probe is known to have come."""

    SENT = "it was sent"
    TOKENIZER_ASKED = "a request to /tokenize was sent after it"
    PAST_TOKENIZER = "that was answered, or the probe failed. Older releases have one more tokenizer for each route"
    DELIVERED = "vLLM has opened its stream, or its API server has had nothing left to do"


@dataclass
class _Stall:
    """A time without progress, from the first probe on."""

    engine: str
    began: float
    since: float  # when `state` was entered
    state: StallState = StallState.IN_API_SERVER
    path: ProbePath = ProbePath.SENT
    cpu: CpuSigns = field(default_factory=CpuSigns)
    retry_at: float = math.inf
    refusals: int = 0
    detail: str = "a one-token request is unanswered"
    waited: float = 0.0  # at the engine, with the counters known to stand still and no compiler at work
    reported: bool = False

    @property
    def at_engine_since(self) -> float | None:
        return self.since if self.state is StallState.AT_ENGINE else None

    def enter(self, state: StallState, now: float) -> None:
        if state is not self.state:
            self.state, self.since = state, now


class HangJudge:
    """The watcher tells it what it saw, and calls `decide` about once a second."""

    def __init__(self, timeouts: HangTimeouts, now: float) -> None:
        self._timeouts = timeouts
        # Conclusions, for the watcher to read.
        self.unseen: str | None = None  # why a hang could not be seen
        self.idle_since: float | None = None
        self.worked_after = NEVER  # every engine with work is proved to have done some after this time
        # Where it stands.
        self._stall: _Stall | None = None
        self._wakefulness = Wakefulness.AWAKE
        self._warned_at = NEVER
        self._longest_wait = 0.0
        # What each source has shown.
        self._engines = {"": EngineProgress(now, now)}
        self._scrapes, self._probes, self._host = Scrapes(), OwnProbes(), HostSigns()
        self._loop = LoopChecks(due=now + timeouts.quiet)
        self._long_call = LongCallSigns()

    @property
    def is_stalled(self) -> bool:
        return self._stall is not None

    @property
    def is_hung(self) -> bool:
        return self._stall is not None and self._stall.reported

    @property
    def doubt(self) -> str | None:
        """Why the engine is probably stuck. That is no proof: a step longer than any before looks the same."""
        stall = self._stall
        if stall is None or stall.waited < max(_LEAST_DOUBT, _DOUBT_FACTOR * self._longest_wait):
            return None
        return f"the engine has made no progress for {duration(stall.waited)}, and {stall.detail}"

    # What the watcher saw

    def saw_spare(self, has_spare: bool) -> None:
        """A spare itself has none, and is spared the frequent probes."""
        if has_spare != self._timeouts.has_spare:
            self._timeouts = replace(self._timeouts, has_spare=has_spare)

    def saw_host(self, now: float, stopped: StoppedProcess | None, gpus_idle: bool, compiling: bool) -> None:
        self._host.update(now, stopped, gpus_idle, compiling)

    def saw_cpu(self, now: float, use: CpuUse) -> None:
        if self._stall:
            self._stall.cpu.update(now, use)

    def saw_long_call(self, now: float, number: int | None) -> None:
        """`number` is that of the operator's call which the log shows to be under way. It holds up all else."""
        if number is not None and self._long_call.excuses(now, number) and not self._host.stopped:
            self._start_afresh(now)
            if now - self._long_call.began >= self._timeouts.plain:
                self.unseen = self.unseen or _LONG_CALL
        elif self.unseen == _LONG_CALL:
            self.unseen = None

    def saw_canaries(self, trips: Sequence[CanaryTrip]) -> None:
        """The latest that were sent to this server. One that was served is as good as a probe that was."""
        probes = self._probes
        probes.canaries = trips
        for trip in trips:
            if trip.was_served and trip.ended_at is not None and trip.ended_at > probes.canary_served_at:
                probes.canary_served_at, probes.any_served = trip.ended_at, True
                if len(self._engines) == 1:  # of several, only the counters show which one served it
                    (engine,) = self._engines.values()
                    engine.quiet_since, self._wakefulness = max(engine.quiet_since, trip.ended_at), Wakefulness.AWAKE
                    self._probe_served(engine.quiet_since, trip.sent_at)

    def saw_output(self, now: float) -> None:
        """An API server that uses the CPU while the log grows is working through its clients, not spinning."""
        if self._stall and self._stall.cpu.api_server_is_busy and self._scrapes.pending:
            self._scrapes.silent_since = now

    def server_answered(self, now: float) -> None:
        """`/metrics` is slow, but `/health` was answered meanwhile."""
        self._scrapes.silent_since = now

    def scraped(self, now: float, samples: Mapping[str, EngineSample] | None) -> None:
        """`samples` is None if the request failed, and empty if the server has no engine metrics."""
        scrapes = self._scrapes
        scrapes.pending, scrapes.silent_since, scrapes.ended_at = False, None, scrapes.asked_at
        scrapes.has_metrics, scrapes.failed = bool(samples), samples is None
        if not samples:
            if samples is not None:
                self.idle_since = None
            return
        previous, scrapes.sampled_at = scrapes.sampled_at, scrapes.asked_at
        engines = self._engines = {name: self._engines.get(name) or EngineProgress(now, now) for name in samples}
        if self._stall and self._stall.engine not in samples:
            self._stall = None
        own = self._probes.work_since(previous, now, self._timeouts.scrape_interval)
        moved = {name for name, sample in samples.items() if self._take_sample(name, sample, now, own)}
        if moved and all(name in moved for name, engine in engines.items() if engine.has_requests):
            self.worked_after = previous
        if any(sample.asleep for sample in samples.values()):
            self._fell_asleep(now)
        # A frozen engine goes on showing the empty queue that it last had, so that is not idleness.
        frozen = self._stall and time_since(self._stall.at_engine_since, now) > self._timeouts.quiet
        if frozen or sum(sample.requests for sample in samples.values()) > own.probes + min(own.canaries, len(samples)):
            self.idle_since = None
        elif self.idle_since is None or any(engine.worked_at == now for engine in engines.values()):
            self.idle_since = now

    def _take_sample(self, name: str, sample: EngineSample, now: float, own: OwnWork) -> bool:
        """Returns whether this engine has made progress."""
        engine = self._engines[name]
        last, engine.sample = engine.sample, sample
        moved = last is not None and sample.progress != last.progress
        if last is not None and (moved or (last.asleep and not sample.asleep)):
            self._wakefulness = Wakefulness.AWAKE
        if last is not None and moved:
            engine.quiet_since, self._long_call.has_lived = now, True
            if self.unseen in (_API_SERVER_IS_BUSY, _NO_METRICS):
                self.unseen = None
            if self._stall and self._stall.engine == name:
                self._end_stall(self._stall)
                if self._host.stopped:  # this work may date from before the stop, so probe again once it stands still
                    engine.probed_at = NEVER
            if not own.explains(last, sample):
                engine.worked_at, engine.starving_since, engine.warned_of_starving = now, None, False
        if not engine.has_requests:
            engine.starving_since = None
        elif engine.starving_since is None:
            engine.starving_since = now
        return moved

    def stream_opened(self) -> None:
        """vLLM sends a stream's status line when it hands the request to the engine."""
        if self._stall:
            self._stall.path = ProbePath.DELIVERED

    def tokenizer_answered(self) -> None:
        if self._stall and self._stall.path is ProbePath.TOKENIZER_ASKED:
            self._stall.path = ProbePath.PAST_TOKENIZER

    def answered(self, now: float, answer: ProbeAnswer) -> None:
        # The counters may show the probe's token a little after its answer.
        self._probes.in_counters_until = now + self._timeouts.scrape_interval / 2
        if answer.outcome is ProbeOutcome.ASLEEP:
            self._fell_asleep(now)
            return
        self._wakefulness = Wakefulness.AWAKE
        if answer.outcome is ProbeOutcome.SERVED:
            self._probe_served(now, self._probes.sent_at)
        elif self._stall:
            self._probe_failed(self._stall, answer, now)

    def _probe_served(self, now: float, sent_at: float) -> None:
        self.unseen, self._probes.any_served, self._loop.failure = None, True, None
        self._long_call.has_lived = True
        if len(self._engines) == 1:
            self.worked_after = max(self.worked_after, sent_at)
        if self._stall is None:
            return
        engine = self._engines[self._stall.engine]
        others = (other for other in self._engines.values() if other is not engine)
        if engine.has_requests and any(other.worked_at > engine.quiet_since for other in others):
            # Another engine may have served it. If this one did, the next scrape shows that and ends the stall.
            self._stall.detail, self._stall.path = "a one-token request did not get through to it", ProbePath.DELIVERED
        else:
            engine.quiet_since = now
            self._end_stall(self._stall)

    def _end_stall(self, stall: _Stall) -> None:
        """The engine works, so it was only slow."""
        self._stall, self._longest_wait = None, max(self._longest_wait, stall.waited)

    def _requests_wait(self, stall: _Stall) -> bool:
        return self._scrapes.has_metrics and self._engines[stall.engine].has_requests

    def _probe_failed(self, stall: _Stall, answer: ProbeAnswer, now: float) -> None:
        used_to_work = self._probes.any_served and answer.outcome is ProbeOutcome.FAILED
        if answer.outcome is not ProbeOutcome.REFUSED and (self._requests_wait(stall) or used_to_work):
            stall.detail, stall.retry_at = answer.detail, now + self._timeouts.quiet
            if stall.path is not ProbePath.DELIVERED:  # an API server with too many clients drops some by itself
                stall.path = ProbePath.PAST_TOKENIZER
        else:
            self.unseen = answer.detail
            stall.enter(StallState.TURNED_AWAY, now)
            stall.retry_at = now + min(self._timeouts.quiet * 2 ** min(stall.refusals, 20), _LONGEST_RETRY)
            stall.refusals += 1

    def loop_checked(self, now: float, answer: ProbeAnswer | None) -> None:
        """`answer` is None if the server cannot tell."""
        loop = self._loop
        asked_at, loop.pending_since = loop.pending_since, None
        # vLLM times the check in the API server's loop. If that is slow, the check fails whatever the engine does.
        is_punctual = time_since(asked_at, now) <= 2 * self._timeouts.scrape_timeout
        if answer is not None and answer.outcome is ProbeOutcome.FAILED and asked_at is not None and is_punctual:
            loop.failure = LoopFailure(loop.failure.first if loop.failure else asked_at, now, answer.detail)
            # Check again at once: a turn of the loop between two checks would go unseen.
            loop.due = asked_at + self._timeouts.scrape_interval
            return
        loop.failure, loop.due = None, now + self._timeouts.quiet
        self._long_call.has_lived |= answer is not None and answer.outcome is ProbeOutcome.SERVED
        if answer is not None and answer.outcome is ProbeOutcome.ASLEEP:
            self._fell_asleep(now)

    def _fell_asleep(self, now: float) -> None:
        self._wakefulness, self._long_call.has_lived = Wakefulness.ASLEEP, True
        self._start_afresh(now)

    def _start_afresh(self, now: float) -> None:
        self._stall = None
        for engine in self._engines.values():
            engine.quiet_since, engine.starving_since = now, None

    # What to do next

    def decide(self, now: float) -> list[HangAction]:
        actions = self._scrape_if_due(now)
        if self._metrics_are_current(now) and any(e.sample and e.sample.asleep for e in self._engines.values()):
            return actions
        actions += self._probe_if_due(now) + self._check_loop_if_due(now) + self._warn_of_starving(now)
        if self._stall and not self._stall.reported:
            actions += self._follow_probe(self._stall, now) + self._judge(self._stall, now)
            self._stall.waited = self._time_waited(self._stall)
        return actions

    def _time_waited(self, stall: _Stall) -> float:
        if stall.at_engine_since is None or self._wakefulness is Wakefulness.ASLEEP:
            return 0.0
        return max(0.0, self._scrapes.sampled_at - max(stall.at_engine_since, self._host.compiled_at))

    def _scrape_if_due(self, now: float) -> list[HangAction]:
        interval = min(self._timeouts.scrape_interval, 1.0 if self._host.stopped else math.inf)
        just_stopped = self._scrapes.asked_at < self._host.stopped_since
        if self._scrapes.pending or (now - self._scrapes.asked_at < interval and not just_stopped):
            return []
        self._scrapes.pending, self._scrapes.asked_at, self._scrapes.silent_since = True, now, now
        return [ScrapeMetrics()]

    def _metrics_are_current(self, now: float) -> bool:
        scrapes, timeout = self._scrapes, min(self._timeouts.scrape_timeout, 1.0 if self._host.stopped else math.inf)
        return scrapes.has_metrics and not (scrapes.pending and now - scrapes.asked_at > timeout)

    @property
    def _is_in_trouble(self) -> bool:
        """These two concern an engine itself, wherever the probe may be."""
        return bool(self._host.stopped or self._loop.failure)

    def _suspects(self, now: float) -> list[str]:
        """The engines worth a probe, the likeliest first."""
        engines, host, limit = self._engines, self._host, self._timeouts.probe_after
        known_until = self._scrapes.sampled_at if self._metrics_are_current(now) else now
        quiet = {name for name, engine in engines.items() if known_until - engine.quiet_since >= limit}
        if len(engines) == 1 and not host.stopped and self._probes.awaits_canary(now, self._timeouts.scrape_interval):
            return []  # it will do for a probe, if it is answered soon
        all_idle = all(
            name in quiet or not engine.serves_clients(known_until - limit) for name, engine in engines.items()
        )
        suspects = []
        for name, engine in engines.items():
            # With data parallelism, an engine that has no requests while others work is idle, not hung.
            due = name in quiet and (engine.has_requests or all_idle or self._is_in_trouble)
            if due or (host.stopped and engine.probed_at < host.stopped_since and known_until > engine.quiet_since):
                suspects.append(name)
        return sorted(suspects, key=lambda name: (not engines[name].has_requests, engines[name].probed_at))

    def _probe_if_due(self, now: float) -> list[HangAction]:
        stall = self._stall
        if stall and not self._is_in_trouble and not self._engines[stall.engine].has_requests:
            others = (engine for name, engine in self._engines.items() if name != stall.engine)
            if any(engine.serves_clients(stall.began) for engine in others):  # so this one is merely idle
                stall = self._stall = None
        if stall is None:
            if not (suspects := self._suspects(now)):
                return []
            stall = self._stall = _Stall(suspects[0], now, now)
        elif now < stall.retry_at:
            return []
        if stall.state is StallState.TURNED_AWAY:
            stall.enter(StallState.IN_API_SERVER, now)
            stall.path = ProbePath.SENT
        stall.retry_at = self._probes.in_counters_until = math.inf
        self._probes.sent_at = self._engines[stall.engine].probed_at = now
        return [ProbeEngine(stall.engine if len(self._engines) > 1 else None)]

    def _follow_probe(self, stall: _Stall, now: float) -> list[HangAction]:
        """Tell from the signs whether the probe waits in the API server or for the engine."""
        if stall.state is StallState.TURNED_AWAY:
            return []
        no_backlog = time_since(stall.cpu.api_server_idle_since, now) >= self._timeouts.scrape_interval
        if stall.path is ProbePath.PAST_TOKENIZER and no_backlog:
            stall.path = ProbePath.DELIVERED  # for good: what clients send later queues behind it
        has_work = stall.path is ProbePath.PAST_TOKENIZER and self._requests_wait(stall)
        has_arrived = stall.path is ProbePath.DELIVERED or has_work or self._is_in_trouble
        stall.enter(StallState.AT_ENGINE if has_arrived else StallState.IN_API_SERVER, now)
        if stall.state is StallState.AT_ENGINE and self.unseen == _API_SERVER_IS_BUSY:
            self.unseen = None
        if stall.path is ProbePath.SENT and now - self._probes.sent_at >= self._timeouts.scrape_interval:
            stall.path = ProbePath.TOKENIZER_ASKED
            return [CheckTokenizer()]
        return []

    def _check_loop_if_due(self, now: float) -> list[HangAction]:
        stalled = self._stall is not None and now - self._stall.began >= self._timeouts.scrape_interval
        # It asks every data-parallel engine, also one that shows no requests because it froze before it counted them.
        last = [engine.quiet_since for engine in self._engines.values()]
        if self._scrapes.has_metrics and not stalled and max(last) - min(last) < self._timeouts.quiet:
            self._loop.failure = None
        elif self._loop.pending_since is None and now >= self._loop.due:
            self._loop.pending_since = now
            return [CheckLoop(self._timeouts.scrape_timeout)]
        return []

    def _warn_of_starving(self, now: float) -> list[HangAction]:
        for engine in self._engines.values():
            waited = time_since(engine.starving_since, engine.quiet_since)
            if engine.sample and not engine.warned_of_starving and waited >= min(self._timeouts.plain, 60.0):
                engine.warned_of_starving = True
                others = f"{engine.sample.requests:.0f} more made no progress for {duration(waited)}"
                return [Warn(f"only vguard's own requests move: {others}")]
        return []

    def _judge(self, stall: _Stall, now: float) -> list[HangAction]:
        if evidence := self._evidence(stall, now):
            stall.reported = True
            who = f"engine {stall.engine}" if len(self._engines) > 1 else "the engine"
            still = duration(now - self._engines[stall.engine].quiet_since)
            return [ReportHang(f"{who} made no progress for {still}: {evidence}")]
        return self._warn_if_blind(stall, now)

    def _warn_if_blind(self, stall: _Stall, now: float) -> list[HangAction]:
        waited, asleep = now - stall.since, self._wakefulness is Wakefulness.ASLEEP
        if waited < self._timeouts.plain or asleep or stall.state is StallState.TURNED_AWAY:
            return []
        is_swamped = stall.cpu.api_server_is_busy and now - self._scrapes.asked_at >= self._timeouts.plain
        if stall.state is StallState.IN_API_SERVER or is_swamped:
            self.unseen = _API_SERVER_IS_BUSY
            return []
        if self._scrapes.has_metrics or self._loop.failure or self._host.stopped:
            return []
        self.unseen = _NO_METRICS
        if now - self._warned_at < _WARN_AGAIN_AFTER:
            return []
        self._warned_at = now
        fix = "see why /metrics fails" if self._scrapes.failed else "drop --disable-log-stats to tell them apart"
        return [Warn(f"a one-token request has waited for {duration(waited)}, but vLLM is left alone; {fix}")]

    def _evidence(self, stall: _Stall, now: float) -> str | None:
        """What shows that this stall is a hang, if anything has for long enough."""
        timeouts, since, scrapes, host = self._timeouts, stall.at_engine_since, self._scrapes, self._host
        asleep = self._wakefulness is Wakefulness.ASLEEP

        def lasted(start: float | None, end: float, timeout: float) -> bool:
            if since is None or start is None:
                return False
            return end - max(start, since) >= (timeouts.waking if asleep else timeout)

        if host.stopped:
            limit = timeouts.all_stopped if host.stopped.with_all_others else timeouts.stopped
            # It runs from the stop. The probe follows only once the counters have been seen to stand still.
            stopped_for = now - max(host.stopped_since, self._engines[stall.engine].quiet_since)
            if stopped_for >= limit and lasted(host.stopped_since, now, limit / 2):
                return f"{stall.detail}, and {host.stopped.name} is stopped"
        # Up to the last scrape, not up to now: the API server must have been able to pass on an answer.
        if lasted(host.gpus_idle_since, scrapes.ended_at, timeouts.idle_gpus):
            return f"{stall.detail}, and the GPUs are idle"
        if scrapes.has_metrics and lasted(since, scrapes.sampled_at, timeouts.plain):
            return stall.detail
        if scrapes.failed and lasted(now - stall.cpu.engine_still_for, now, timeouts.plain):
            return f"{stall.detail}, /metrics fails, and the engine's processes do nothing"
        failure = self._loop.failure
        if failure and not asleep and failure.last - max(failure.first, stall.began) >= timeouts.plain:
            return failure.how if since is None else f"{stall.detail}, and {failure.how}"
        return None if stall.state is StallState.TURNED_AWAY else self._api_server_evidence(stall, now)

    def _api_server_evidence(self, stall: _Stall, now: float) -> str | None:
        timeouts, asleep = self._timeouts, self._wakefulness is Wakefulness.ASLEEP
        silent = min(time_since(self._scrapes.silent_since, now), now - stall.began)
        gpus_idle = time_since(self._host.gpus_idle_since, now) >= timeouts.idle_gpus
        # A loop that uses the CPU may be taken up by clients' images or templates, so it is given the longest time.
        unoccupied = min(silent, now - stall.cpu.api_server_busy_at)
        limit = timeouts.idle_gpus if gpus_idle else timeouts.plain
        if silent >= timeouts.waking or (unoccupied >= limit and not asleep):
            return "the server answers nothing, not even /health"
        idle = time_since(stall.cpu.api_server_idle_since, now)
        if stall.path is ProbePath.TOKENIZER_ASKED and idle >= timeouts.waking:
            return "the API server does not answer /tokenize, though it uses no CPU"
        return None
