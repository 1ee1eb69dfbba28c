"""Accepts as many clients as can be carried. The others stay in the kernel's listen queue, where they cost nothing."""

import asyncio
import contextlib
import fcntl
import select
import socket
import sys
import termios
from collections.abc import Callable, Coroutine
from typing import Any

_RETRY_SECONDS = 0.1
_BATCH = 64  # accepted in one turn of the loop, so that a flood does not hold up the answers under way


class ClientSocket(socket.socket):
    """Gives its place back when it is closed, whoever closes it."""

    on_close: Callable[[], None] | None = None

    def close(self) -> None:
        super().close()
        if on_close := self.on_close:
            self.on_close = None
            on_close()

    def hang_up(self) -> None:
        """The transport that owns the socket notices this, and closes it."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def unsent(self) -> int:
        """The bytes that the kernel holds for the client."""
        try:
            return int.from_bytes(fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        except (OSError, ValueError):
            return 0


class Acceptor:
    def __init__(
        self, listener: socket.socket, capacity: int, serve: Callable[[ClientSocket], Coroutine[Any, Any, None]]
    ) -> None:
        """`serve` hands the socket to a transport. If it raises OSError, as after a failed handshake, that is all."""
        self.capacity = capacity
        self.clients: set[ClientSocket] = set()
        self._listener = listener
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._paused = True
        self._closed = False
        listener.setblocking(False)
        self._resume()

    @property
    def keeps_clients_waiting(self) -> bool:
        queue = select.poll()
        queue.register(self._listener, select.POLLIN)
        return len(self.clients) >= self.capacity and bool(queue.poll(0))

    def close(self) -> None:
        """Leaves the listener open."""
        self._closed = True
        self._pause()
        for client in self.clients:
            client.hang_up()

    def _pause(self) -> None:
        if not self._paused:
            self._paused = True
            self._loop.remove_reader(self._listener)

    def _resume(self) -> None:
        if self._paused and not self._closed:
            self._paused = False
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_BATCH):
            if len(self.clients) >= self.capacity:
                self._pause()
                return
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors or memory after all; the client stays in the queue
                self._pause()
                self._loop.call_later(_RETRY_SECONDS, self._resume)
                return
            self._admit(ClientSocket(fileno=accepted.detach()))

    def _admit(self, client: ClientSocket) -> None:
        def leave() -> None:
            self.clients.remove(client)
            self._resume()

        async def serve() -> None:
            try:
                await self._serve(client)
            except OSError:
                self._loop.call_soon(client.close)  # after its transport, if it got one, has let go of it

        client.on_close = leave
        self.clients.add(client)
        task = asyncio.create_task(serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
