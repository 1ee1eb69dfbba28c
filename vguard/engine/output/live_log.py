"""The log scanner of one start, made safe for the pump's threads and the loop to share."""

import logging
import threading
import time
from collections.abc import Iterator

from vguard.core.failure import Cause, Diagnosis, HostEvidence, LoggedFigures
from vguard.engine.output.backlog import Backlog

log = logging.getLogger(__name__)


class LiveLog:
    """Neither the scanner's faults nor its slowness hold up the output."""

    def __init__(self) -> None:
        from vguard.diagnosis.scanner import LogScanner

        self._scanner = LogScanner(one_start=True)
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._backlogs: dict[int, Backlog] = {}
        self.bytes_seen = 0
        self.last_output = time.monotonic()

    def feed(self, chunk: bytes, stream: int, *, had_piled_up: bool = False) -> None:
        with self._lock:
            self.bytes_seen += len(chunk)
            self.last_output = time.monotonic()
            if stream not in self._backlogs:
                self._backlogs[stream] = Backlog(self.last_output)
            backlog = self._backlogs[stream]
            backlog.add(chunk, self.last_output, had_piled_up=had_piled_up)
            self._work_off(backlog.take_due(), stream)

    def is_behind(self, stream: int) -> bool:
        return bool(self._backlogs.get(stream))

    def catch_up(self, stream: int) -> None:
        """Scans a part of what was put off."""
        with self._lock:
            if backlog := self._backlogs.get(stream):
                self._read(backlog.take(), True, stream)

    def _work_off(self, pieces: Iterator[tuple[bytes, bool]], stream: int) -> None:
        # In CPU time, so that a busy machine or a stopped vguard is no reason to skip anything.
        began = time.thread_time()
        for piece, scan in pieces:
            self._read(piece, scan, stream)
            self._backlogs[stream].spend((now := time.thread_time()) - began, scanned=scan)
            began = now

    def _read(self, chunk: bytes, scan: bool, stream: int) -> None:
        try:
            if scan:
                self._scanner.feed(chunk, stream)
            else:
                self._scanner.skip(chunk, stream)
                self._warn_once("skip", "vLLM logs faster than can be read for diagnosis; some is only passed on")
        except Exception as error:
            self._warn_once("fault", f"part of vLLM's log could not be read for diagnosis: {error!r}")

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(text)

    def mark_serving(self) -> None:
        with self._lock:
            self._scanner.mark_serving()

    def mark_alive(self) -> None:
        with self._lock:
            self._scanner.mark_alive()

    def diagnose(self, host: HostEvidence, *, ended: bool) -> Diagnosis:
        with self._lock:
            for stream, backlog in self._backlogs.items():
                self._work_off(backlog.take_rest(), stream)
            try:
                if ended:
                    self._scanner.finish()
                return self._scanner.diagnose(host)
            except Exception as error:
                cause = Cause.HANG if host.hang else Cause.SILENT_DEATH
                return Diagnosis(cause, host.phase, f"the log could not be read for a cause: {error!r}")

    @property
    def figures(self) -> LoggedFigures:
        with self._lock:
            return self._scanner.figures

    @property
    def stage(self) -> str | None:
        return self._scanner.stage

    @property
    def is_up(self) -> bool:
        return self._scanner.is_up

    @property
    def milestones(self) -> int:
        return self._scanner.milestones

    @property
    def completed_requests(self) -> int:
        return self._scanner.completed_requests

    @property
    def alarms(self) -> int:
        return self._scanner.alarms
