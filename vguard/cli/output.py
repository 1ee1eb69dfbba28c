"""How the commands write text, JSON and tables."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from datetime import datetime
from typing import TextIO

import click

from vguard.core.documents import Document
from vguard.core.text import printable

PREFIX = "vguard: "
_WIDEST = 120
_NARROWEST = 24  # of wrapped text


def show(text: str) -> None:
    """Prints `text`. Characters that stdout cannot encode are escaped, and colour is kept only on a terminal."""
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    colour = wrap_width() is not None and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), color=colour)


def show_json(document: Document) -> None:
    show(json.dumps(document, indent=2))


def tell(line: str) -> None:
    """One of vguard's own lines, on stderr."""
    for part in wrap(line, _width_of(sys.stderr), PREFIX, PREFIX + "  "):
        click.echo(part.encode(), err=True)


def wrap_width() -> int | None:
    """The column to wrap at. None unless stdout is a terminal, so that a pipe gets whole sentences to search."""
    return _width_of(sys.stdout)


def _width_of(stream: TextIO | None) -> int | None:
    if stream is None or not stream.isatty():
        return None
    given = os.environ.get("COLUMNS", "")
    columns = int(given) if re.fullmatch("[0-9]{1,4}", given) else os.get_terminal_size(stream.fileno()).columns
    return min(columns or 80, _WIDEST)


def wrap(text: str, width: int | None, first: str = "", rest: str | None = None) -> list[str]:
    """The lines of `text`, the first after `first` and the others after `rest` or as many spaces."""
    if width is None:
        return [first + printable(text)]
    # Flags and paths stay whole, so that they can be copied.
    return textwrap.wrap(
        printable(text),
        max(width, len(first) + _NARROWEST),
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_on_hyphens=False,
        break_long_words=False,
    ) or [first.rstrip()]


def wrapped_table(rows: Sequence[Sequence[str]], width: int | None, *, has_header: bool = False) -> list[str]:
    """A table whose last column is prose. That is wrapped in its column or, if little room is left, below its row."""
    whole = table(rows)
    if width is None or all(len(line) <= width for line in whole):
        return whole
    starts = table([row[:-1] for row in rows])
    column = max(map(len, starts)) + 2
    lines = []
    for start, (*_, prose) in zip(starts, rows, strict=True):
        if column + max([_NARROWEST, *map(len, prose.split())]) <= width:
            lines += wrap(prose, width, start.ljust(column))
        elif prose and not (has_header and not lines):
            lines += [start, *wrap(prose, width, "  ")]
        else:
            lines.append(start)
    return lines


def table(rows: Sequence[Sequence[str]], *, align: Sequence[str] | None = None) -> list[str]:
    """The table's lines. `align` has "left" or "right" for each column."""
    if not rows:
        return []
    from tabulate import tabulate  # saves `check` about 40 ms when it prints no table

    text = tabulate(
        [[printable(cell) for cell in row] for row in rows],
        tablefmt="plain",
        colalign=align,
        disable_numparse=True,
    )
    return text.split("\n")


def local_time(epoch: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(epoch).astimezone().strftime(form)
    except (OverflowError, OSError, ValueError):
        return "unknown"
