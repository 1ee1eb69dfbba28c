"""vguard's own lines: what the modules log, as the operator sees it on stderr."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from vguard.core.status import Incident
from vguard.core.text import printable

LONGEST_LINE = 2000
MOST_EVIDENCE = 4
# Gives what stands before a line of this task, if that is about another vLLM than the current one.
SUBJECT: ContextVar[Callable[[], str]] = ContextVar("subject", default=str)


class _ConsoleHandler(logging.Handler):
    def __init__(self, write: Callable[[bytes], None], scrub: Callable[[str], str]) -> None:
        super().__init__()
        self._write, self._scrub = write, scrub

    def emit(self, record: logging.LogRecord) -> None:
        label = "debug: " if record.levelno == logging.DEBUG else ""
        label += SUBJECT.get()()
        self._write(f"vguard: {label}{printable(self._scrub(record.getMessage()))[:LONGEST_LINE]}\n".encode())


def log_to(write: Callable[[bytes], None], level: str, scrub: Callable[[str], str] = str) -> None:
    """From now on, each record of vguard's goes to `write` as one line, and to no earlier destination."""
    logger = logging.getLogger("vguard")
    logger.handlers = [_ConsoleHandler(write, scrub)]
    logger.setLevel(level.upper())


@contextlib.contextmanager
def also_logging_to(write: Callable[[str], None] | None, scrub: Callable[[str], str]) -> Iterator[None]:
    """Meanwhile, `write` gets each line too, without vguard's prefix."""
    logger = logging.getLogger("vguard")
    handler = _ConsoleHandler(
        lambda line: write(line.decode().removeprefix("vguard: ").rstrip()) if write else None, scrub
    )
    handler.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def incident_lines(incident: Incident) -> Iterator[str]:
    when = {"startup": " at start", "serving": " while serving", None: ""}[incident.phase]
    yield f"cause: {incident.cause}{when}: {incident.summary}"
    seen = [*(evidence.text for evidence in incident.evidence), *incident.details]
    for text in seen[:MOST_EVIDENCE]:
        yield f"  evidence: {text}"
    if incident.advice:
        yield f"  advice: {incident.advice}"
    yield f"next: {incident.action}"
    for change in incident.changes:
        yield f"change {change}"
