"""`vguard explain`: the root cause and the remedy, from a saved log."""

import sys

import click

from vguard.cli.output import show, show_json, wrap_width
from vguard.cli.views.explain import explain_document, explain_text
from vguard.core.exits import Refusal
from vguard.diagnosis.scanner import LogScanner
from vguard.launch.secrets import Scrubber
from vguard.logfile import read_log
from vguard.settings import Settings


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
        show_json(explain_document(diagnosis, scanner, scrub))
    else:
        show(explain_text(diagnosis, scanner, scrub, wrap_width()))
