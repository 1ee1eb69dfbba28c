"""Which changes in the GPUs of a serving engine are worth a warning. It has no clock and does no I/O.

A nearly full GPU is the healthy state, so memory is judged only against what the same engine used before.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from vguard.core.gpu import Gpu, Xid
from vguard.core.samples import GpuReading
from vguard.core.text import duration, size

_NEIGHBOUR_BYTES = 256 * 2**20
_CREEP_BYTES, _CREEP_SHARE = 512 * 2**20, 0.01
# The allocator's cache grows in a few steps as the first large batches arrive; a leak goes on.
_CREEP_STEPS, _STEP_BYTES = 4, 16 * 2**20
# An extensible KV cache fills the GPU but for room that large batches are meant to take. vLLM keeps the last 512 MiB
# from torch's allocator, so only the use of half of those is news.
_FILLED, _LAST_RESERVE = 0.75, 256 * 2**20
_HOT, _HOT_MARGIN, _COOLED_BY = 88, 2, 8
_REPEAT_AFTER = 600.0


@dataclass
class _Growth:
    """Of the memory that no neighbour is known to hold, since vLLM began to serve or since the last warning."""

    began: float
    first: int
    most: int
    steps: int = 0


@dataclass
class _GpuHistory:
    ecc_errors: int | None = None
    owners: set[int] | None = None  # the pids that were there when vLLM began to serve
    neighbours: int | None = None  # their bytes at first, or at the last warning
    growth: _Growth | None = None
    hot: bool = False
    fault: str | None = None
    caution: str | None = None


class GpuWarnings:
    def __init__(self, *, extensible_cache: bool = False) -> None:
        self._extensible_cache = extensible_cache
        self._seen: dict[tuple[int, str], _GpuHistory] = {}
        self._said_at: dict[object, float] = {}

    def of_xids(self, now: float, xids: Sequence[Xid]) -> list[str]:
        return [
            f"GPU {xid.gpu} reported Xid {xid.code}{', a hardware fault' if xid.is_hardware else ''}; "
            "the kernel log has the details"
            for xid in xids
            if self._is_due(xid, now)
        ]

    def of_readings(self, now: float, readings: Sequence[GpuReading], tree: Collection[int]) -> list[str]:
        """`tree` holds the pids of vLLM's processes."""
        lines = []
        for reading in readings:
            gpu = reading.gpu
            seen = self._seen.setdefault((gpu.index, gpu.uuid), _GpuHistory())
            found = (*self._health(now, reading, seen), *self._memory(now, gpu, seen, tree))
            lines += [f"GPU {gpu.index} {text}" for text in found]
        return lines

    def _is_due(self, key: object, now: float) -> bool:
        if key in self._said_at and now - self._said_at[key] < _REPEAT_AFTER:
            return False
        self._said_at[key] = now
        return True

    def _health(self, now: float, reading: GpuReading, seen: _GpuHistory) -> Iterator[str]:
        gpu = reading.gpu
        if gpu.fault and gpu.fault != seen.fault and self._is_due((gpu.index, gpu.fault), now):
            yield f"cannot be used: {gpu.fault}"
        if reading.caution and reading.caution != seen.caution:
            yield reading.caution
        seen.fault, seen.caution = gpu.fault, reading.caution or seen.caution

        if seen.ecc_errors is None or gpu.ecc_errors is None or gpu.ecc_errors <= seen.ecc_errors:
            seen.ecc_errors = seen.ecc_errors if gpu.ecc_errors is None else gpu.ecc_errors
        elif self._is_due((gpu.index, "ecc"), now):
            yield f"has new uncorrected memory (ECC) errors: {seen.ecc_errors} -> {gpu.ecc_errors}"
            seen.ecc_errors = gpu.ecc_errors

        hot = reading.slows_at - _HOT_MARGIN if reading.slows_at else _HOT
        if gpu.temperature is not None and gpu.temperature >= hot and not seen.hot:
            seen.hot = True
            limit = f", and slows itself down at {reading.slows_at} C" if reading.slows_at else ""
            yield f"is hot: its temperature is {gpu.temperature} C{limit}; check the cooling"
        elif gpu.temperature is not None and gpu.temperature <= hot - _COOLED_BY:
            seen.hot = False

    def _memory(self, now: float, gpu: Gpu, seen: _GpuHistory, tree: Collection[int]) -> Iterator[str]:
        if gpu.used is None or gpu.total is None or gpu.free is None:
            return
        pids = {process.pid for process in gpu.processes}
        if seen.owners is None:
            seen.owners = pids
        # Where NVML gives the host's pids, none is in the tree, and vLLM is whatever was there at first.
        known = pids.intersection(tree)
        others = [process for process in gpu.processes if process.pid not in (known or seen.owners)]
        foreign = sum(process.used or 0 for process in others)
        neighbours = max(0, foreign - gpu.preloaded)
        if seen.neighbours is None or neighbours < _NEIGHBOUR_BYTES:
            seen.neighbours = neighbours if neighbours >= _NEIGHBOUR_BYTES else 0
        elif neighbours >= seen.neighbours + max(_NEIGHBOUR_BYTES, seen.neighbours // 4):
            seen.neighbours = neighbours
            # A job that comes and goes is mentioned now and then; one that doubles, at once.
            if self._is_due((gpu.index, "neighbour", neighbours.bit_length()), now):
                largest = max(others, key=lambda process: process.used or 0)
                yield (
                    f"has a neighbour: other processes hold {size(neighbours)} of its memory (the largest is pid "
                    f"{largest.pid}), which leaves {size(gpu.free)}; vLLM may run out"
                )

        used = gpu.used - foreign
        growth = seen.growth = seen.growth or _Growth(now, used, used)
        if used >= growth.most + _STEP_BYTES:
            growth.most, growth.steps, grown = used, growth.steps + 1, used - growth.first
            # One jump is worth a word too, if it took most of the room that there was.
            notable = growth.steps >= _CREEP_STEPS or grown > gpu.free
            if self._extensible_cache and growth.first >= _FILLED * gpu.total:
                notable = gpu.free < _LAST_RESERVE
            if notable and grown >= max(_CREEP_BYTES, gpu.total * _CREEP_SHARE):
                seen.growth = _Growth(now, used, used)
                yield (
                    f"has {size(gpu.free)} of memory left: its use has crept up by {size(grown)} in "
                    f"{duration(now - growth.began)}, by vLLM or by a neighbour that NVML does not list"
                )
