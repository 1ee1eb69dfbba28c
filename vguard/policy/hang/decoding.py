"""Decides whether an engine hangs in decoding, although it goes on with prefills and so moves its counters.

A server whose clients want embeddings, a KV cache or one token decodes nothing either. So the counters only raise the
question, and a request of vguard's that needs decoding settles it. That request proves nothing while it may be waiting
behind a long prefill, or in a queue that moves.
"""

from dataclasses import dataclass

from vguard.core.samples import EngineSample
from vguard.core.text import duration
from vguard.policy.hang.timeouts import HangTimeouts

_LEAST_PREFILLS = 3  # readings of the counters that show a prefill's end


@dataclass(frozen=True)
class ProbeDecoding:
    """Drop any earlier such probe and ask for several tokens. Call `stream_opened` if it opens, then `start_afresh`."""


@dataclass(frozen=True)
class ReportDecodeStall:
    """Given once for each stall."""

    reason: str


class DecodingJudge:
    """Of one engine."""

    def __init__(self, timeouts: HangTimeouts, now: float) -> None:
        self._timeouts = timeouts
        self._last: EngineSample | None = None
        self.start_afresh(now)

    def start_afresh(self, now: float) -> None:
        """The engine has decoded, the probe has ended in any way, or the engine is excused."""
        self.is_hung = False
        self._quiet_since = now
        self._is_asked = False
        self._waits_since: float | None = None  # the probe, at the engine and with no sign of a queue that moves
        self._prefills = 0  # in that time

    def stream_opened(self, now: float) -> None:
        if self._is_asked:
            self._waits_since = now

    def scraped(self, now: float, sample: EngineSample) -> ProbeDecoding | ReportDecodeStall | None:
        last, self._last = self._last, sample
        if last is None or sample.asleep or _has_decoded(last, sample):
            self.start_afresh(now)
        elif self._waits_since is not None:
            return self._follow_probe(now, self._waits_since, last, sample)
        elif not self._is_asked and sample.prompt > last.prompt and now - self._quiet_since >= self._timeouts.quiet:
            self._is_asked = True
            return ProbeDecoding()
        return None

    def _follow_probe(
        self, now: float, since: float, last: EngineSample, sample: EngineSample
    ) -> ReportDecodeStall | None:
        queue_moves = sample.finished > last.finished and (sample.waiting or last.waiting)
        if queue_moves or not sample.requests:  # without requests, the probe went to another engine
            self._waits_since, self._prefills = now, 0
            return None
        self._prefills += _has_prefilled(last, sample)
        if self.is_hung or self._prefills < _LEAST_PREFILLS or now - since < self._timeouts.plain:
            return None
        self.is_hung = True
        still = duration(now - self._quiet_since)
        return ReportDecodeStall(f"decoded nothing for {still}, not even for vguard's request, while prefills went on")


def _has_decoded(last: EngineSample, sample: EngineSample) -> bool:
    """A prefill gives a request its first token, which vLLM counts as generated too."""
    return sample.generated - last.generated > (sample.first_tokens or 0) - (last.first_tokens or 0)


def _has_prefilled(last: EngineSample, sample: EngineSample) -> bool:
    """The V0 engine counts prompt tokens for each chunk of one long prefill, behind which the probe may be waiting."""
    if sample.waiting and sample.first_tokens is not None:
        return sample.first_tokens != last.first_tokens
    return sample.prompt > last.prompt
