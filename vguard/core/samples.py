"""What one probe or one reading shows of a running vLLM. Watchers take these, and the judges weigh them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from vguard.core.gpu import Gpu

ProcessKey = tuple[int, float]  # pid and start time
CANARY_TOKENS = 8


class Health(Enum):
    """The answer to `/health`. The value completes "vLLM ..."."""

    WELL = "answers"
    FAILING = "reports a dead engine"
    REFUSED = "refuses connections"
    UNCLEAR = "gives no clear answer"  # slow, busy or scaling: no sign of death


class ProbeOutcome(Enum):
    SERVED = "served"
    ASLEEP = "asleep"  # or paused, or scaling: it does no work on purpose
    REFUSED = "refused"  # it never reached the engine
    UNAVAILABLE = "unavailable"  # 503: the queue is full, for a good reason or a bad one
    FAILED = "failed"


@dataclass(frozen=True)
class ModelOutput:
    """What the model answered to the canary."""

    text: str | None  # None for a pooling model
    values: tuple[float, ...] = ()  # its embedding or scores, or the text's log-probabilities if they were asked for


@dataclass
class CanaryTrip:
    """One canary, from the time when it was sent."""

    sent_at: float
    ended_at: float | None = None
    was_served: bool = False


@dataclass(frozen=True)
class ProbeAnswer:
    """What came of a request that vguard sent to the engine."""

    outcome: ProbeOutcome
    detail: str = ""  # never quotes the server, since it reaches the status file
    output: ModelOutput | None = None


@dataclass(frozen=True)
class EngineSample:
    """One engine's counters, from `/metrics`."""

    progress: tuple[float, ...]  # any change in these is progress
    generated: float = 0.0
    requests: float = 0.0  # running and waiting
    asleep: bool = False
    prompt: float = 0.0  # tokens
    waiting: float = 0.0
    deferred: float = 0.0  # of those waiting: not for room, but for an adapter, a grammar or a KV transfer
    cache_used: float | None = None  # from 0 to 1
    preemptions: float = 0.0
    first_tokens: float | None = None  # prefills that have ended
    finished: float = 0.0  # requests that ran to their end
    corrupted: float = 0.0  # requests with NaN logits
    drafted: float = 0.0  # tokens, by speculative decoding
    accepted: float = 0.0  # of those


@dataclass(frozen=True)
class Scrape:
    """One reading of a server's `/metrics`."""

    at: float
    engines: Mapping[str, EngineSample]  # empty if it failed, or if the server has no engine metrics


@dataclass(frozen=True)
class StoppedProcess:
    """One of vLLM's processes that a signal has stopped."""

    name: str
    with_all_others: bool = False


@dataclass(frozen=True)
class CpuUse:
    """Seconds of CPU time that vLLM's processes used between two looks."""

    over: float  # the seconds between the looks
    api_server: float
    engine: float | None  # with its workers; None if some of them are out of sight


@dataclass(frozen=True)
class ProcessIo:
    """Bytes since the process began."""

    read: int = 0  # by read calls, or by page faults on a mapped file
    written: int = 0  # its log included
    resident: int = 0  # the only trace of weights that stream from a socket into memory


@dataclass(frozen=True)
class MemoryUse:
    """Of the host's memory, in bytes and without the page cache."""

    held: int  # by the processes of one start
    room: int  # until the cgroup's limit, or until the host has none left
    requests: int = 0  # running and waiting at the time


@dataclass(frozen=True)
class GpuReading:
    gpu: Gpu
    slows_at: int | None = None  # the temperature at which it throttles itself
    caution: str | None = None  # damage that it can go on working with; completes "GPU 0 ..."


@dataclass(frozen=True)
class RankLink:
    """An established connection from the engine's processes to a process that is not one of them."""

    local_port: int
    host: str
    port: int
    pid: int = 0  # the oldest of those that hold it
