"""The socket behind `vguard reload`, `restart`, `stop` and `reset`, for the instance's owner and root alone.

A client sends one line: a word, then perhaps a space and a JSON object. It gets JSON objects, one on each line: any
number with `progress` (null as a sign of life), then the answer. `status` is answered too, for when the status file
cannot be written.
"""

import asyncio
import contextlib
import hashlib
import json
import math
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vguard.aio import BackgroundJobs, in_thread
from vguard.core.documents import Document
from vguard.host.peer import peer_user
from vguard.store import paths

if TYPE_CHECKING:
    from vguard.store.instance import InstanceStore

VERBS = ("reload", "restart", "stop", "reset")

_TIMEOUT = 10.0
_CHECK_TIMEOUT = 40.0  # of silence, such as for the preflight of a restart
_SIGN_OF_LIFE = 2.0
_LONGEST_LINE = 2**20
_RECHECK = 2.0


@dataclass(frozen=True)
class Order:
    verb: str
    words: tuple[str, ...] | None = field(default=None, repr=False)  # vLLM's new arguments
    waits: bool = False
    skip_check: frozenset[str] = frozenset()  # rules to leave out, beside those that the instance does


@dataclass(frozen=True)
class OrderResult:
    text: str
    status: int = 0  # for the command to exit with


Handler = Callable[[Order, Callable[[str], None]], Awaitable[OrderResult]]  # it is also given where progress goes


class NobodyListens(Exception):
    """No vguard has this instance, as far as can be told from here."""


class ControlDeclined(Exception):
    """A vguard is there, and the request did not go through."""


class EndedMeanwhile(ControlDeclined):
    """It took the order, and was gone before it answered."""


async def serve_control(store: "InstanceStore", handler: Handler) -> None:
    """Runs until cancelled. An order is carried out to its end, also if its client leaves."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(reply: Document) -> None:
            if not writer.is_closing() and writer.transport.get_write_buffer_size() < _LONGEST_LINE:
                writer.write(json.dumps(reply).encode() + b"\n")

        async def show_life() -> None:
            while True:
                await asyncio.sleep(_SIGN_OF_LIFE)
                send({"progress": None})

        jobs = BackgroundJobs()
        try:
            line = await asyncio.wait_for(reader.readline(), _TIMEOUT)
            if b" {" in line:  # an earlier vguard's command sends no object, and reads one line only
                jobs.start("answering an order", show_life)
            send(await _reply(line, peer_user(writer.get_extra_info("socket")), store, handler, send))
            await asyncio.wait_for(writer.drain(), _TIMEOUT)
            if line.startswith(b"stop "):  # the client waits for the end of the connection, which is vguard's own
                await reader.read(1)
        except (OSError, ValueError, asyncio.TimeoutError):
            pass  # the client left, stalled or sent too much
        finally:
            jobs.cancel()
            writer.close()

    path = store.folder / paths.CONTROL
    while True:
        # The folder may be on a mount that hangs, so it is touched only from a thread.
        listener, identity = await in_thread(lambda: _listen(store.folder), thread_timeout=math.inf)
        server = await asyncio.start_server(answer, sock=listener, limit=_LONGEST_LINE)
        try:
            while identity is None or await in_thread(lambda: _identity(path), thread_timeout=math.inf) == identity:
                await asyncio.sleep(_RECHECK)
        finally:
            server.close()


async def _reply(
    line: bytes, user: int, store: "InstanceStore", handler: Handler, send: Callable[[Document], None]
) -> Document:
    verb, _, rest = line.decode().strip().partition(" ")
    if verb == "status":
        return {"status": store.document}
    if user not in (0, os.geteuid()):
        return {"error": "only its owner and root may do that"}
    if verb not in VERBS:
        return {"error": "it does not know that request"}
    try:
        fields = json.loads(rest or "{}")
        words = None if fields.get("words") is None else tuple(map(str, fields["words"]))
        asked = Order(verb, words, bool(fields.get("waits")), frozenset(map(str, fields.get("skip_check", ()))))
        result = await handler(asked, lambda text: send({"progress": text}))
    except ControlDeclined as declined:
        return {"error": str(declined)}
    except Exception as error:
        return {"error": f"it failed with {type(error).__name__}"}
    return {"message": result.text, "exit_status": result.status}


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


def order(folder: Path, what: Order, progress: Callable[[str], None] = lambda text: None) -> OrderResult:
    """Have the vguard that runs in `folder` do `what`, and return its answer."""
    # Without the object, an earlier vguard that still runs understands it too.
    details = {"words": what.words, "waits": what.waits, "skip_check": sorted(what.skip_check)}
    fields = f" {json.dumps(details)}" if any(details.values()) else ""
    if len(fields) >= _LONGEST_LINE - len(what.verb):
        raise ControlDeclined("the arguments are longer than 1 MiB; put them in a --config file")
    timeout = _TIMEOUT if what.verb == "reset" else _CHECK_TIMEOUT
    reply = _ask(folder, what.verb + fields, timeout, progress)
    return OrderResult(str(reply.get("message", "")), int(reply.get("exit_status", 0)))


def live_status(folder: Path) -> Document | None:
    try:
        document = _ask(folder, "status", _TIMEOUT, print).get("status")
    except (NobodyListens, ControlDeclined):
        return None
    return document if isinstance(document, dict) else None


def _ask(folder: Path, line: str, timeout: float, progress: Callable[[str], None]) -> Document:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
        connection.settimeout(_TIMEOUT)
        try:
            _connect(connection, folder)
            connection.sendall(line.encode() + b"\n")
            connection.settimeout(timeout)
            while "progress" in (reply := json.loads(answers.readline(_LONGEST_LINE))):
                if reply["progress"] is not None:
                    progress(str(reply["progress"]))
            if line.startswith("stop ") and "error" not in reply:
                with contextlib.suppress(ConnectionError):
                    answers.read()
        except (TimeoutError, BlockingIOError):
            raise ControlDeclined(f"it did not answer in {connection.gettimeout():g} s; is it stopped?") from None
        except (OSError, ValueError, TypeError):
            raise EndedMeanwhile("it closed the connection without an answer") from None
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
