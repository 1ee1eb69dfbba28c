"""How busy vLLM is, from the readings of its metrics."""

from collections import deque
from collections.abc import Callable, Mapping

from vguard.core.samples import EngineSample, Scrape
from vguard.core.status import Load

RATE_OVER = 15.0
STALE_AFTER = 30.0


def growth(before: Scrape, after: Scrape, counter: Callable[[EngineSample], float]) -> float:
    """Of a counter, over the engines that both readings show."""
    shared = before.engines.keys() & after.engines.keys()
    return sum(max(0.0, counter(after.engines[name]) - counter(before.engines[name])) for name in shared)


class LoadMeter:
    def __init__(self) -> None:
        self._recent: dict[int, deque[Scrape]] = {}

    def measure(self, now: float, scrapes: Mapping[int, Scrape]) -> Load | None:
        """`scrapes` has the last reading of each port. None unless each port has given figures of late."""
        for port, scrape in scrapes.items():
            recent = self._recent.setdefault(port, deque())
            if scrape.engines and not (recent and recent[-1].at >= scrape.at):
                recent.append(scrape)
            while len(recent) > 2 and recent[-1].at - recent[1].at >= RATE_OVER:
                recent.popleft()
        ports = self._recent.values()
        if not ports or any(not recent or now - recent[-1].at > STALE_AFTER for recent in ports):
            return None
        engines = [sample for recent in ports for sample in recent[-1].engines.values()]
        caches = [round(sample.cache_used, 3) for sample in engines if sample.cache_used is not None]
        return Load(
            running=round(sum(sample.requests - sample.waiting for sample in engines)),
            waiting=round(sum(sample.waiting for sample in engines)),
            kv_cache_used=max(caches, default=None),
            preemptions=round(sum(sample.preemptions for sample in engines)),
            tokens_per_second=self._rate(lambda sample: sample.generated),
            prompt_tokens_per_second=self._rate(lambda sample: sample.prompt),
        )

    def _rate(self, counter: Callable[[EngineSample], float]) -> float | None:
        spans = [(recent[0], recent[-1]) for recent in self._recent.values()]
        if any(first is last for first, last in spans):
            return None
        return round(sum(growth(first, last, counter) / (last.at - first.at) for first, last in spans), 1)
