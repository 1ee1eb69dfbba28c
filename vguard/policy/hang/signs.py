"""What the hang judge remembers of each source: `/metrics`, the host, `/health_generate` and its own probes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vguard.core.gpu import Gpu
from vguard.core.samples import CANARY_TOKENS, CanaryTrip, CpuUse, EngineSample, StoppedProcess

NEVER = -math.inf

# A GPU that holds less than this is not the one that runs the model, so its idleness says nothing.
_LEAST_MODEL_BYTES = 256 * 2**20
# Shares of one core. Tokenizing takes all that it can get; an engine that runs any steps at all needs more than 1%.
_BUSY_API_SERVER = 0.25
_STILL_ENGINE = 0.01
_CPU_TIME_ERROR = 0.03  # seconds: the kernel counts in ticks
_LONGEST_CANARY_PROMPT = 16  # tokens
_COUNTED_WITHIN = 0.5  # seconds from a canary's answer until the counters show all its tokens
_LONGEST_CALL = 3600.0  # it may hang too, or its end may not be logged


def time_since(start: float | None, now: float) -> float:
    """Less than any limit if it has not started."""
    return NEVER if start is None else now - start


def gpus_are_idle(gpus: Sequence[Gpu]) -> bool:
    holds_model = any(gpu.used is None or gpu.used >= _LEAST_MODEL_BYTES for gpu in gpus)
    return holds_model and all(gpu.utilization == 0 for gpu in gpus)


@dataclass
class EngineProgress:
    """Of one data-parallel engine, or of the only one."""

    quiet_since: float  # its last progress, on any request
    worked_at: float  # its last progress on a client's request
    sample: EngineSample | None = None
    probed_at: float = NEVER
    starving_since: float | None = None  # it has had clients' requests, and has not worked on them
    warned_of_starving: bool = False

    @property
    def has_requests(self) -> bool:
        return self.sample is not None and self.sample.requests > 0

    def serves_clients(self, since: float) -> bool:
        """Whether it has made progress after that time on more than a canary."""
        return self.worked_at > since or (self.quiet_since > since and self.has_requests)


@dataclass
class Scrapes:
    """The reading of `/metrics`. One request is under way at most."""

    pending: bool = False
    asked_at: float = NEVER  # the latest request
    silent_since: float | None = None  # the server has answered neither that request nor `/health`
    ended_at: float = NEVER  # the latest request that has ended, in any way
    sampled_at: float = NEVER  # the latest request that brought engine metrics
    has_metrics: bool = False  # the latest answer did
    failed: bool = False  # the latest answer was an error, as opposed to a page without engine metrics


@dataclass
class HostSigns:
    stopped: StoppedProcess | None = None
    stopped_since: float = NEVER
    compiled_at: float = NEVER
    gpus_idle_since: float | None = None

    def update(self, now: float, stopped: StoppedProcess | None, gpus_idle: bool, compiling: bool) -> None:
        # The processes of a paused server are continued one by one.
        if stopped and (self.stopped is None or (self.stopped.with_all_others and not stopped.with_all_others)):
            self.stopped_since = now
        self.stopped = stopped
        if compiling:
            self.compiled_at = now
        if compiling or not gpus_idle:
            self.gpus_idle_since = None
        elif self.gpus_idle_since is None:
            self.gpus_idle_since = now


@dataclass
class CpuSigns:
    """Measured only while a probe waits."""

    api_server_idle_since: float | None = None  # None while it is busy, or has not been measured
    api_server_busy_at: float = NEVER
    engine_still_for: float = 0.0
    _engine_used: float = 0.0  # in that time

    @property
    def api_server_is_busy(self) -> bool:
        return self.api_server_idle_since is None and self.api_server_busy_at > NEVER

    def update(self, now: float, use: CpuUse) -> None:
        if use.api_server > _BUSY_API_SERVER * use.over:
            self.api_server_idle_since, self.api_server_busy_at = None, now
        elif self.api_server_idle_since is None:
            self.api_server_idle_since = now
        self.engine_still_for += use.over
        self._engine_used += math.inf if use.engine is None else use.engine
        if self._engine_used > _STILL_ENGINE * self.engine_still_for + _CPU_TIME_ERROR:
            self.engine_still_for = self._engine_used = 0.0


@dataclass
class LongCallSigns:
    """What the log shows of the operator's calls. A client's text can imitate them."""

    number: int = 0
    began: float = NEVER  # the first call since the engine last showed life
    has_lived: bool = True  # since `began`

    def excuses(self, now: float, number: int) -> bool:
        if number != self.number and self.has_lived:
            self.began, self.has_lived = now, False
        self.number = number
        return now - self.began < _LONGEST_CALL


class LoopFailure(NamedTuple):
    """Checks of the engine's loop that failed, one after the other."""

    first: float
    last: float
    how: str


@dataclass
class LoopChecks:
    """The asking of `/health_generate`. One request is under way at most."""

    due: float
    pending_since: float | None = None
    failure: LoopFailure | None = None


class OwnWork(NamedTuple):
    """How many of vguard's own requests a reading of the counters may show."""

    probes: int
    canaries: int

    def explains(self, last: EngineSample, sample: EngineSample) -> bool:
        """Whether all that changed between the two may be their work."""
        if sample.generated - last.generated > self.probes + CANARY_TOKENS * self.canaries:
            return False
        fits = sample.prompt - last.prompt <= _LONGEST_CANARY_PROMPT * self.canaries
        return bool(self.probes or (self.canaries and fits))


@dataclass
class OwnProbes:
    """vguard's probes and canaries. They move the counters too, which must not pass for a client's work."""

    sent_at: float = NEVER
    in_counters_until: float = NEVER  # a scrape that began after this shows none of their work
    any_served: bool = False
    canaries: Sequence[CanaryTrip] = ()
    canary_served_at: float = NEVER

    def canaries_in_flight(self, now: float, longest: float) -> int:
        """One that has taken longer stands in a queue, and is not what moves the counters."""
        return sum(trip.ended_at is None and now - trip.sent_at < longest for trip in self.canaries)

    def awaits_canary(self, now: float, longest: float) -> bool:
        """Whether one is on its way that follows a served one. A run of failing canaries must not put probes off."""
        return len(self.canaries) > 1 and self.canaries[-2].was_served and self.canaries_in_flight(now, longest) > 0

    def work_since(self, previous: float, now: float, scrape_interval: float) -> OwnWork:
        ended = sum(trip.ended_at is not None and trip.ended_at >= previous - _COUNTED_WITHIN for trip in self.canaries)
        return OwnWork(previous <= self.in_counters_until, ended + self.canaries_in_flight(now, 2 * scrape_interval))
