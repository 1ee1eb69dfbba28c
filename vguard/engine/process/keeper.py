"""The keeper: a small process between vguard and vLLM that ends the tree if vguard is killed.

It is vLLM's parent and a subreaper, so every process of a start stays its descendant, and none of vguard's other
children can be taken for one. It reads one order from its socket and then reports, a line each:

    started PID | failed ERRNO | adopted | ended PID STATUS

After the first report vguard may write the inodes of the tree's files in /dev/shm, a line each, or `!` to dismiss it.
When the socket closes, a keeper that was not dismissed kills what is left and removes the tree's files.
"""

import marshal
import os
import select
import signal
import sys
import time

from vguard.engine.process.procfs import Descendants, become_subreaper, send
from vguard.engine.process.shm_files import ShmFiles

# Signals meant for vguard or vLLM reach the keeper too: from systemd, and SIGUSR1 from vLLM 0.8.x.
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

    with open(link, "rb", closefd=False) as stream:
        order = marshal.load(stream)
    shm = ShmFiles(order["shm_before"])
    family = Descendants(os.getpid(), order.get("members"), order.get("session"))
    if "command" in order:
        _report(link, _spawn(order["command"], order["env"], order["output"], defaults))
        for fd in order["handed"]:
            os.close(fd)
    else:
        _report(link, "adopted")

    # Unlike select, poll takes descriptors of any number.
    poll = select.poll()
    poll.register(link, select.POLLIN)
    poll.register(woken, select.POLLIN)
    told = b""
    while True:
        if link not in dict(poll.poll()):
            os.read(woken, 4096)
            _reap(link)
        elif news := _read(link):
            *inodes, told = (told + news).split(b"\n")
            shm.adopt(set(map(int, inodes)))
        else:
            break
    if told != b"!":
        _end(family, shm, link)


def _spawn(command: list[str], env: dict[str, str], output: list[int], defaults: set[signal.Signals]) -> str:
    for fd in output:
        os.set_inheritable(fd, False)
    moves = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(output, 1)]
    try:
        pid = os.posix_spawnp(command[0], command, env, file_actions=moves, setsid=True, setsigdef=defaults)
    except OSError as error:
        return f"failed {error.errno}"
    finally:
        for fd in set(output):
            os.close(fd)
    return f"started {pid}"


def _report(link: int, line: str) -> None:
    try:  # noqa: SIM105
        os.write(link, line.encode() + b"\n")
    except OSError:
        pass  # vguard is gone, which the next poll shows


def _reap(link: int) -> None:
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            _report(link, f"ended {child[0]} {os.waitstatus_to_exitcode(child[1])}")
    except ChildProcessError:
        pass


def _read(link: int) -> bytes:
    try:
        return os.read(link, 4096)
    except OSError:
        return b""


def _end(family: Descendants, shm: ShmFiles, link: int) -> None:
    deadline = time.monotonic() + KILL_TIMEOUT
    while (members := family.scan(thorough=True)) and time.monotonic() < deadline:
        shm.note([entry.pid for entry in members], thorough=True)
        for entry in members:
            send(entry, signal.SIGKILL)
        time.sleep(0.02)
        _reap(link)
    shm.remove()
