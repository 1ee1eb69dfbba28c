"""Samples of logs, to be repeated to any length."""

import json
from random import Random

from tests.diagnosis.logs import ANSWERED, API, as_bytes, logged, stats, traceback, traffic


def _rejected_request() -> list[str]:
    lines = traceback("ValueError: This model's maximum context length is 4096.", *["serving_chat.py:create"] * 4)
    return logged(API, "ERROR", "Error in preprocessing prompt inputs", *lines, source="serving_chat.py:200")


def ordinary() -> dict[str, bytes]:
    return {
        "Access log and throughput lines": as_bytes([*[f"({API}) {ANSWERED}"] * 20, *stats()] * 1000),
        "With request logging": as_bytes(traffic(20_000)),
        "A traceback for 1 request in 300": as_bytes((traffic(20_000)[:900] + _rejected_request()) * 20),
    }


def collected() -> dict[str, bytes]:
    """As a log reaches `explain` from the program that kept it."""
    lines = traffic(20_000)
    return {
        "Request logging, from the journal": as_bytes(f"Jun 03 09:15:41 gpu-7 vllm[42]: {line}" for line in lines),
        "Request logging, as Docker's JSON": as_bytes(
            json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in lines
        ),
    }


def extreme() -> dict[str, bytes]:
    chance = Random(1)
    words = ["".join(chance.choices("ghijklmnopqrstuvwxyz", k=chance.randint(2, 9))) for _ in range(5000)]
    return {
        "Only tracebacks": as_bytes(_rejected_request() * 1000),
        "Prose, with no two lines alike": as_bytes(" ".join(chance.choices(words, k=15)) for _ in range(50_000)),
        "Random bytes": chance.randbytes(5 * 10**6),
    }


def repeats(sample: bytes, megabytes: float) -> int:
    return max(round(megabytes * 1e6 / len(sample)), 1)
