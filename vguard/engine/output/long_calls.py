"""Follows in vLLM's output whether a long call, such as writing a profile, is under way."""

from collections.abc import Sequence

from vguard.releases.long_work import LoggedCall

_OVERLAP = 64  # a marker may be split between two chunks


class LongCalls:
    def __init__(self, calls: Sequence[LoggedCall]) -> None:
        self._calls = calls
        self._tails: dict[int, bytes] = {}
        self._open: frozenset[LoggedCall] = frozenset()
        self.begun = 0  # calls, in all

    @property
    def under_way(self) -> int | None:
        """The serial number of the latest call, while any is open."""
        return self.begun if self._open else None

    def read(self, chunk: bytes, stream: int) -> None:
        tail = self._tails.get(stream, b"")
        for call in self._calls:
            began = _last_new(call.begins, tail, chunk)
            ended = max(_last_new(marker, tail, chunk) for marker in call.ends)
            if began > ended:
                self.begun += 1
                self._open |= {call}
            elif ended > began:
                self._open -= {call}
        self._tails[stream] = (tail + chunk[-_OVERLAP:])[-_OVERLAP:]


def _last_new(marker: bytes, tail: bytes, chunk: bytes) -> int:
    """Where the marker last stands, leaving out one that lies wholly in the tail; -1 if nowhere."""
    return (tail + chunk).rfind(marker, max(0, len(tail) - len(marker) + 1))
