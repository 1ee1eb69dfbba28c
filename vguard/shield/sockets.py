"""The public socket, which the shield owns, and the private address, where vLLM listens."""

import asyncio
import contextlib
import os
import socket
import tempfile

from vguard.core.health import DEAD, health_in_error
from vguard.core.launch import Endpoint

BACKLOG = 4096
_REDIAL_SECONDS = 0.05
_MAX_PATH = 100  # a socket's path has room for 108 bytes


def listen(public: Endpoint) -> socket.socket:
    """Binds as vLLM would have."""
    family = socket.AF_UNIX if public.uds else socket.AF_INET6 if ":" in (public.host or "") else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(public.uds or (public.host or "", public.port))
        listener.listen(BACKLOG)
    except BaseException:
        listener.close()
        raise
    return listener


class PrivateAddress:
    """A socket file in a folder that only this user can enter; failing that, a port on the loopback interface."""

    def __init__(self, *, as_file: bool) -> None:
        self._folder = _private_folder() if as_file else None
        self._reservation: socket.socket | None = None
        self.address: str | int
        self.leftovers: tuple[str, ...] = ()
        if self._folder:
            self.address = os.path.join(self._folder, "vllm.sock")
            self.leftovers = (self.address, self._folder)
        else:
            # Bound but not listening: vLLM can still bind the port, and the kernel gives it to nobody else.
            self._reservation = socket.socket()
            self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._reservation.bind(("127.0.0.1", 0))
            self.address = self._reservation.getsockname()[1]

    def clear(self) -> None:
        """Before each start: vLLM cannot bind over an old socket file, and a cleaner may have taken the folder."""
        if self._folder:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            found = os.lstat(self._folder)
            if found.st_uid != os.geteuid() or found.st_mode & 0o077:
                raise PermissionError(f"{self._folder} is no longer private")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(str(self.address))

    def close(self) -> None:
        if self._reservation:
            self._reservation.close()


class Dialer:
    """Connects to vLLM. While its backlog is full or descriptors are lacking, callers wait in the order they came."""

    def __init__(self, address: str | int) -> None:
        self.closed = False  # this start of vLLM has ended, and the next may listen at the same address
        self._address = address
        self._turn = asyncio.Lock()

    async def connect(self) -> socket.socket:
        """Raises OSError only if nobody listens."""
        async with self._turn:
            while not self.closed:
                try:
                    return await self._dial()
                except OSError as error:
                    if health_in_error(error) in DEAD:
                        raise
                await asyncio.sleep(_REDIAL_SECONDS)
        raise ConnectionRefusedError

    async def _dial(self) -> socket.socket:
        made = socket.socket(socket.AF_UNIX if isinstance(self._address, str) else socket.AF_INET)
        try:
            made.setblocking(False)
            if isinstance(self._address, str):
                made.connect(self._address)  # asyncio would mistake a full backlog for a connection under way
            else:
                await asyncio.get_running_loop().sock_connect(made, ("127.0.0.1", self._address))
        except BaseException:
            made.close()
            raise
        return made


def _private_folder() -> str | None:
    for parent in (
        os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0],
        os.environ.get("TMPDIR"),
        "/tmp",
        "/dev/shm",
    ):
        if (
            parent
            and os.path.isabs(parent)
            and len(os.fsencode(parent)) + len("/vguard-12345678/vllm.sock") <= _MAX_PATH
        ):
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="vguard-", dir=parent)
    return None
