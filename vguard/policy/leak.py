"""Whether the host memory of one start keeps growing, and how long it will last.

A cache that fills looks like a leak for as long as it fills. So growth counts only once it has taken a quarter of the
room that there was, and only while it goes on. Each period is judged by its lowest reading, which no burst raises.
"""

from collections import deque
from dataclasses import replace
from itertools import pairwise, takewhile
from statistics import median

from vguard.core.failure import Leak
from vguard.core.samples import MemoryUse
from vguard.core.text import duration, size

PERIOD = 60.0
# In periods. A slow leak is lost in the noise of a minute, and one that comes with requests pauses for the night.
_SCALES = (1, 4, 16, 64, 256, 1024, 4096)
_REMEMBERED = 32
_STEPS = 5
_SMALLEST = 128 * 2**20
_BEGINS_AT, _LASTS_TO = 3, 6  # the room, as a multiple of the growth so far
# It is over after this many periods without growth, or after a quarter of the time that it went on, if that is longer.
_OVER_AFTER = 10


def _calmest(readings: list[MemoryUse]) -> MemoryUse:
    return MemoryUse(
        held=min(one.held for one in readings),
        room=max(one.room for one in readings),
        requests=min(one.requests for one in readings),
    )


class _Scale:
    """The lowest readings of spans that are `periods` long."""

    def __init__(self, periods: int) -> None:
        self._periods, self._count = periods, 0
        self._open: MemoryUse | None = None
        self._floors: deque[MemoryUse] = deque(maxlen=_REMEMBERED)

    def add(self, floor: MemoryUse) -> None:
        self._open, self._count = _calmest([self._open or floor, floor]), self._count + 1
        if self._count == self._periods:
            self._floors.append(self._open)
            self._open, self._count = None, 0

    def growth(self, latest: MemoryUse) -> Leak | None:
        spans = [*pairwise(self._floors)][::-1]  # the newest first
        steps = list(takewhile(lambda step: step > 0, (new.held - old.held for old, new in spans)))
        if len(steps) < _STEPS or all(new.requests > old.requests for old, new in spans[:_STEPS]):
            return None  # a queue that grows holds the inputs of its requests
        # A median, so that one jump is no growth. Growth that has slowed down counts at its present pace.
        step = min(median(steps), median(steps[:3]))
        expected = step / self._periods * (self._periods - 1 + self._count)  # since the last full span began
        if latest.held - self._floors[-1].held < expected / 2:
            return None
        seconds = self._periods * PERIOD
        return Leak(step * len(steps), seconds * len(steps), latest.room, latest.room / step * seconds)


class LeakJudge:
    def __init__(self) -> None:
        self.leak: Leak | None = None
        self._scales = [_Scale(periods) for periods in _SCALES]
        self._readings: list[MemoryUse] = []
        self._began = 0.0
        self._periods_left = 0.0  # until the leak counts as over

    def saw(self, now: float, use: MemoryUse) -> None:
        if self._readings and now - self._began >= PERIOD:
            self._judge(_calmest(self._readings))
            self._readings = []
        if not self._readings:
            self._began = now - (now - self._began) % PERIOD
        self._readings.append(use)

    def _judge(self, floor: MemoryUse) -> None:
        for scale in self._scales:
            scale.add(floor)
        least = max(_SMALLEST, floor.room / (_LASTS_TO if self.leak else _BEGINS_AT))
        found = [leak for scale in self._scales if (leak := scale.growth(floor)) and leak.grown >= least]
        self._periods_left -= 1
        if found:  # the shortest scale knows the present pace best
            self.leak = replace(max(found, key=lambda leak: leak.grown), seconds_left=found[0].seconds_left)
            self._periods_left = max(self._periods_left, _OVER_AFTER, self.leak.seconds / PERIOD / 4)
        elif self._periods_left <= 0:
            self.leak = None

    @property
    def warning(self) -> str | None:
        if (leak := self.leak) is None:
            return None
        return (
            f"vLLM's host memory has grown steadily by {size(leak.grown)} in {duration(leak.seconds)}. At this pace "
            f"the {size(leak.room)} that are left last {duration(leak.seconds_left)}. "
            "Run `vguard restart` at a quiet time before then, or raise the memory limit"
        )
