"""Who is at the other end of a Unix socket."""

import socket
import struct


def peer_user(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")
    user: int = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[1]
    return user
