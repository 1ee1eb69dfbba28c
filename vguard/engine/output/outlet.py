"""vguard's stdout and stderr, each written by a thread of its own so that a slow reader never stalls the loop."""

import os
import select
import threading
import time
from collections import deque

ROOM = 2 * 2**20  # bytes of vLLM's output held for a slow reader; beyond it vLLM waits, as it would without vguard
MOST_LINES = 1000  # of vguard's own lines held for a slow reader; beyond it the oldest are dropped
LINE_TIMEOUT = 1.0  # how long a line of vguard's waits for vLLM to finish its own line


class Outlet:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._held = 0
        self._lines: deque[bytes] = deque(maxlen=MOST_LINES)
        self._lines_due = 0.0
        self._mid_line = False
        self.written = 0
        threading.Thread(target=self._run, name=f"outlet-{fd}", daemon=True).start()

    @property
    def is_full(self) -> bool:
        return self._held >= ROOM

    @property
    def is_idle(self) -> bool:
        return not (self._lines or self._held)

    def wait_for_room(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.is_full, timeout)

    def put(self, chunk: bytes) -> None:
        """A piece of vLLM's output. Never blocks; the caller waits for room first."""
        with self._changed:
            if self._lines and (end := chunk.rfind(b"\n") + 1):
                self._append(chunk[:end])
                self._release_lines()
                chunk = chunk[end:]
            self._append(chunk)

    def put_line(self, line: bytes) -> None:
        """One of vguard's own lines. Never blocks, and goes between two of vLLM's if one ends soon."""
        with self._changed:
            if not self._lines:
                self._lines_due = time.monotonic() + LINE_TIMEOUT
            self._lines.append(line)
            if not self._mid_line and not self.is_full:
                self._release_lines()
            self._changed.notify_all()

    def _append(self, chunk: bytes) -> None:
        if chunk:
            self._queue.append(chunk)
            self._held += len(chunk)
            self._mid_line = not chunk.endswith(b"\n")
            self._changed.notify_all()

    def _release_lines(self) -> None:
        self._append(b"\n" * self._mid_line + b"".join(self._lines))
        self._lines.clear()

    def _run(self) -> None:
        while True:
            with self._changed:
                while not self._queue:
                    timeout = self._lines_due - time.monotonic() if self._lines else None
                    if timeout is not None and (timeout <= 0 or not self._mid_line):
                        self._release_lines()
                    else:
                        self._changed.wait(timeout)
                chunk = self._queue.popleft()
            self._write(memoryview(chunk))
            with self._changed:
                self._held -= len(chunk)
                self._changed.notify_all()

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                # In small pieces, so that `written` moves even for a slow reader.
                count = os.write(self._fd, data[:65536])
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                select.select([], [self._fd], [])
            except OSError:  # a closed pipe or a full disk loses output, but must not stop vLLM
                return
            else:
                self.written += count
                data = data[count:]


class Outlets:
    def __init__(self) -> None:
        # A closed standard descriptor would be taken by the next file that is opened, and get vLLM's output.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
        self.err = Outlet(2)
        self.out = self.err if os.path.sameopenfile(1, 2) else Outlet(1)

    @property
    def is_blocked(self) -> bool:
        return self.out.is_full or self.err.is_full

    def flush(self, timeout: float = 2.0, limit: float = 10.0) -> None:
        """Wait for the readers, while they take something every `timeout` seconds."""
        began = moved = time.monotonic()
        written = -1
        while not (self.out.is_idle and self.err.is_idle):
            now = time.monotonic()
            if written != (written := self.out.written + self.err.written):
                moved = now
            if now - moved > timeout or now - began > limit:
                return
            time.sleep(0.005)
