"""Figures as Markdown tables, and their places in docs/benchmarks.md."""

import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

Figures = dict[str, Any]

# The targets that several parts share.
LEAST_LOG_SPEED = 20  # MB/s, on ordinary logs
MOST_MEMORY = 65  # MB

MISSED = "**no**"
VERDICTS = {True: "yes", False: MISSED, None: "within the noise"}
PLACE = re.compile(r"<!-- (?!end )([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, with the range in brackets."""
    if not values:
        return ""
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return f"{median(values):.{digits}f}" + (f" ({low} to {high})" if low != high else "")


def column(trials: Sequence[Figures], key: str) -> list[float]:
    return [trial[key] for trial in trials if trial.get(key) is not None]


def ratio(trials: Sequence[Figures], above: str, below: str) -> float:
    """Taken within each trial, so that drift in the machine's speed cancels."""
    return median(trial[above] / trial[below] for trial in trials)


def table(head: Sequence[str], *body: Sequence[object]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (head, ["---"] * len(head), *body))


def targets(*rows: tuple[str, str, str, bool | None]) -> str:
    return table(("", "Measured", "Target", "Met"), *((*cells, VERDICTS[met]) for *cells, met in rows))


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    """`page` with each table between `<!-- NAME -->` and `<!-- end -->`. Other places stay as they are."""
    if homeless := sorted(tables.keys() - set(PLACE.findall(page))):
        raise SystemExit(f"The page has no place for a table. Add `<!-- {homeless[0]} -->` and `<!-- end -->`.")
    return PLACE.sub(
        lambda place: f"<!-- {place[1]} -->\n{tables[place[1]]}\n<!-- end -->" if place[1] in tables else place[0], page
    )
