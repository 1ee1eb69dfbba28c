"""The last resort when the proxy keeps failing: bytes are copied between the user's port and vLLM's socket."""

import asyncio
import contextlib
import socket

from vguard.shield.config import TlsConfig
from vguard.shield.tls import server_context


async def start_relay(listener: socket.socket, address: str | int, tls: TlsConfig | None) -> asyncio.AbstractServer:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if isinstance(address, str):
                engine_reader, engine_writer = await asyncio.open_unix_connection(address)
            else:
                engine_reader, engine_writer = await asyncio.open_connection("127.0.0.1", address)
            await asyncio.gather(_copy(reader, engine_writer), _copy(engine_reader, writer))

    return await asyncio.start_server(connect, sock=listener.dup(), ssl=tls and server_context(tls), backlog=2048)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
