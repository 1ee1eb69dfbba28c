"""The parts of what the log says about one start. `StartLog` decides which line changes which part."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from vguard.core.failure import Evidence, LoggedFigures, Phase
from vguard.diagnosis import markers
from vguard.diagnosis.errors import LoggedError
from vguard.diagnosis.lines import LogLine
from vguard.diagnosis.signs_of_life import SignsOfLife

_MAX_ERRORS = 48
_MAX_BARS = 256
_MAX_WAITING_PROCESSES = 1024
_REQUESTS_THAT_PROVE_LIFE = 1000  # more streams than clients open towards a stuck engine before it times out
_FIGURE_WORD = re.compile("|".join(re.escape(word) for word, _ in markers.FIGURES))


class StartState(Enum):
    """How far the start has come. How it ended, if it did, is a `LoggedDeath` or a `LoggedStop`."""

    NOTHING_SEEN = "nothing seen"
    STARTING = "starting"
    SERVING = "serving"
    LOADING_AGAIN = "loading again"  # it has served, and now logs a stage of a start, as when weights are reloaded
    CRASH_ONLY = "crash only"  # the log begins at a crash whose wording shows that vLLM had been serving

    @property
    def phase(self) -> Phase | None:
        if self is StartState.NOTHING_SEEN:
            return None
        return "serving" if self in (StartState.SERVING, StartState.CRASH_ONLY) else "startup"

    @property
    def has_served(self) -> bool:
        return self in (StartState.SERVING, StartState.LOADING_AGAIN)


@dataclass
class LoggedDeath:
    """A process died before anybody asked for a shutdown."""

    evidence: Evidence  # the first line that says so
    failed_to_start: bool = False  # a line said so, which outweighs later lines worded for a crash while serving
    signs_of_life: SignsOfLife = field(default_factory=SignsOfLife)


@dataclass
class LoggedStop:
    """Somebody asked for a shutdown before anything died."""

    evidence: Evidence
    stream: int
    # Counted while a Ctrl-C is the only evidence, since it may have been meant for another program, such as `tail`.
    signs_of_life: SignsOfLife | None = None

    by_vllm: bool = False  # vLLM may have sent the signal itself, as it does to all engines when one of them dies

    is_only_uvicorns: bool = False  # one line says so, and anybody can print it
    is_doubted: bool = False  # such a line, and requests were answered after it

    def yields_to(self, stream: int) -> bool:
        """Whether a later line on `stream` may tell of an earlier event. The streams can be read in either order."""
        return self.by_vllm or self.is_doubted or (self.evidence.text == markers.HTTP_STOPS and stream != self.stream)


@dataclass(frozen=True)
class ReportedCause:
    """The cause that vguard named at the time, in a log that it supervised."""

    name: str
    summary: str
    evidence: Evidence


@dataclass
class Standstill:
    """An unbroken stretch in which the engine had work and made no progress."""

    evidence: list[Evidence] = field(default_factory=list)  # its first and its latest line; empty if there is none
    is_hang: bool = False  # it is longer than a prefill or a compile
    minutes_waited: dict[str, int] = field(default_factory=dict)  # by each process that waits for another

    def extend(self, evidence: Evidence, too_long: bool) -> None:
        self.evidence = [*self.evidence[:1], evidence]
        self.is_hang |= too_long

    def count_minute(self, process: str) -> int:
        """Returns how many minutes the process has now waited."""
        minutes = self.minutes_waited.get(process, 0) + 1
        if len(self.minutes_waited) < _MAX_WAITING_PROCESSES:
            self.minutes_waited[process] = minutes
        return minutes

    def end(self) -> None:
        self.evidence, self.is_hang, self.minutes_waited = [], False, {}


@dataclass
class StartProgress:
    stage: str | None = None
    milestones: int = 0  # lines that showed the start moving on
    headless: bool = False  # it has no HTTP server, so another line says that it is ready
    _bars: dict[tuple[str, str], str] = field(default_factory=dict)  # the last count of each progress bar

    def bar_moved(self, process: str, title: str, count: str) -> bool:
        """Records a progress bar. False if it was only redrawn."""
        if self._bars.get((process, title)) == count:
            return False
        if len(self._bars) > _MAX_BARS:
            self._bars.clear()
        self._bars[process, title] = count
        return True


@dataclass
class OpenErrors:
    """The errors that the server has not been seen to outlive. A doubted error is blamed only as a last resort."""

    kept: list[LoggedError] = field(default_factory=list)
    ended_the_command: LoggedError | None = None  # the latest error that made `vllm serve` itself exit

    def add(self, error: LoggedError) -> bool:
        """False if it is known already, or says nothing yet."""
        if not error.clues or error in self.kept:
            return False
        if len(self.kept) >= _MAX_ERRORS:
            # The first errors of a failure matter most. Drop one that is an unlikely cause, or else the latest.
            unlikely = [other for other in self.kept if other.doubted or not other.in_engine]
            self.kept.remove(unlikely[0] if unlikely else self.kept[-1])
        self.kept.append(error)
        return True

    def doubt_all(self) -> None:
        for error in self.kept:
            error.doubted = True

    def requests_answered(self, requests: int) -> None:
        self.doubt_all()
        for error in self.kept:
            error.requests_since += requests
        self.kept = [error for error in self.kept if error.requests_since < _REQUESTS_THAT_PROVE_LIFE]

    def engine_worked(self, source: str) -> None:
        self.doubt_all()
        for error in self.kept:
            error.signs_of_life.add(source)
        self.kept = [error for error in self.kept if not error.signs_of_life.prove_life(source)]

    def start_moved_on(self, line: LogLine) -> None:
        # One rank goes on loading for a while after another has failed, so its progress clears only its own errors.
        for error in self.kept:
            error.doubted |= not error.in_engine or error.process == line.process


def with_figures_from(text: str, figures: LoggedFigures) -> LoggedFigures:
    """`figures`, updated by those that one line holds."""
    if not _FIGURE_WORD.search(text):
        return figures
    found: dict[str, Any] = {}
    for word, pattern in markers.FIGURES:
        for match in re.finditer(pattern, text) if word in text else ():
            for name, value in match.groupdict().items():
                # A scheduler dump holds request ids. A false peak that is too high only makes a remedy milder.
                figure = _figure(name, value)
                found[name] = max(figure, found.get(name, 0)) if name.startswith("peak_") else figure
            if "peak_" not in pattern:
                break
    if "weights_gib" in found:  # the rank with the most weights sets the limit
        found["weights_gib"] = max(found["weights_gib"], figures.weights_gib or 0)
    running = found.pop("peak_seqs", 0)
    return with_running(running, replace(figures, **found))


def with_running(requests: int, figures: LoggedFigures) -> LoggedFigures:
    """`figures`, after that many requests were seen running at once."""
    return replace(figures, peak_seqs=requests) if requests > (figures.peak_seqs or 0) else figures


def _figure(name: str, text: str) -> str | float | int:
    if name == "item_modality":
        return text
    return float(text) if name.endswith("_gib") else int(text.replace(",", ""))
