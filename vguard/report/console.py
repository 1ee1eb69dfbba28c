"""vguard's own lines."""

from collections.abc import Callable, Iterator

from vguard.core.status import Incident
from vguard.core.text import printable

LONGEST_LINE = 2000
MOST_EVIDENCE = 4


class Console:
    def __init__(self, write: Callable[[bytes], None], scrub: Callable[[str], str]) -> None:
        self._write, self._scrub = write, scrub

    def say(self, text: str) -> None:
        """From any thread."""
        self._write(f"vguard: {printable(self._scrub(text))[:LONGEST_LINE]}\n".encode())


def incident_lines(incident: Incident) -> Iterator[str]:
    when = {"startup": " at start", "serving": " while serving", None: ""}[incident.phase]
    yield f"cause: {incident.cause}{when}: {incident.summary}"
    for evidence in incident.evidence[:MOST_EVIDENCE]:
        yield f"  evidence: {evidence.text}"
    if incident.advice:
        yield f"  advice: {incident.advice}"
    yield f"next: {incident.action}"
    for change in incident.changes:
        yield f"change {change}"
