"""What the log says about one start of vLLM and the serving that followed.

An error is kept until the server is seen to outlive it. That takes care, because a dying server still looks alive for
a while: a stream's `200 OK` is logged before the engine sees the request, and a throughput line averages the last ten
seconds. So one such sign only puts an error in doubt, and the second from the same witness drops it.
"""

import re
from dataclasses import replace
from typing import Any

from vguard.core.failure import Cause, Evidence, LoggedFigures, Phase
from vguard.diagnosis import markers
from vguard.diagnosis.errors import ErrorReader, LoggedError
from vguard.diagnosis.lines import LogLine
from vguard.diagnosis.signature import Strength

_MAX_ERRORS = 48
_MINUTES_WHILE_SERVING, _MINUTES_AT_START = 3, 15  # that one process may wait for another
_REQUESTS_THAT_PROVE_LIFE = 1000  # more streams than clients open towards a stuck engine before it times out
_FIGURE_WORD = re.compile("|".join(re.escape(word) for word, _ in markers.FIGURES))


class StartLog:
    def __init__(self) -> None:
        self.reader = ErrorReader()
        self.errors: list[LoggedError] = []
        self.figures = LoggedFigures()
        self.phase: Phase | None = None
        self.stage: str | None = None
        self.has_served = False
        self.is_up = False
        self.reported: tuple[str, Evidence] | None = None  # the cause that vguard named at the time
        self.orphan: LoggedError | None = None  # the line just read belongs to this error of a later start
        self._last_words: LoggedError | None = None
        self._headless = False
        self._stop_stream = 0
        self._proofs_since_ctrl_c: dict[str, int] | None = None  # while nothing else tells of the stop
        self._failed_to_start = False
        self.death: Evidence | None = None  # the first line that says that something died
        self.stop: Evidence | None = None  # somebody asked for a shutdown, before any death
        self.stall: list[Evidence] = []  # the first and the latest line of an unbroken standstill
        self.hangs = False  # the standstill is longer than a prefill or a compile
        self.milestones = 0
        self.alarms = 0
        self.opening_lines: set[str] = set()
        self._proofs_since_death: dict[str, int] = {}
        self._bars: dict[tuple[str, str], str] = {}
        self._waits: dict[str, int] = {}

    def read(self, line: LogLine, stream: int) -> bool:
        """False if the line meant nothing."""
        text = line.text
        if text.startswith("vguard:"):
            if reported := markers.VGUARD_CAUSE.match(text):
                self.reported = (reported[1], Evidence(line.number, text))
            return True
        # Ray reports a lost node or worker as a warning. Other warnings only ever quote errors.
        is_error = line.level in ("error", "raw") or (line.level == "warning" and markers.RAY_LOSS.match(text))
        if is_error and self._read_error(line, stream):
            return True
        if line.level == "error" and markers.REQUEST_SOURCE.search(line.source):
            return False
        if markers.DEATH.match(text) and (line.level != "warning" or text.startswith("[shutdown]")):
            self._died(line, stream)
        elif markers.STOP_ASKED.match(text):
            self._stop_asked(line, stream)
        elif markers.HEADLESS.match(text):
            self._headless = True
        elif markers.READY.match(text) or (self._headless and markers.HEADLESS_READY.match(text)):
            if self.death is None:
                self.ready()
        elif markers.SLOW_PEER.match(text):
            self._waited(line)
        else:
            return self._read_progress(line) | self._read_figures(text)
        return True

    def ready(self) -> None:
        """The start succeeded, whatever it printed on the way."""
        self.errors.clear()
        self.death = None
        self._moved()
        self.saw_traffic()

    def saw_traffic(self) -> None:
        if self.death is None:
            self.phase, self.stage, self.has_served, self.is_up = "serving", None, True, True

    def answered(self, requests: int) -> None:
        """The access log shows successful inference requests."""
        if self.death is not None:
            return
        if self._waits and not self.hangs:
            self._moved()
        for error in self.errors:
            error.doubted = True
            error.requests_since += requests
        self.errors = [error for error in self.errors if error.requests_since < _REQUESTS_THAT_PROVE_LIFE]

    def worked(self, witness: str) -> bool:
        """The engine made tokens. True if that cannot be the engine whose death the log reported."""
        if self.death is not None:
            if len(self._proofs_since_death) < 1024:
                self._proofs_since_death[witness] = self._proofs_since_death.get(witness, 0) + 1
            return self._proofs_since_death.get(witness, 2) >= 2
        if (proofs := self._proofs_since_ctrl_c) is not None and len(proofs) < 1024:
            proofs[witness] = proofs.get(witness, 0) + 1
            if proofs[witness] >= 2:  # it was not meant for the server, and must not hide a later crash
                self.stop = self._proofs_since_ctrl_c = None
        if self.stall or self._waits:
            self._moved()
        if self.errors:
            for error in self.errors:
                error.doubted = True
                error.proofs[witness] = error.proofs.get(witness, 0) + 1
            self.errors = [error for error in self.errors if error.proofs[witness] < 2 and len(error.proofs) < 1024]
        return False

    def stood_still(self, evidence: Evidence, too_long: bool) -> None:
        if self.death is None and self.stop is None:
            self.stall = [*self.stall[:1], evidence]
            self.hangs |= too_long

    def went_on(self, idle: bool) -> None:
        """The engine has no work, or its work changed."""
        if self.stall and self.death is None and self.stop is None and (idle or not self._waits):
            self._moved()

    def saw_running(self, requests: int) -> None:
        if requests > (self.figures.peak_seqs or 0):
            self.figures = replace(self.figures, peak_seqs=requests)

    def _read_error(self, line: LogLine, stream: int) -> bool:
        if line.level == "raw" and markers.PROGRESS_BAR.search(line.text) and "Traceback" not in line.text:
            return False
        error = self.reader.read(line, stream, self.phase == "serving", self.stage)
        if error is None:
            return False
        if error.scope in ("request", "harmless"):
            if self.death is None and markers.CALL_FAILED.match(line.text):
                for of_the_workers in self.errors:
                    of_the_workers.doubted = True
            return True
        text = line.text.lstrip(" |")
        if markers.STOP_ASKED.match(text):
            # Ctrl-C and SIGTERM unwind through the same frames as a crash does.
            if self.death and self.death.text.startswith("Process ") and not self.errors:
                self.death = None
            self._stop_asked(line, stream)
            return True
        if self._belongs_to_next_start(error):
            self.orphan = error
            return True
        self.take(error, line, stream)
        if not line.text.startswith("    "):
            self._read_figures(text)
        return True

    def take(self, error: LoggedError, line: LogLine, stream: int) -> None:
        self._keep(error)
        text = line.text.lstrip(" |")
        # A GPU that breaks while the engine stands still is why it does.
        broke = self.stall and any(clue.signature and clue.signature.rank is Strength.DECISIVE for clue in error.clues)
        if markers.DEATH.match(text) or broke or (error.scope == "fatal" and (error.clues or not error.frames)):
            self._died(line, stream)
        if error.clues and _ends_the_command(error):
            self._last_words = error

    def _belongs_to_next_start(self, error: LoggedError) -> bool:
        """A start can fail before it prints its first line, over its arguments or an import."""
        ended = self._last_words is not None or (self.has_served and (self.stop or self.death))
        if not ended or error is self._last_words or not error.clues:
            return False
        signature = error.clues[-1].signature
        return bool(
            signature and (signature.at_start or signature.cause is Cause.ENVIRONMENT) and _ends_the_command(error)
        )

    def _keep(self, error: LoggedError) -> None:
        if not error.clues or error in self.errors:
            return
        self.alarms += 1
        if len(self.errors) >= _MAX_ERRORS:
            # The first errors of a failure matter most. Make room among the survived, or else among the latest.
            spare = [other for other in self.errors if other.doubted or not other.in_engine]
            self.errors.remove(spare[0] if spare else self.errors[-1])
        self.errors.append(error)

    def _died(self, line: LogLine, stream: int) -> None:
        self.alarms += 1
        if self._stop_may_have_overtaken(stream):
            self.stop = None
        if self.stop is not None:
            return
        if self.death is None:
            self.death = Evidence(line.number, line.text.strip())
            self._proofs_since_death.clear()
        if markers.STARTUP_WORDS.search(line.text):
            self.phase, self._failed_to_start = "startup", True
        elif (
            markers.SERVING_WORDS.search(line.text)
            and not self._failed_to_start
            and (self.has_served or not self.phase)
        ):
            self.phase = "serving"

    def _stop_asked(self, line: LogLine, stream: int) -> None:
        if not markers.CTRL_C.match(line.text.lstrip(" |")):
            self._proofs_since_ctrl_c = None
        elif self.stop is None:
            self._proofs_since_ctrl_c = {}
        if self.death is None and (self.stop is None or self._stop_may_have_overtaken(stream)):
            self.stop, self._stop_stream = Evidence(line.number, line.text.strip()), stream

    def _stop_may_have_overtaken(self, stream: int) -> bool:
        """Two streams can be read in either order."""
        return self.stop is not None and self.stop.text == markers.HTTP_STOPS and stream != self._stop_stream

    def _waited(self, line: LogLine) -> None:
        if len(self._waits) < 1024:
            self._waits[line.process] = self._waits.get(line.process, 0) + 1
            minutes_allowed = _MINUTES_WHILE_SERVING if self.phase == "serving" else _MINUTES_AT_START
            self.stood_still(Evidence(line.number, line.text), self._waits[line.process] >= minutes_allowed)

    def _moved(self) -> None:
        self.stall, self.hangs = [], False
        self._waits.clear()

    def _read_progress(self, line: LogLine) -> bool:
        text = line.text.lstrip()
        marker = markers.STAGE.match(text)
        bar = markers.PROGRESS_BAR.search(text, 0, 400)
        opening = markers.BANNER.match(text) or markers.EARLY.match(text)
        if not (marker or bar or opening):
            return False
        if bar:  # a bar that is only redrawn has not moved
            key = (line.process, text[: bar.start()].strip())
            if self._bars.get(key) == bar[1]:
                return True
            if len(self._bars) > 256:
                self._bars.clear()
            self._bars[key] = bar[1]
        self.milestones += 1
        if self.death is not None:
            return True
        stage = markers.STAGES[(marker.lastindex or 1) - 1][0] if marker else None
        self.stage = stage or self.stage
        if marker or opening:
            self.phase = "startup"
            self._moved()
            for error in self.errors:
                # One rank goes on loading for a while after another has failed.
                error.doubted |= not error.in_engine or error.process == line.process
        return True

    def _read_figures(self, text: str) -> bool:
        if not _FIGURE_WORD.search(text):
            return False
        found: dict[str, Any] = {}
        for word, pattern in markers.FIGURES:
            if word in text and (match := re.search(pattern, text)):
                found.update({name: _figure(name, value) for name, value in match.groupdict().items()})
        # Of the ranks, the fullest one sets the limit.
        if "weights_gib" in found:
            found["weights_gib"] = max(found["weights_gib"], self.figures.weights_gib or 0)
        self.saw_running(found.pop("peak_seqs", 0))
        self.figures = replace(self.figures, **found)
        return True


def _ends_the_command(error: LoggedError) -> bool:
    signature = error.clues[-1].signature
    return error.runs_through(markers.TOP_FRAME) or bool(signature and signature.fatal and signature.at_start)


def _figure(name: str, text: str) -> str | float | int:
    if name == "item_modality":
        return text
    return float(text) if name.endswith("_gib") else int(text.replace(",", ""))
