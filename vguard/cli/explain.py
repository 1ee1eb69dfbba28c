"""`vguard explain`: the root cause and the remedy, from a saved log."""

import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import click

from vguard.core.exits import Refusal
from vguard.core.failure import Cause, Diagnosis
from vguard.core.text import printable
from vguard.diagnosis.scanner import LogScanner
from vguard.launch.secrets import Scrubber
from vguard.logfile import read_log
from vguard.settings import Settings

_WHEN = {"startup": " at start", "serving": " while serving", None: ""}


@click.command("explain")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("file")
@click.pass_obj
def command(settings: Settings, as_json: bool, file: str) -> None:
    """Name the root cause of the last failure in a saved log.

    FILE holds vLLM's stdout and stderr, and may be compressed; `-` is standard input.
    """
    if file == "-" and sys.stdin is not None and sys.stdin.isatty():
        raise Refusal("standard input is a terminal. Pipe a log in: `docker logs NAME 2>&1 | vguard explain -`.")
    scanner = LogScanner()
    for chunk in read_log(file):
        scanner.feed(chunk)
    scanner.finish()
    diagnosis, scrub = scanner.diagnose(), Scrubber(None)
    if as_json or settings.json:
        click.echo(json.dumps(_document(diagnosis, scanner, scrub), indent=2))
        return
    text = "\n".join(_report(diagnosis, scanner, scrub))
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _document(diagnosis: Diagnosis, scanner: LogScanner, scrub: Callable[[str], str]) -> dict[str, Any]:
    return {
        "schema": 1,
        "cause": diagnosis.cause.value,
        "phase": diagnosis.phase,
        "summary": scrub(diagnosis.summary),
        "evidence": [{"line": item.line, "text": scrub(item.text)} for item in diagnosis.evidence],
        "remedy": diagnosis.advice,
        "earlier_failures": {cause.value: count for cause, count in scanner.earlier_failures().items()},
    }


def _report(diagnosis: Diagnosis, scanner: LogScanner, scrub: Callable[[str], str]) -> Iterator[str]:
    yield f"Cause: {diagnosis.cause}{_WHEN[diagnosis.phase]}"
    yield from _paragraph(printable(scrub(diagnosis.summary)))
    if diagnosis.cause is Cause.NONE and not diagnosis.evidence and not scanner.milestones and not scanner.is_up:
        yield from _paragraph("Nothing in it looks like vLLM's output.")
    if diagnosis.evidence:
        yield "\nEvidence:"
        for item in diagnosis.evidence:
            yield f"  line {item.line}: {printable(scrub(item.text))}"
    yield "\nRemedy:" if diagnosis.cause is not Cause.NONE else "\nNote:"
    yield from _paragraph(printable(diagnosis.advice))
    if earlier := scanner.earlier_failures():
        total, counts = sum(earlier.values()), ", ".join(f"{count} {cause}" for cause, count in earlier.items())
        yield f"\n{total} earlier failure{'s' if total > 1 else ''} in this log: {counts}."
    if scanner.recovered:
        yield "\nvLLM served again after this failure."


def _paragraph(text: str) -> list[str]:
    """Wrapped only on a terminal, so that a pipe gets whole sentences to search."""
    if sys.stdout is None or not sys.stdout.isatty():
        return [f"  {text}"]
    width = max(min(shutil.get_terminal_size().columns, 120), 40)
    return textwrap.wrap(
        text, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
