"""Copies one start's output to the outlets, and queues it for the log scanner."""

import contextlib
import fcntl
import os
import threading

from vguard.engine.output.live_log import LiveLog
from vguard.engine.output.outlet import Outlet, Outlets

CHUNK = 2**18  # also the size of the pipes: each chunk costs a hand-over between threads
MOST_HELD = 2**20  # of a prepared start: its own log, and not days of probes
READ_AFTER_DEATH = 2 * 2**20  # bytes read from a dead vLLM although the outlet is full; more than a pipe holds


class OutputPump:
    """It takes its pipes and threads before vLLM is spawned, so that a lack of them cannot leave a vLLM unread."""

    def __init__(self, outlets: Outlets, *, holds: bool = False) -> None:
        """With `holds`, the output is scanned as it comes, but passed on only after `release`."""
        self._ending = False
        self._holding = threading.Lock()
        self._held: list[tuple[Outlet, bytes]] | None = [] if holds else None
        self._held_bytes = self._dropped = 0
        self._log: LiveLog | None = None
        self._decided = threading.Event()  # by `start` or `discard`
        self._open_streams: set[int] = set()
        self._writers: dict[Outlet, int] = {}
        try:
            # Where stdout and stderr are one file, one pipe keeps their order.
            for stream, outlet in enumerate(dict.fromkeys((outlets.out, outlets.err))):
                self._add_stream(stream, outlet)
        except (OSError, RuntimeError):
            self.discard()
            self.close_inlets()
            raise
        self.inlets = (self._writers[outlets.out], self._writers[outlets.err])

    def _add_stream(self, stream: int, outlet: Outlet) -> None:
        reader, self._writers[outlet] = os.pipe()
        with contextlib.suppress(OSError):  # refused if the user's quota is used up; the default size works too
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, CHUNK)
        try:
            threading.Thread(target=self._run, args=(reader, outlet, stream), name="pump", daemon=True).start()
        except RuntimeError:
            os.close(reader)
            raise
        self._open_streams.add(stream)

    def start(self, log: LiveLog) -> None:
        self._log = log
        self._decided.set()

    def release(self) -> int:
        """Returns how many bytes were dropped, since there was no room to hold them."""
        with self._holding:
            for outlet, chunk in self._held or ():
                outlet.put(chunk)
            self._held, dropped, self._dropped = None, self._dropped, 0
        return dropped

    def _hold(self, outlet: Outlet, chunk: bytes) -> bool:
        with self._holding:
            if self._held is None:
                return False
            if self._held_bytes < MOST_HELD:
                self._held.append((outlet, chunk))
                self._held_bytes += len(chunk)
            else:
                self._dropped += len(chunk)
            return True

    def discard(self) -> None:
        """Instead of `start`."""
        self._decided.set()

    def close_inlets(self) -> None:
        """Once vLLM has its copies: the pipes end when the last of its processes does."""
        for fd in self._writers.values():
            os.close(fd)

    def drain(self) -> None:
        """vLLM is dead. Read the rest of its output even if the outlet is full, since the cause is in it."""
        self._ending = True
        if self._log:
            self._log.hurry()

    @property
    def is_done(self) -> bool:
        """The pipes have ended, and the log has been scanned to its end."""
        return self._log is None or self._log.is_done

    def _run(self, reader: int, outlet: Outlet, stream: int) -> None:
        self._decided.wait()
        if (log := self._log) is None:
            os.close(reader)
            return
        try:
            self._copy(reader, outlet, log, stream)
        finally:
            self._open_streams.remove(stream)
            if not self._open_streams:
                log.close()

    def _copy(self, reader: int, outlet: Outlet, log: LiveLog, stream: int) -> None:
        extra_room = READ_AFTER_DEATH
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(CHUNK):
                if not (is_held := self._hold(outlet, chunk)):
                    outlet.put(chunk)
                log.feed(chunk, stream)
                while not is_held and not outlet.wait_for_room(0 if self._ending and extra_room > 0 else 0.1):
                    if self._ending and extra_room > 0:
                        extra_room -= len(chunk)
                        break
