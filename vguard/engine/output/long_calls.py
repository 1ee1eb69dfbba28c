"""Follows in vLLM's output whether a long call, such as writing a profile, is under way.

It also counts the calls that may change the weights, which can come and go between two of vguard's requests.
"""

from collections.abc import Sequence

from vguard.releases.long_work import ANY_CALL, WEIGHT_CALLS, LoggedCall

_OVERLAP = 64  # a marker may be split between two chunks


class LongCalls:
    def __init__(self, calls: Sequence[LoggedCall], has_weight_routes: bool = False) -> None:
        self._calls, self._has_weight_routes = calls, has_weight_routes
        self._tails: dict[int, bytes] = {}
        self._open: frozenset[LoggedCall] = frozenset()
        self._begun = 0  # calls, in all
        self.weight_calls = 0  # rises whenever the log shows any
        self.hides_weight_calls = has_weight_routes  # until it is seen to have an access log

    @property
    def under_way(self) -> int | None:
        """The serial number of the latest call, while any is open."""
        return self._begun if self._open else None

    def read(self, chunk: bytes, stream: int) -> None:
        tail = self._tails.get(stream, b"")
        for call in self._calls:
            began = _last_new(call.begins, tail, chunk)
            ended = max(_last_new(marker, tail, chunk) for marker in call.ends)
            if began > ended:
                self._begun += 1
                self._open |= {call}
            elif ended > began:
                self._open -= {call}
        if self._has_weight_routes:
            self.weight_calls += any(_last_new(marker, tail, chunk) >= 0 for marker in WEIGHT_CALLS)
            self.hides_weight_calls &= _last_new(ANY_CALL, tail, chunk) < 0
        self._tails[stream] = (tail + chunk[-_OVERLAP:])[-_OVERLAP:]


def _last_new(marker: bytes, tail: bytes, chunk: bytes) -> int:
    """Where the marker last stands, leaving out one that lies wholly in the tail; -1 if nowhere."""
    return (tail + chunk).rfind(marker, max(0, len(tail) - len(marker) + 1))
