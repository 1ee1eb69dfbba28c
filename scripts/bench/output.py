"""How quickly output passes through, and whether all of it is scanned.

The scanner skips what it cannot keep up with, so a flood says nothing about it. It is tried apart, at a fixed rate.
"""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.bench import logs, writer
from scripts.bench.effort import Effort
from scripts.bench.tables import LEAST_LOG_SPEED, Figures, column, ratio, spread, table
from tests.support.guard import VGUARD

TRIALS = 2
PACED_SECONDS = 3  # the backlog then hides a shortfall of 7% at most
NOT_ALL_SCANNED = "read for diagnosis"  # in vguard's warnings of skipped output and of a fault in the scanner


def write_through(reader: list[str], folder: Path, sample: bytes, megabytes: float, rate: float) -> tuple[float, str]:
    """The MB/s that a writer reaches under `reader`, and what `reader` said."""
    log, result = folder / "log", folder / "result"
    log.write_bytes(sample)
    result.unlink(missing_ok=True)
    words = map(str, (*reader, sys.executable, writer.__file__, log, logs.repeats(sample, megabytes), rate, result))
    ran = subprocess.run(list(words), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if not result.exists():  # the status does not tell: to vguard, any exit is a failure
        raise SystemExit(f"The log was not written to its end:\n{ran.stderr}")
    return float(result.read_text()), ran.stderr


def trial(folder: Path, sample: bytes, megabytes: float) -> Figures:
    guard = [VGUARD, "--state-dir", str(folder), "--max-restarts", "0", "--log-level", "info", "run", "--"]
    speed, _ = write_through(guard, folder, sample, megabytes, math.inf)
    pipe, _ = write_through(["sh", "-c", '"$@" | cat', "sh"], folder, sample, megabytes, math.inf)
    paced, said = write_through(guard, folder, sample, LEAST_LOG_SPEED * PACED_SECONDS, LEAST_LOG_SPEED)
    # Keeping up by holding the writer back does not count.
    return {"speed": speed, "pipe": pipe, "scanned": NOT_ALL_SCANNED not in said and paced > 0.97 * LEAST_LOG_SPEED}


def measure(effort: Effort) -> Figures:
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as folder:
        return {
            name: [trial(Path(folder), sample, effort.megabytes) for _ in range(effort.trials)]
            for name, sample in (logs.ordinary() | logs.extreme()).items()
        }


def outputs(figures: Figures) -> str:
    rows = [
        (
            name,
            spread(column(trials, "speed"), 0),
            f"{ratio(trials, 'speed', 'pipe'):.2f}",
            f"{sum(column(trials, 'scanned'))} of {len(trials)}",
        )
        for name, trials in figures.items()
    ]
    scanned = f"Trials in which all was scanned at {LEAST_LOG_SPEED} MB/s"
    return table(("Log", "MB/s passed through", "Share of a plain pipe's speed", scanned), *rows)


TABLES = {"outputs": outputs}
