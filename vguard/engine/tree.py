"""The processes of one start, as the supervisor holds them."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import vguard
from vguard.engine import procfs
from vguard.engine.shm_files import ShmFiles

# The command line names neither vguard nor vLLM, so that killing those by name does not take the keeper with them.
_KEEPER = (
    "import os, sys; sys.path.append(os.environ['KEEPER_PATH']); __import__(os.environ['KEEPER'], fromlist='*').main()"
)


def inherited_descriptors() -> list[int]:
    """What vguard was handed beyond the standard three, such as `--chat-template <(...)`. Python's own do not count."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
    return found


class Tree:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.pid = 0
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.ended: deque[tuple[int, int]] = deque(maxlen=256)  # pid and status of orphans and of the top process
        self.shm = ShmFiles()
        self._warn = warn
        self._family = procfs.Family(None)
        self._listener: asyncio.Task[None] | None = None

    async def start(
        self, command: Sequence[str], env: Mapping[str, str], output: tuple[int, int], handed: Sequence[int] = ()
    ) -> None:
        """Raises OSError if the command cannot be run. It inherits the descriptors `handed`."""
        order = {"command": list(command), "env": dict(env), "output": list(output), "handed": list(handed)}
        await self._start_keeper(order, [*output, *handed, *inherited_descriptors()])
        self._family.keeper = self._keeper.pid
        word, _, number = (await self._read_report()).partition(" ")
        if word != "started":
            await self.close()
            raise OSError(int(number), os.strerror(int(number))) if number else OSError("vguard's keeper did not start")
        self.pid = self._family.session = int(number)
        self.members()
        self._listener = asyncio.create_task(self._listen())

    async def _start_keeper(self, order: Mapping[str, object], descriptors: Sequence[int]) -> None:
        ours, theirs = socket.socketpair()
        where = {"KEEPER_PATH": str(Path(vguard.__file__).parents[1]), "KEEPER": "vguard.engine.keeper"}
        with theirs:
            self._keeper = subprocess.Popen(
                [os.path.realpath(sys.executable), "-I", "-S", "-c", _KEEPER, str(theirs.fileno())],
                env={**os.environ, **where},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # out of reach of a signal to vguard's group
            )
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._writer.write(marshal.dumps({**order, "shm_before": list(self.shm.before)}))

    async def _read_report(self) -> str:
        try:
            return (await self._reader.readline()).decode().strip()
        except OSError:
            return ""

    async def _listen(self) -> None:
        while report := await self._read_report():
            _, pid, status = report.split()
            self._note_end(int(pid), int(status))
        # Somebody killed the keeper. vLLM serves on, and is now vguard's own child.
        self._family.keeper = None
        while True:
            if self._reader.at_eof() or self._reader.exception():
                await self._replace_keeper()
            self._reap_top()
            await asyncio.sleep(0.2)

    async def _replace_keeper(self) -> None:
        self._writer.close()
        self._keeper.poll()
        self.members(thorough=True)
        with contextlib.suppress(OSError):  # tried again at the next turn
            await self._start_keeper({"members": self._family.born, "session": self.pid}, [])
            self._warn("the keeper process was killed and has been replaced; vLLM is not affected")

    def _reap_top(self) -> None:
        if self.exited.done():
            return
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            if all(entry.pid != self.pid for entry in self.members()):
                self._note_end(self.pid, 0)  # its status went with the keeper
        else:
            if pid:
                self._note_end(pid, os.waitstatus_to_exitcode(status))

    def _note_end(self, pid: int, status: int) -> None:
        self.ended.append((pid, status))
        if pid == self.pid and not self.exited.done():
            self.exited.set_result(status)

    def members(self, *, thorough: bool = False) -> list[procfs.Entry]:
        """Oldest first. A zombie counts: its other threads may still hold a GPU."""
        return self._family.scan(thorough=thorough)

    def send(self, number: int, *, everyone: bool) -> None:
        for entry in self.members(thorough=True):
            if everyone or entry.pid == self.pid:
                procfs.send(entry, number)
                if number != signal.SIGKILL:
                    procfs.send(entry, signal.SIGCONT)  # a stopped process cannot act on it

    async def close(self, *, spare: bool = False) -> None:
        """Let the keeper go. It kills whatever is left, unless told to spare it."""
        if self._listener:
            self._listener.cancel()
        if spare:
            self._writer.write(b"!")
        self._writer.close()
        for _ in range(200):
            if self._keeper.poll() is not None:
                break
            await asyncio.sleep(0.005)
        self._family.keeper = None
