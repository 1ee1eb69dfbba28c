"""The keeper: a small process between vguard and vLLM that ends the tree if vguard is killed.

It is vLLM's parent and a subreaper, so every process of a start stays its descendant, and none of vguard's other
children can be taken for one. It takes orders and sends reports over a socket; see `keeper_messages`. When the socket
closes without a `LeaveRunning`, the keeper kills what is left of the tree and removes the tree's files in /dev/shm.

It runs without site-packages, and every start waits for it, so it imports little.
"""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Iterator

from vguard.engine.process.descendants import Descendants, become_subreaper, send
from vguard.engine.process.keeper_messages import (
    ORDERS,
    REPORTS,
    Adopt,
    Adopted,
    ChildEnded,
    CommandFailed,
    CommandStarted,
    KeeperOrder,
    KeeperReport,
    LeaveRunning,
    OwnFiles,
    RunCommand,
)
from vguard.engine.process.shm_files import ShmFiles
from vguard.messages import MessageBuffer

# Signals meant for vguard or vLLM reach the keeper too: from systemd, and SIGUSR1 from an old vLLM.
IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
KILL_TIMEOUT = 120


def main() -> None:
    link = int(sys.argv[1])
    os.set_inheritable(link, False)
    defaults = {*IGNORED, signal.SIGPIPE, signal.SIGXFSZ}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        defaults.remove(signal.SIGHUP)  # nohup
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # they were blocked for Python's start
    become_subreaper()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    orders = _orders(link, woken)
    first = next(orders, None)
    if isinstance(first, RunCommand):
        tree = Descendants(os.getpid())
        _report(link, _spawn(first, defaults))
        for fd in first.handed:
            os.close(fd)
    elif isinstance(first, Adopt):
        tree = Descendants(os.getpid(), dict(first.members), first.session)
        _report(link, Adopted())
    else:
        return
    shm = ShmFiles(first.shm_before)
    for order in orders:
        if isinstance(order, LeaveRunning):
            return
        if isinstance(order, OwnFiles):
            shm.adopt(set(order.inodes))
    _kill_and_clean_up(tree, shm, link)


def _orders(link: int, woken: int) -> Iterator[KeeperOrder]:
    """The orders, until vguard's end of the socket closes. While it waits, it reaps the children that end."""
    # Unlike select, poll takes descriptors of any number.
    poll = select.poll()
    poll.register(link, select.POLLIN)
    poll.register(woken, select.POLLIN)
    buffer = MessageBuffer(ORDERS)
    while True:
        if link not in dict(poll.poll()):
            os.read(woken, 4096)
            _reap(link)
        elif data := _read(link):
            yield from buffer.feed(data)
        else:
            return


def _spawn(order: RunCommand, defaults: set[signal.Signals]) -> CommandStarted | CommandFailed:
    for fd in order.output:
        os.set_inheritable(fd, False)
    moves = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(order.output, 1)]
    command = order.command
    try:
        pid = os.posix_spawnp(command[0], command, order.env, file_actions=moves, setsid=True, setsigdef=defaults)
    except OSError as error:
        return CommandFailed(error.errno or 0)
    finally:
        for fd in set(order.output):
            os.close(fd)
    return CommandStarted(pid)


def _report(link: int, report: KeeperReport) -> None:
    with contextlib.suppress(OSError):  # vguard is gone, which the next poll shows
        os.write(link, REPORTS.encode(report))


def _reap(link: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            _report(link, ChildEnded(child[0], os.waitstatus_to_exitcode(child[1])))


def _read(link: int) -> bytes:
    try:
        return os.read(link, 65536)
    except OSError:
        return b""


def _kill_and_clean_up(tree: Descendants, shm: ShmFiles, link: int) -> None:
    deadline = time.monotonic() + KILL_TIMEOUT
    while (members := tree.scan(thorough=True)) and time.monotonic() < deadline:
        shm.note([entry.pid for entry in members], thorough=True)
        for entry in members:
            send(entry, signal.SIGKILL)
        time.sleep(0.02)
        _reap(link)
    shm.remove()
