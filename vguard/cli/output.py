"""How the commands write to stdout: text, JSON and tables."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime

import click

from vguard.core.documents import Document
from vguard.core.text import printable

_WIDEST = 120


def show(text: str) -> None:
    """Prints `text`. Characters that stdout cannot encode are escaped, and colour is kept only on a terminal."""
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    colour = _is_terminal() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), color=colour)


def show_json(document: Document) -> None:
    show(json.dumps(document, indent=2))


def wrap_width() -> int | None:
    """The column to wrap at. None unless stdout is a terminal, so that a pipe gets whole sentences to search."""
    return min(shutil.get_terminal_size().columns, _WIDEST) if _is_terminal() else None


def _is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def table(rows: Sequence[Sequence[str]], *, align: Sequence[str] | None = None, markdown: bool = False) -> list[str]:
    """The table's lines. `align` has "left" or "right" for each column. In Markdown, the first row is the header."""
    if not rows:
        return []
    from tabulate import tabulate  # saves `check` about 40 ms when it prints no table

    text = tabulate(
        [[printable(cell) for cell in row] for row in rows],
        headers="firstrow" if markdown else (),
        tablefmt="github" if markdown else "plain",
        colalign=align,
        disable_numparse=True,
    )
    return text.split("\n")


def local_time(epoch: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(epoch).astimezone().strftime(form)
    except (OverflowError, OSError, ValueError):
        return "unknown"
