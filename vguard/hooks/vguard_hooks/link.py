"""This process's connection to vguard: one JSON object on each line. `engine/hooks.py` has the other end."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any

SETUP: dict[str, Any] = json.loads(os.environ.get("VGUARD_HOOKS") or "{}")

_connection: socket.socket | None = None


def _forget() -> None:
    """A forked child makes a connection of its own."""
    global _connection
    if _connection:
        _connection.close()
    _connection = None


os.register_at_fork(after_in_child=_forget)


def _connected() -> socket.socket:
    global _connection
    if _connection is None:
        made = socket.socket(socket.AF_UNIX)
        made.settimeout(None)
        made.connect("\0" + SETUP["socket"])
        made.sendall(_line({"name": multiprocessing.current_process().name}))
        _connection = made
    return _connection


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def tell(**fields: Any) -> None:
    _connected().sendall(_line(fields))


def orders() -> Iterator[dict[str, Any]]:
    """Connects at once. It ends when vguard closes the connection."""
    connection = _connected()

    def read() -> Iterator[dict[str, Any]]:
        unread = b""
        while data := connection.recv(2**16):
            *lines, unread = (unread + data).split(b"\n")
            yield from map(json.loads, lines)

    return read()


def wait_for_release() -> None:
    """In a process that has nothing else to take orders."""
    with contextlib.suppress(OSError):
        for order in orders():
            tell(answer=None)
            if "release" in order:
                return
    threading.Event().wait()  # only an order releases, not the loss of the connection
