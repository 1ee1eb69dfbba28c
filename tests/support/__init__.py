"""Small tools that many tests share."""

import contextlib
import itertools
import logging
import os
import socket
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]

# Between Ray's ports and the kernel's, with a block for each worker, so that no two tests race for a port.
_FIRST = 20000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 12 * 1000
_ports = (_FIRST + number % 1000 for number in itertools.count(os.getpid() * 101))


def wait_for(condition, what, timeout=60):
    """The first true value of `condition()`. The time limit only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def console_lines(lines):
    """Adds to `lines` what vguard would print at its default level."""
    logger, handler = logging.getLogger("vguard"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def free_port():
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", next(_ports)))
            except OSError:
                continue
            return probe.getsockname()[1]


def is_running(process):
    """Whether a `psutil.Process` still runs; a zombie does not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shared_file(name):
    """A file of the outside data beside the checkout; skips the test without it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"outside data is absent: ../shared/{name}")
    return path
