"""The socket behind `vguard restart` and `vguard reset`, for the instance's owner and root alone.

A client sends one word and a newline, and gets one JSON object. `status` is answered too, for when the
status file cannot be written.
"""

import asyncio
import contextlib
import hashlib
import json
import math
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vguard.aio import in_thread
from vguard.core.documents import Document
from vguard.host.peer import peer_user
from vguard.store import paths

if TYPE_CHECKING:
    from vguard.store.instance import InstanceStore

Order = Literal["restart", "reset"]
Handler = Callable[[Order], str]

_TIMEOUT = 10.0
_LARGEST_ANSWER = 2**20
_RECHECK = 2.0


class NobodyListens(Exception):
    """No vguard has this instance, as far as can be told from here."""


class ControlDeclined(Exception):
    """A vguard is there, and the request did not go through."""


async def serve_control(store: "InstanceStore", handler: Handler) -> None:
    """Runs until cancelled. `handler` runs on the loop, and returns a line for the person who asked."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            word = await asyncio.wait_for(reader.readline(), _TIMEOUT)
            reply = _reply(word.strip(), peer_user(writer.get_extra_info("socket")), store, handler)
            writer.write(json.dumps(reply).encode() + b"\n")
            await asyncio.wait_for(writer.drain(), _TIMEOUT)
        except (OSError, ValueError, asyncio.TimeoutError):
            pass  # the client left, stalled or sent too much
        finally:
            writer.close()

    path = store.folder / paths.CONTROL
    while True:
        # The folder may be on a mount that hangs, so it is touched only from a thread.
        listener, identity = await in_thread(lambda: _listen(store.folder), thread_timeout=math.inf)
        server = await asyncio.start_server(answer, sock=listener, limit=64)
        try:
            while identity is None or await in_thread(lambda: _identity(path), thread_timeout=math.inf) == identity:
                await asyncio.sleep(_RECHECK)
        finally:
            server.close()


def _reply(word: bytes, user: int, store: "InstanceStore", handler: Handler) -> Document:
    if word == b"status":
        return {"status": store.document}
    if user not in (0, os.geteuid()):
        return {"error": "only its owner and root may do that"}
    if word not in (b"restart", b"reset"):
        return {"error": "it does not know that request"}
    try:
        return {"message": handler("restart" if word == b"restart" else "reset")}
    except ControlDeclined as declined:
        return {"error": str(declined)}
    except Exception as error:
        return {"error": f"it failed with {type(error).__name__}"}


def _listen(folder: Path) -> tuple[socket.socket, tuple[int, int] | None]:
    """A bound socket, and the identity of its file if it has one. It has none if it is an abstract socket."""
    path = folder / paths.CONTROL
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _short_path(folder) as address:
            path.unlink(missing_ok=True)
            listener.bind(address)
            path.chmod(0o600)  # safe after bind, since nobody can connect until it listens
        return listener, _identity(path)
    except OSError:
        listener.close()
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_abstract_name(folder))
    except OSError:
        listener.close()
        raise
    return listener, None


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.lstat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """A socket's address holds 107 bytes; a folder's path can be longer."""
    path = str(folder / paths.CONTROL)
    if len(os.fsencode(path)) <= 107:
        yield path
        return
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{paths.CONTROL}"
    finally:
        os.close(descriptor)


def _abstract_name(folder: Path) -> str:
    """The address to use if the folder is read-only, or its file system has no sockets."""
    return "\0vguard/" + hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]


def order(folder: Path, what: Order) -> str:
    """Have the vguard that runs in `folder` do `what`, and return its answer."""
    return str(_ask(folder, what).get("message", ""))


def live_status(folder: Path) -> Document | None:
    try:
        document = _ask(folder, "status").get("status")
    except (NobodyListens, ControlDeclined):
        return None
    return document if isinstance(document, dict) else None


def _ask(folder: Path, word: str) -> Document:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        try:
            _connect(connection, folder)
            connection.sendall(word.encode() + b"\n")
            with connection.makefile("rb") as answers:
                reply = json.loads(answers.readline(_LARGEST_ANSWER))
        except (TimeoutError, BlockingIOError):
            raise ControlDeclined(f"it did not answer in {_TIMEOUT:g} s; is it stopped?") from None
        except (OSError, ValueError):
            raise ControlDeclined("it closed the connection without an answer") from None
    if not isinstance(reply, dict) or "error" in reply:
        raise ControlDeclined(str(reply["error"]) if isinstance(reply, dict) else "its answer made no sense")
    return reply


def _connect(connection: socket.socket, folder: Path) -> None:
    try:
        with _short_path(folder) as address:
            connection.connect(address)
        return
    except PermissionError:
        raise ControlDeclined("only its owner and root may do that") from None
    except (TimeoutError, BlockingIOError):
        raise
    except OSError:
        pass
    try:
        connection.connect(_abstract_name(folder))
    except ConnectionRefusedError:
        raise NobodyListens from None
    # Anyone can take an abstract name, so only the users who could have written the folder are believed.
    if peer_user(connection) not in (0, os.geteuid(), folder.stat().st_uid):
        raise NobodyListens
