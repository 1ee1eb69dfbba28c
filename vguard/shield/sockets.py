"""The public socket, which the shield owns, and the private address, where vLLM listens."""

import contextlib
import os
import socket
import tempfile

from vguard.core.launch import Endpoint

BACKLOG = 4096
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
