"""Decides when an engine has outlived something that the log reported: an error, a death or a Ctrl-C."""

from collections import Counter

_MAX_SOURCES = 1024  # bounds the memory; that many signs count as proof too


class SignsOfLife:
    """Counts the reports that the engine made tokens, by source: one engine's throughput lines.

    A throughput line averages the last ten seconds, so the first report from each source may describe work that was
    done before the event. The second report from the same source cannot.
    """

    def __init__(self) -> None:
        self._reports: Counter[str] = Counter()

    def add(self, source: str) -> None:
        if len(self._reports) < _MAX_SOURCES:
            self._reports[source] += 1

    def prove_life(self, source: str) -> bool:
        return self._reports[source] >= 2 or len(self._reports) >= _MAX_SOURCES
