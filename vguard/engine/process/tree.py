"""The processes of one start, as the supervisor holds them."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import vguard
from vguard.engine.process import descendants
from vguard.engine.process.keeper import IGNORED
from vguard.engine.process.keeper_messages import (
    ORDERS,
    REPORTS,
    Adopt,
    Adopted,
    ChildEnded,
    CommandFailed,
    CommandStarted,
    KeeperReport,
    LeaveRunning,
    OwnFiles,
    RunCommand,
)
from vguard.engine.process.shm_files import ShmFiles
from vguard.host.procfs import ProcessStat

log = logging.getLogger(__name__)

STATUS_TIMEOUT = 5.0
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


@contextlib.contextmanager
def _blocked(signals: Iterable[int]) -> Iterator[None]:
    """A child that is started meanwhile begins with these blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class ProcessTree:
    def __init__(self) -> None:
        self.pid = 0
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.ended: deque[tuple[int, int]] = deque(maxlen=256)  # pid and status of orphans and of the top process
        self.shm = ShmFiles()
        self._descendants = descendants.Descendants(None)
        self._shared_inodes: set[int] | None = None  # the files that the keeper knows of; None before the first keeper
        self._listener: asyncio.Task[None] | None = None

    async def start(
        self, command: Sequence[str], env: Mapping[str, str], output: tuple[int, int], handed: Sequence[int] = ()
    ) -> None:
        """Raises OSError if the command cannot be run. It inherits the descriptors `handed`."""
        env = {name: value for name, value in env.items() if name}  # posix_spawn refuses a nameless variable
        order = RunCommand(tuple(command), env, output, tuple(handed), tuple(self.shm.before))
        await self._start_keeper(order, [*output, *handed, *inherited_descriptors()])
        self._descendants.keeper = self._keeper.pid
        report = await self._read_report()
        if not isinstance(report, CommandStarted):
            await self.close()
            if isinstance(report, CommandFailed):
                raise OSError(report.errno, os.strerror(report.errno))
            raise OSError("vguard's keeper did not start")
        self.pid = self._descendants.session = report.pid
        self.members()
        self._listener = asyncio.create_task(self._listen())

    async def _start_keeper(self, order: RunCommand | Adopt, descriptors: Sequence[int]) -> None:
        ours, theirs = socket.socketpair()
        where = {"KEEPER_PATH": str(Path(vguard.__file__).parents[1]), "KEEPER": "vguard.engine.process.keeper"}
        with theirs, _blocked(IGNORED), contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._keeper = subprocess.Popen(
                [os.path.realpath(sys.executable), "-I", "-S", "-c", _KEEPER, str(theirs.fileno())],
                env={**os.environ, **where},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # out of reach of a signal to vguard's group
            )
            on_failure.pop_all()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._writer.write(ORDERS.encode(order))
        self._shared_inodes = set()

    def share_files(self) -> None:
        """Tell the keeper which files in /dev/shm are ours. It cannot find that out once vLLM's processes are gone."""
        if self._shared_inodes is not None and not (self._writer.is_closing() or self._reader.at_eof()):
            ours = set(self.shm.ours)
            if new := ours - self._shared_inodes:
                self._writer.write(ORDERS.encode(OwnFiles(tuple(new))))
            self._shared_inodes = ours

    async def _read_report(self) -> KeeperReport | None:
        """None once the keeper is gone."""
        try:
            return REPORTS.decode(await self._reader.readline())
        except OSError:
            return None

    async def _listen(self) -> None:
        while isinstance(report := await self._read_report(), ChildEnded):
            self._note_end(report.pid, report.status)
        # Somebody killed the keeper. vLLM serves on, and is now vguard's own child.
        self._descendants.keeper = None
        while True:
            if self._reader.at_eof() or self._reader.exception():
                await self._replace_keeper()
            self._reap_top()
            await asyncio.sleep(0.2)

    async def _replace_keeper(self) -> None:
        self._writer.close()
        self._keeper.poll()
        self.members(thorough=True)
        with contextlib.suppress(OSError):  # `_listen` tries again
            await self._start_keeper(Adopt(tuple(self._descendants.born.items()), self.pid, tuple(self.shm.before)), [])
            if isinstance(await self._read_report(), Adopted):
                self.share_files()
                log.warning("the keeper process was killed and has been replaced; vLLM is not affected")

    def _reap_top(self) -> None:
        if self.exited.done():
            return
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            if all(entry.pid != self.pid for entry in self.members()):
                self._note_end(self.pid, 0)  # the killed keeper had reaped it, so its status is lost
        else:
            if pid:
                self._note_end(pid, os.waitstatus_to_exitcode(status))

    def _note_end(self, pid: int, status: int) -> None:
        self.ended.append((pid, status))
        if pid == self.pid and not self.exited.done():
            self.exited.set_result(status)

    async def await_status(self) -> None:
        """If the top process is ending, give its exit status a moment to arrive: it says more than a refused probe."""
        if all(entry.pid != self.pid or entry.exiting for entry in self.members()):
            await asyncio.wait([self.exited], timeout=STATUS_TIMEOUT)

    def members(self, *, thorough: bool = False) -> list[ProcessStat]:
        """Oldest first. A zombie counts: its other threads may still hold a GPU."""
        return self._descendants.scan(thorough=thorough)

    def any_stopped(self) -> bool:
        return self._descendants.any_stopped()

    def send(self, number: int, *, everyone: bool) -> None:
        self._keeper.send_signal(signal.SIGCONT)  # a stopped keeper would not reap the processes that end
        for entry in self.members(thorough=True):
            if everyone or entry.pid == self.pid:
                descendants.send(entry, number)
                if number != signal.SIGKILL:
                    descendants.send(entry, signal.SIGCONT)  # a stopped process cannot act on it

    async def close(self, *, spare: bool = False) -> None:
        """End the keeper. It kills what is left of the tree, unless `spare` asks to leave that running."""
        if self._listener:
            self._listener.cancel()
        if spare:
            self._writer.write(ORDERS.encode(LeaveRunning()))
        self._writer.close()
        self._keeper.send_signal(signal.SIGCONT)
        for _ in range(200):
            if self._keeper.poll() is not None:
                break
            await asyncio.sleep(0.005)
        self._descendants.keeper = None
