#!/usr/bin/env python3
"""Times `vguard check` against real vLLM's own refusal of the same launches. Fails below a ratio of 30.

tests/cpu_vllm/isolated.sh .venv/bin/python scripts/bench_check.py VLLM_ENVIRONMENT
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

TARGET = 30
# For each launch: its arguments, the rule that refuses it, and vLLM's own words.
LAUNCHES = (
    (
        "--no-enable-chunked-prefill --max-num-batched-tokens 512 --max-model-len 1024",
        "batched-tokens",
        "is smaller than max_model_len",
    ),
    ("--max-model-len 100k", "model-length", "greater than the derived max_model_len"),
    ("-tp 2", "attention-heads", "must be divisible by tensor parallel size"),
)


def refusal(command: list[str], words: str) -> tuple[float, float]:
    """Wall and CPU seconds of a command that must fail with `words`."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode == 0 or words not in done.stdout:
        sys.exit(f"{command[0]} did not fail with {words!r}:\n{done.stdout[-2000:]}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def medians(runs: list[tuple[float, float]]) -> tuple[float, ...]:
    return tuple(statistics.median(column) for column in zip(*runs, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environment", type=Path, help="as tests/cpu_vllm/install.sh made it")
    parser.add_argument("--rounds", type=int, default=3, help="each is one run of vLLM and five of vguard")
    options = parser.parse_args()
    vllm, vguard = str(options.environment / "bin/vllm"), str(Path(sys.executable).with_name("vguard"))
    print(f"{'rule':18}{'vLLM s':>8}{'check s':>9}{'ratio':>7}{'CPU ratio':>11}")
    ratios = []
    for args, rule, words in LAUNCHES:
        launch = [str(options.environment / "models/smol"), *args.split()]
        theirs, ours = [], []
        for _ in range(options.rounds):
            theirs.append(refusal([vllm, "serve", *launch], words))
            ours += [refusal([vguard, "--vllm", vllm, "check", *launch], f"--skip-check {rule}") for _ in range(5)]
        (their_wall, their_cpu), (our_wall, our_cpu) = medians(theirs), medians(ours)
        ratios.append(their_wall / our_wall)
        print(f"{rule:18}{their_wall:8.1f}{our_wall:9.3f}{ratios[-1]:7.0f}{their_cpu / our_cpu:11.0f}", flush=True)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
