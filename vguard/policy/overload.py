"""Whether vLLM has more work than it can do, and which setting holds it back. Slow is not dead: this only warns."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from vguard.core.gpu import Gpu
from vguard.core.launch import Launch
from vguard.core.samples import EngineSample, Scrape
from vguard.core.text import duration
from vguard.releases.defaults import default_batch, utilization

PERIOD = 30.0
PERIODS = 5  # so many strained ones in a row begin the warning, and so many calm ones end it
_FORGOTTEN_AFTER = 150.0  # an engine whose metrics have not been read
_MOSTLY = 0.8  # of a period's readings
_CACHE_FULL = 0.85  # the next request needs room too
_HIGHEST_UTILIZATION = 0.95
_CACHE_SIZES = ("--num-gpu-blocks-override", "--kv-cache-memory-bytes", "VLLM_CPU_KVCACHE_SPACE")


@dataclass(frozen=True)
class _Strain:
    """The peaks of one engine in one period."""

    running: float
    waiting: float
    cache_used: float | None
    preemptions: float  # in the period
    seconds: float


def _has_queue(sample: EngineSample) -> bool:
    """One may be vguard's own request, and a few beside many that run wait only for the next step."""
    return sample.waiting - sample.deferred > max(1.0, (sample.requests - sample.waiting) / 10)


def _strain(readings: Sequence[EngineSample], seconds: float) -> _Strain | None:
    """None for a calm period, and for an engine that stands still: that one sleeps or hangs."""
    preemptions = max(0.0, readings[-1].preemptions - readings[0].preemptions)
    queued = sum(map(_has_queue, readings[1:])) >= _MOSTLY * len(readings[1:])
    if not (preemptions or queued) or all(old.progress == new.progress for old, new in pairwise(readings)):
        return None
    return _Strain(
        running=max(one.requests - one.waiting for one in readings[1:]),
        waiting=max(one.waiting for one in readings[1:]),
        cache_used=max((one.cache_used for one in readings[1:] if one.cache_used is not None), default=None),
        preemptions=preemptions,
        seconds=seconds,
    )


@dataclass
class _EngineLoad:
    began: float  # the present period
    read_at: float
    readings: list[EngineSample]  # the first is the last of the period before
    periods: deque[_Strain | None] = field(default_factory=lambda: deque(maxlen=PERIODS))
    overload: _Strain | None = None  # its last strained period, for as long as the engine counts as overloaded

    def add(self, at: float, sample: EngineSample) -> None:
        self.read_at = at
        self.readings.append(sample)
        if at - self.began < PERIOD:
            return
        self.periods.append(last := _strain(self.readings, at - self.began))
        self.began, self.readings = at, [sample]
        if not any(self.periods):
            self.overload = None
        elif last and (self.overload or (len(self.periods) == PERIODS and all(self.periods))):
            self.overload = last


class OverloadJudge:
    """Judges each engine apart, since a balancer may fill one and leave another idle."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._engines: dict[tuple[int, str], _EngineLoad] = {}

    def warning(self, now: float, scrapes: Mapping[int, Scrape], gpus: Sequence[Gpu]) -> str | None:
        """`scrapes` has the last reading of each port."""
        for port, scrape in scrapes.items():
            for name, sample in scrape.engines.items():
                engine = self._engines.setdefault((port, name), _EngineLoad(scrape.at, scrape.at, [sample]))
                if scrape.at > engine.read_at:
                    engine.add(scrape.at, sample)
        self._engines = {key: one for key, one in self._engines.items() if now - one.read_at < _FORGOTTEN_AFTER}
        overloads = [engine.overload for engine in self._engines.values() if engine.overload]
        if not overloads:
            return None
        worst = max(overloads, key=lambda strain: (strain.preemptions, strain.waiting))
        which = f"on {len(overloads)} of {len(self._engines)} engines, " if len(self._engines) > 1 else ""
        return f"{which}{_figures(worst)}. {self._advice(worst, gpus)}"

    def _advice(self, strain: _Strain, gpus: Sequence[Gpu]) -> str:
        launch = self._launch
        tokens, sequences = default_batch(launch, gpus)
        if strain.preemptions or (strain.cache_used or 0) >= _CACHE_FULL:
            fewer = ". A lower --max-num-seqs makes requests wait in place of redoing their work"
            return f"The KV cache is the limit: {self._more_cache()}{fewer if strain.preemptions else ''}"
        if strain.running >= sequences:
            return f"The KV cache has room: {self._raise('--max-num-seqs', sequences)}"
        if launch.switch("--enable-lora"):
            adapters = self._raise("--max-loras", launch.integer("--max-loras") or 1)
            return f"If the requests name many adapters, {adapters}"
        return f"Prompts fill each step: {self._raise('--max-num-batched-tokens', tokens)}"

    def _more_cache(self) -> str:
        for name in _CACHE_SIZES:
            if (value := self._launch.get(name)) is not None:
                return self._raise(name, value)
        if (share := utilization(self._launch)) < _HIGHEST_UTILIZATION:
            return self._raise("--gpu-memory-utilization", share)
        return "add GPUs or a replica"

    def _raise(self, name: str, value: object) -> str:
        if any(change.name == name for change in self._launch.changes):
            return f"add a replica, or see in `vguard status` why vguard has set {name} to {value}"
        return f"raise {name} from {value}, or add a replica"


def _figures(strain: _Strain) -> str:
    text = f"up to {strain.waiting:.0f} requests wait while {strain.running:.0f} run"
    if strain.cache_used is not None:
        text += f", the KV cache is {strain.cache_used:.0%} full"
    if strain.preemptions:
        verb = "was" if strain.preemptions == 1 else "were"
        text += f", and {strain.preemptions:.0f} {verb} preempted in {duration(strain.seconds)}"
    return text
