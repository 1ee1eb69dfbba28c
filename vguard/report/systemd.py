"""systemd's notify protocol: readiness, a status line, more time for a start or reload, and the watchdog."""

import os
import socket
from collections.abc import Mapping

from vguard.core.status import Status
from vguard.core.text import printable
from vguard.report.reporter import Reporter

# They address the service's main process. A child that had them could report in vguard's name.
OWN_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")

# systemd's deadline falls this long after vguard's own, so that a stuck start is diagnosed and not just killed.
_MARGIN = 120.0
_LONGEST_EXTENSION = 365 * 86400.0
# systemd drops a datagram of over 4096 bytes whole, READY=1 and all.
_STATUS_CHARACTERS = 500


class SystemdReporter(Reporter):
    """Silent without `NOTIFY_SOCKET`. `start_timeout` is how long a start may show no progress; 0 is for ever."""

    def __init__(self, environ: Mapping[str, str], start_timeout: float = 3600.0) -> None:
        self._address = environ.get("NOTIFY_SOCKET", "")
        self._watchdog = bool(environ.get("WATCHDOG_USEC")) and environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._extension = min(start_timeout + _MARGIN, _LONGEST_EXTENSION) if start_timeout else _LONGEST_EXTENSION
        self._socket: socket.socket | None = None
        # What systemd has received. A datagram that did not go out leaves these alone, so the next one repeats it.
        self._told: dict[str, str] = {}
        self._progress: tuple[object, ...] | None = None

    async def start(self) -> None:
        if not self._address:
            return
        if self._address[0] not in "/@":
            raise OSError(f"NOTIFY_SOCKET={printable(self._address)} is not a Unix socket, so systemd is told nothing")
        self._socket = _open()

    def show(self, status: Status) -> None:
        if self._socket is None:
            return
        facts = {"STATUS": status_line(status)}
        if status.state == "serving":
            facts["READY"] = "1"
        elif status.state in ("stopping", "stopped"):
            facts["STOPPING"] = "1"
        fields = {key: value for key, value in facts.items() if self._told.get(key) != value}

        progress = (status.state, status.restarts, status.stage, status.progressed_at)
        if status.state in ("starting", "restarting") and "READY" not in self._told and progress != self._progress:
            fields["EXTEND_TIMEOUT_USEC"] = str(int(self._extension * 1e6))
        elif status.reloading:  # `systemctl reload` has TimeoutStartSec= too. vguard's own limits end a stuck one
            fields["EXTEND_TIMEOUT_USEC"] = str(int(_MARGIN * 1e6))
        if self._watchdog:
            fields["WATCHDOG"] = "1"

        if fields and _send(self._socket, self._address, fields):
            self._told.update(facts)
            self._progress = progress

    async def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


def hand_over(environ: Mapping[str, str]) -> None:
    """Before vguard becomes vLLM (`--mode off`), which never reports: keep a `Type=notify` unit from killing it."""
    if address := environ.get("NOTIFY_SOCKET"):
        with _open() as sender:
            _send(sender, address, {"READY": "1", "WATCHDOG_USEC": "0", "STATUS": "unguarded: --mode is off"})


def status_line(status: Status) -> str:
    line: str = status.state
    if status.state == "serving":
        if status.degraded:
            line += ", degraded: " + ", ".join(change.name for change in status.degraded)
        if status.restarts and status.incidents:
            line += f" (restarts: {status.restarts}, last cause: {status.incidents[-1].cause})"
    elif details := "; ".join(part for part in (status.reason, status.stage) if part):
        line = details if details.startswith(line) else f"{line}: {details}"
    return printable(line)[:_STATUS_CHARACTERS]


def _open() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _send(sender: socket.socket, address: str, fields: Mapping[str, str]) -> bool:
    message = "\n".join(f"{key}={value}" for key, value in fields.items())
    try:
        sender.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)
    except OSError:  # its queue is full, or it is re-executing
        return False
    return True
