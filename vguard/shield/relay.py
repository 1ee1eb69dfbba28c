"""The last resort when the proxy keeps failing: bytes are copied between the user's port and vLLM's socket.

It runs in the supervisor, so it works even if no process can be started.
"""

import asyncio
import contextlib
import resource
import socket

from vguard.shield.acceptor import Acceptor, ClientSocket
from vguard.shield.capacity import raise_open_file_limit
from vguard.shield.config import ProxyConfig
from vguard.shield.sockets import Dialer
from vguard.shield.tls import server_context

_SUPERVISOR_DESCRIPTORS = 128


class Relay:
    def __init__(self, listener: socket.socket, address: str | int, config: ProxyConfig) -> None:
        self._dialer = Dialer(address)
        self._context = server_context(config.tls) if config.tls else None
        self._users_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        pairs = max((raise_open_file_limit() - _SUPERVISOR_DESCRIPTORS) // 2, 1)
        self._acceptor = Acceptor(listener, min(pairs, config.limits.connections), self._serve)

    def lead_to(self, address: str | int) -> None:
        """For connections that come from now on."""
        self._dialer = Dialer(address)

    def close(self) -> None:
        self._acceptor.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._users_limit)  # the next vLLM inherits it

    async def _serve(self, client: ClientSocket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), client, ssl=self._context
        )
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            engine_reader, engine_writer = await asyncio.open_connection(sock=await self._dialer.connect())
            await asyncio.gather(_copy(reader, engine_writer), _copy(engine_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
