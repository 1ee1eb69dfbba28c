"""What vLLM's own counters say of its output. A single client can move them, so they warn and prove nothing."""

import math

from vguard.core.samples import CANARY_TOKENS, EngineSample

_CORRUPTED_QUIET_FOR = 600.0
# Draft tokens: enough that chance plays no part.
_WINDOW = 500
_LEAST_PAST = 2000
_LEAST_USUAL_RATE = 0.1
_OWN_TOKENS = 2 * CANARY_TOKENS  # so few between two readings may all be for vguard's requests
# Shares of the usual rate. Another workload may well take it to a third.
_COLLAPSED, _RECOVERED = 0.1, 0.25


class CorruptedRequestsJudge:
    """Follows one engine's count of requests with NaN logits."""

    def __init__(self) -> None:
        self.warning: str | None = None
        self._count = 0.0
        self._rose_at = -math.inf

    def saw(self, now: float, sample: EngineSample) -> bool:
        """Returns whether there is news that the canary should look into."""
        rose, self._count = sample.corrupted > self._count, sample.corrupted
        if rose:
            self._rose_at = now
            self.warning = (
                f"vLLM's count of requests with NaN logits has risen to {self._count:.0f}. "
                "If only some requests get them, try another --dtype or --kv-cache-dtype"
            )
        elif now - self._rose_at >= _CORRUPTED_QUIET_FOR:
            self.warning = None
        return rose


class AcceptanceJudge:
    """Compares the share of draft tokens that one engine accepts with its own past.

    The canary is left out, or it would be all that an idle engine is judged by.
    """

    def __init__(self) -> None:
        self.warning: str | None = None
        self._last: EngineSample | None = None
        self._window = (0.0, 0.0)  # drafted and accepted
        self._drafted = self._accepted = 0.0  # in the past, leaving out any collapse

    def saw(self, now: float, sample: EngineSample) -> bool:
        """Returns whether there is news that the canary should look into."""
        last, self._last = self._last, sample
        if last is None or sample.drafted < last.drafted or sample.accepted < last.accepted:
            return False
        if 0 < sample.generated - last.generated <= _OWN_TOKENS:
            return False
        drafted = self._window[0] + sample.drafted - last.drafted
        accepted = self._window[1] + sample.accepted - last.accepted
        self._window = drafted, accepted
        if drafted < _WINDOW:
            return False
        self._window, had_warned = (0.0, 0.0), self.warning is not None
        usual = self._accepted / self._drafted if self._drafted >= _LEAST_PAST else 0.0
        if usual >= _LEAST_USUAL_RATE and accepted / drafted < usual * (_RECOVERED if had_warned else _COLLAPSED):
            self.warning = (
                f"speculative decoding accepts {accepted / drafted:.0%} of its draft tokens, against {usual:.0%} "
                "earlier. Unless the workload has changed, `vguard restart` may cure it"
            )
            return not had_warned
        self.warning, self._drafted, self._accepted = None, self._drafted + drafted, self._accepted + accepted
        return False
