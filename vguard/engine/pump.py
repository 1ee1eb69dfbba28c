"""Copies one start's output to the outlets, and shows it to the log scanner on the way."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable

from vguard.engine.outlet import Outlet, Outlets
from vguard.model.failure import Cause, Diagnosis, Figures, Scene

CHUNK = 2**18  # also the size of the pipes: each chunk costs a hand-over between threads
NEARLY_FULL_PIPE = 2**15
LAST_WORDS = 2 * 2**20  # more than a pipe holds


class LiveLog:
    """The scanner, made safe for the pump's threads and the loop to share. Its faults never hold up the output."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        from vguard.diagnosis.scanner import LogScanner  # its patterns compile while vLLM is already starting

        self._scanner = LogScanner(one_start=True)
        self._lock = threading.Lock()
        self._warn = warn
        self._warned = False
        self.bytes_seen = 0
        self.last_output = time.monotonic()

    def feed(self, chunk: bytes, stream: int) -> None:
        with self._lock:
            self.bytes_seen += len(chunk)
            self.last_output = time.monotonic()
            try:
                self._scanner.feed(chunk, stream)
            except Exception as error:
                if not self._warned:
                    self._warn(f"part of vLLM's log could not be read for diagnosis: {error!r}")
                self._warned = True

    def mark_serving(self) -> None:
        with self._lock:
            self._scanner.mark_serving()

    def mark_alive(self) -> None:
        with self._lock:
            self._scanner.mark_alive()

    def diagnose(self, scene: Scene, *, ended: bool) -> Diagnosis:
        with self._lock:
            try:
                if ended:
                    self._scanner.finish()
                return self._scanner.diagnose(scene)
            except Exception as error:
                cause = Cause.HANG if scene.hang else Cause.SILENT_DEATH
                return Diagnosis(cause, scene.phase, f"the log could not be read for a cause: {error!r}")

    @property
    def figures(self) -> Figures:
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


class Pump:
    def __init__(self, outlets: Outlets) -> None:
        self._ending = False
        self._threads: list[threading.Thread] = []
        # Where stdout and stderr are one file, one pipe keeps their order.
        self._pipes = {outlet: os.pipe() for outlet in dict.fromkeys((outlets.out, outlets.err))}
        for reader, _ in self._pipes.values():
            with contextlib.suppress(OSError):  # over the user's quota, the default size does too
                fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, CHUNK)
        self.inlets = (self._pipes[outlets.out][1], self._pipes[outlets.err][1])

    def start(self, log: LiveLog) -> None:
        for stream, (outlet, (reader, _)) in enumerate(self._pipes.items()):
            thread = threading.Thread(target=self._copy, args=(reader, outlet, log, stream), name="pump", daemon=True)
            self._threads.append(thread)
            thread.start()

    def discard(self) -> None:
        """Instead of `start`."""
        for reader, _ in self._pipes.values():
            os.close(reader)

    def close_inlets(self) -> None:
        """Once vLLM has its copies: the pipes end when the last of its processes does."""
        for fd in set(self.inlets):
            os.close(fd)

    def drain(self) -> None:
        """The tree is dead. Read its last words even if the outlet is full, since the cause is among them."""
        self._ending = True

    @property
    def is_done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _copy(self, reader: int, outlet: Outlet, log: LiveLog, stream: int) -> None:
        overdraft = LAST_WORDS
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(CHUNK):
                outlet.put(chunk)
                outlet.is_behind = len(chunk) >= NEARLY_FULL_PIPE
                log.feed(chunk, stream)
                outlet.is_behind = False
                while not outlet.wait_for_room(0 if self._ending and overdraft > 0 else 0.1):
                    if self._ending and overdraft > 0:
                        overdraft -= len(chunk)
                        break
