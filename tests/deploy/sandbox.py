"""What a container runtime sets up, from real namespaces."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.deploy.tools import tool
from tests.support import ROOT, wait_for

STRANGER = 54321  # has no entry in /etc/passwd
NO_HOME = dict.fromkeys(("HOME", "USER", "LOGNAME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR", "VGUARD_STATE_DIR"))


@functools.cache
def _refusal(bwrap):
    trial = [bwrap, "--ro-bind", "/", "/", "--unshare-pid", "--unshare-net", "--proc", "/proc", "true"]
    return subprocess.run(trial, capture_output=True, text=True).stderr if os.geteuid() == 0 else "not root"


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--no-new-privs", "--"]


def sandbox(folder, *more, uid=STRANGER, own_pids=True):
    """Words that run a command as `uid` and as PID 1, on a read-only root with its own /tmp, /run and /dev.

    `folder` is writable and given to `uid`. `more` are bubblewrap's options.
    Process ids that the stand-in records in here mean nothing outside: never signal them.
    """
    bwrap = tool("bwrap")
    if why := _refusal(bwrap):
        pytest.skip(f"needs root, for namespaces and another user: {why}")
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, uid, uid)
    words = [bwrap, "--ro-bind", "/", "/", "--dev", "/dev", "--chmod", "1777", "/dev/shm", "--unshare-ipc"]
    words += ["--perms", "1777", "--tmpfs", "/tmp", "--tmpfs", "/run", "--tmpfs", "/sys/fs/cgroup", "--chdir", "/"]
    if own_pids:
        words += ["--unshare-pid", "--as-pid-1", "--proc", "/proc"]
    # Python or the checkout may lie in a folder that only root can enter.
    needed = sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), ROOT, folder})
    closed = {next((up for up in reversed(path.parents) if not up.stat().st_mode & 1), None) for path in needed}
    for path in closed - {None}:
        words += ["--tmpfs", path]
    for path in needed:
        for parent in reversed(path.parents[:-1]):
            words += ["--dir", parent]
        words += ["--bind" if path == folder else "--ro-bind", path, path]
    return [*map(str, words), *map(str, more), "--", *as_user(uid)]


def init_of(pid):
    """The sandbox's first process, given bubblewrap's pid."""
    return wait_for(psutil.Process(pid).children, "the sandbox's first process")[0]


def inside(init, uid=STRANGER):
    """Words that run a command in the same sandbox, as `docker exec` does."""
    return ["nsenter", f"--target={init.pid}", "--mount", "--pid", "--net", "--root", "--wd", "--", *as_user(uid)]


def inner_pid(pid):
    """A process's id in its own PID namespace."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("NSpid:")).split()[-1])


def standin_processes(init, standin):
    """The stand-in's latest start, as this namespace sees it: API server, engine, workers, daemon."""
    by_inner_pid = {}
    for process in init.children(recursive=True):
        with contextlib.suppress(OSError):
            by_inner_pid[inner_pid(process.pid)] = process
    start = standin.starts[-1]
    return [by_inner_pid[pid] for pid in (start["pid"], *start["children"])]
