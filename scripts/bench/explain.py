"""Speed and memory of `vguard explain`, on healthy traffic that ends in a crash.

Speeds are by CPU time, which a busy machine disturbs little. They stand beside a loop that only splits lines.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from scripts.bench import logs
from scripts.bench.effort import Effort
from scripts.bench.tables import LEAST_LOG_SPEED, MOST_MEMORY, VERDICTS, Figures, column, ratio, spread, table
from tests.diagnosis.logs import OOM, SERVING, as_bytes, crash
from tests.support.guard import VGUARD

TRIALS = 2
EXPLAIN = [VGUARD, "explain", "--json", "-"]
LINE_LOOP = [sys.executable, "-c", "import sys\nfor line in sys.stdin: pass"]


def read_with(command: list[str], sample: bytes, megabytes: float) -> tuple[float, float, bytes]:
    """MB/s, peak MB and the output of `command`."""
    repeats = logs.repeats(sample, megabytes)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(as_bytes(SERVING))
        for _ in range(repeats):
            process.stdin.write(sample)
        # From /proc, since a child's rusage starts at its parent's peak.
        peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        process.stdin.write(as_bytes(crash(OOM)))
        process.stdin.close()
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return repeats * len(sample) / 1e6 / (usage.ru_utime + usage.ru_stime), peak * 1024 / 1e6, output


def trial(sample: bytes, megabytes: float) -> Figures:
    speed, memory, output = read_with(EXPLAIN, sample, megabytes)
    if (cause := json.loads(output)["cause"]) != "gpu_oom":
        raise SystemExit(f"explain named {cause}, and the log ends in gpu_oom.")
    loop_speed, loop_memory, _ = read_with(LINE_LOOP, sample, megabytes)
    return {"speed": speed, "memory": memory, "loop speed": loop_speed, "loop memory": loop_memory}


def measure(effort: Effort) -> Figures:
    return {
        name: [trial(sample, effort.megabytes) for _ in range(effort.trials)]
        for name, sample in (logs.ordinary() | logs.collected()).items()
    }


def explained(figures: Figures) -> str:
    rows = []
    for name, trials in figures.items():
        speeds, memory = column(trials, "speed"), max(column(trials, "memory"))
        rows.append(
            (
                name,
                spread(speeds, 0),
                f"{ratio(trials, 'speed', 'loop speed'):.2f}",
                f"{memory:.0f}",
                f"{ratio(trials, 'memory', 'loop memory'):.1f}",
                VERDICTS[median(speeds) >= LEAST_LOG_SPEED and memory <= MOST_MEMORY],
            )
        )
    met = f"{LEAST_LOG_SPEED} MB/s within {MOST_MEMORY} MB"
    return table(("Log", "MB/s", "Share of the loop's speed", "Peak MB", "Times the loop's memory", met), *rows)


TABLES = {"explained": explained}
