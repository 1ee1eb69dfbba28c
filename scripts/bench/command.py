"""The command line. scripts/bench.sh installs what it needs, and isolates real vLLM."""

import argparse
import compileall
import json
import os
from pathlib import Path

from scripts.bench import busy, check, explain, idle, outage, outage_report, output, shield
from scripts.bench.effort import Effort
from scripts.bench.tables import MISSED, Figures, with_tables
from tests.support import ROOT

PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/outage.svg"
PARTS = {
    "outage": outage,
    "idle": idle,
    "busy": busy,
    "output": output,
    "check": check,
    "explain": explain,
    "shield": shield,
}
GROUPS = {"overhead": ("idle", "busy")}
ONLY = {"overhead": ("idle", "busy", "output"), "faults": ("outage",)}
DEFAULT = (*ONLY["overhead"], *ONLY["faults"])
STEADY = ("check", "explain")  # noise cannot make these miss a target, so a miss fails the run


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse(words: list[str] | None) -> argparse.Namespace:
    names = ", ".join([*PARTS, *GROUPS])
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh",
        description="Takes the figures of docs/benchmarks.md. Run it on a quiet machine.",
        epilog=f"The exit status is 1 if {' or '.join(STEADY)} misses a target.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{names} (idle and busy). Default: {', '.join(DEFAULT)}")
    add("--write", action="store_true", help="put the tables of these parts in docs/")
    add("--trials", "--rounds", type=positive, metavar="N", help="repeats of each figure. Default: 2 or 3, by part")
    add("--seconds", type=positive, metavar="N", help="how long idle, busy and shield watch real vLLM")
    add("--megabytes", type=positive, metavar="N", default=Effort.megabytes, help="of each log for output and explain")
    add("--json", type=Path, default=ROOT / "build/bench.json", help="where the last trials of each part are kept")
    add("--only", choices=ONLY, help="measure this half of the default parts, and take the other from the --json file")
    options = parser.parse_intermixed_args(words)
    if options.only and options.parts:
        parser.error("give either parts or --only")
    named = [part for word in options.parts for part in GROUPS.get(word, [word])]
    if unknown := [part for part in named if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {names}")
    options.parts = list(dict.fromkeys(named or ONLY.get(options.only, DEFAULT)))
    return options


def kept_figures(path: Path) -> dict[str, Figures]:
    try:
        return dict(json.loads(path.read_text("utf-8")))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Delete it, or give another --json.") from None


def show(name: str, figures: Figures, *, write: bool) -> bool:
    """Prints a part's tables, and tells whether all its targets were met."""
    tables = {place: make(figures) for place, make in PARTS[name].TABLES.items()}
    print(*tables.values(), sep="\n\n", end="\n\n", flush=True)
    if write:
        PAGE.write_text(with_tables(PAGE.read_text("utf-8"), tables), "utf-8")
        if name == "outage":
            outage_report.draw(figures, CHART)
    return not any(MISSED in table for table in tables.values())


def main(words: list[str] | None = None) -> None:
    options = parse(words)
    kept, missed = kept_figures(options.json), []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, so compiling must not be timed.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(ROOT / "vguard", quiet=1)
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.\n", flush=True)

    for name in options.parts:
        part = PARTS[name]
        kept[name] = part.measure(Effort(options.trials or part.TRIALS, options.seconds, options.megabytes))
        options.json.write_text(json.dumps(kept, indent=1), "utf-8")
        if not show(name, kept[name], write=options.write) and name in STEADY:
            missed.append(name)
    for name in DEFAULT:
        if options.only and name in kept and name not in options.parts:
            show(name, kept[name], write=options.write)
    if missed:
        raise SystemExit(f"A target was missed in: {', '.join(missed)}.")
