"""How quickly output passes through, for logs that are easy and hard to scan."""

import subprocess
from random import Random

from scripts.bench.server import now
from tests.diagnosis.logs import ANSWERED, API, as_bytes, logged, stats, traceback, traffic
from tests.support.guard import VGUARD

SIZE = 10**9


def logs():
    chance = Random(1)
    words = ["".join(chance.choices("ghijklmnopqrstuvwxyz", k=chance.randint(2, 9))) for _ in range(5000)]
    rejected = traceback("ValueError: This model's maximum context length is 4096.", *["serving_chat.py:create"] * 4)
    return {
        "Access log and throughput lines": as_bytes([*[f"({API}) {ANSWERED}"] * 20, *stats()]),
        "With request logging": as_bytes(traffic(20_000)),
        "Only tracebacks": as_bytes(logged(API, "ERROR", *rejected, source="serving_chat.py:200")),
        "Prose, with no two lines alike": as_bytes(" ".join(chance.choices(words, k=15)) for _ in range(50_000)),
        "Random bytes": chance.randbytes(5 * 10**6),
    }


def run(command):
    """The seconds that it takes, and what it said."""
    began = now()
    ran = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if ran.returncode and b"vLLM exited with status 0" not in ran.stderr:  # to vguard, any exit is a failure
        raise SystemExit(ran.stderr.decode())
    return now() - began, ran.stderr


def measure(folder, trials):
    path, results = folder / "log", {}
    guard = [VGUARD, "--state-dir", folder, "--max-restarts", "0", "run", "--", "cat", path]
    for name, sample in logs().items():
        size = path.write_bytes(sample * (SIZE // len(sample))) / 1e6
        for _ in range(trials):
            seconds, said = run(guard)
            pipe = size / run(["sh", "-c", 'cat "$0" | cat', path])[0]
            trial = {"speed": size / seconds, "pipe": pipe, "scanned": b"only passed on" not in said}
            results.setdefault(name, []).append(trial)
    path.unlink()
    return results
