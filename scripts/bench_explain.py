#!/usr/bin/env python3
"""Speed and memory of `vguard explain` on a large log. Usage: scripts/bench_explain.py [--megabytes N]

Each log is healthy traffic with a crash at its end, fed through a pipe. Speeds are by the reader's CPU time, so that
a busy machine disturbs them little, and stand beside those of a Python loop that only splits the same bytes into lines.
Exits with 1 if an answer is wrong, or if a log is read at under 50 MB/s or in over 100 MB.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.diagnosis.logs import ANSWERED, API, OOM, SERVING, as_bytes, crash, logged, stats, traceback, traffic

EXPLAIN = [sys.executable, "-c", "from vguard.cli.main import main; main()", "explain", "--json", "-"]
LINE_LOOP = [sys.executable, "-c", "import sys\nfor line in sys.stdin: pass"]
LEAST_SPEED, MOST_MEMORY = 50, 100


def samples():
    busy = traffic(20_000)
    yield "access log and throughput lines", [*[ANSWERED] * 9, *stats()] * 2000
    yield "with request logging", busy
    yield "the same, from the journal", [f"Jun 03 09:15:41 gpu-7 vllm[42]: {line}" for line in busy]
    yield "the same, as Docker's JSON", [json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in busy]
    rejected = traceback("ValueError: This model's maximum context length is 4096.", *["serving_chat.py:create"] * 4)
    rejected = logged(API, "ERROR", "Error in preprocessing prompt inputs", *rejected, source="serving_chat.py:200")
    yield "a traceback for 1 request in 300", (busy[:900] + rejected) * 20


def measure(command, sample, megabytes):
    """MB/s, peak MB and the output of `command`."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    repeats = max(megabytes * 10**6 // len(sample), 1)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of each log")
    megabytes = parser.parse_args().megabytes
    print(f"{'log':34} {'MB/s':>6} {'line loop':>10} {'ratio':>6} {'peak MB':>8}  cause")
    good = True
    for name, lines in samples():
        sample = as_bytes(lines)
        speed, memory, output = measure(EXPLAIN, sample, megabytes)
        loop = measure(LINE_LOOP, sample, megabytes)[0]
        cause = json.loads(output)["cause"]
        print(f"{name:34} {speed:6.0f} {loop:10.0f} {speed / loop:6.2f} {memory:8.0f}  {cause}", flush=True)
        good &= cause == "gpu_oom" and speed >= LEAST_SPEED and memory <= MOST_MEMORY
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
