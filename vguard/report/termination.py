"""Kubernetes' termination log, which `kubectl describe pod` shows as the container's last message."""

import os
from contextlib import suppress
from pathlib import Path

from vguard.core.status import Notice
from vguard.core.text import printable
from vguard.report.reporter import Reporter

PATH = Path("/dev/termination-log")
# The kubelet keeps only the last 4096 bytes, and the cause stands first.
_LIMIT = 4096
_LINE_CHARACTERS = 1000


class TerminationLog(Reporter):
    def __init__(self, path: Path = PATH) -> None:
        self._path = path

    def notify(self, notice: Notice) -> None:
        if notice.kind != "give_up":
            return
        lines = [notice.text]
        if incident := notice.incident:
            lines = [f"{incident.cause}: {incident.summary}", notice.text, incident.advice]
        write_termination_log("\n".join(printable(line)[:_LINE_CHARACTERS] for line in lines if line), self._path)


def write_termination_log(text: str, path: Path = PATH) -> None:
    """The kubelet provides the file. Anywhere else there is none, and none is made."""
    message = "\n".join(printable(line) for line in text.split("\n"))
    whole_characters = message.encode()[: _LIMIT - 1].decode(errors="ignore")
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK), "wb") as file:
        file.write(whole_characters.encode() + b"\n")
