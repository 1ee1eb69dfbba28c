"""Copies one start's output to the outlets, and shows it to the log scanner on the way."""

import contextlib
import fcntl
import os
import select
import threading

from vguard.engine.output.live_log import LiveLog
from vguard.engine.output.outlet import Outlet, Outlets

CHUNK = 2**18  # also the size of the pipes: each chunk costs a hand-over between threads
PILED_UP = 2**15  # half of a pipe of the default size
QUIET_MS = 50
LAST_WORDS = 2 * 2**20  # more than a pipe holds


class OutputPump:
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
        readable = select.poll()
        readable.register(reader, select.POLLIN)
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(CHUNK):
                outlet.put(chunk)
                log.feed(chunk, stream, had_piled_up=len(chunk) >= PILED_UP)
                while not outlet.wait_for_room(0 if self._ending and overdraft > 0 else 0.1):
                    if self._ending and overdraft > 0:
                        overdraft -= len(chunk)
                        break
                if log.is_behind(stream) and not readable.poll(QUIET_MS):
                    while log.is_behind(stream) and not readable.poll(0):
                        log.catch_up(stream)
