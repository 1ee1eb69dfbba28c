#!/usr/bin/env python3
"""Random faults, signals and stops against the stand-in. Fails on a broken promise, or if vguard's memory grows."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.standin.install import StandIn
from tests.support.guard import Guard
from tests.support.soak import Soak

MOST_GROWTH = 0.01  # from the middle fifth to the last; before that, modules are imported and caches fill
LEAST_FAULTS = 500  # to judge the memory by


def listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=500)
    parser.add_argument("seed", type=int, nargs="?", default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="vguard-soak-") as folder:
        standin = StandIn(Path(folder, "vllm"))
        soak = Soak(Guard(Path(folder), standin.executable), standin, options.seed)
        try:
            soak.run(options.faults)
        except BaseException:
            soak.running.clean_up()
            raise
        finally:
            standin.clean_up()
        print(f"{soak.done.total()} faults: {listed(soak.done)}")
        print(f"A standby or a shield was there to be killed {soak.helpers_killed} times")
        print(f"{len(standin.starts)} starts under {soak.runs.total()} runs of vguard: {listed(soak.runs)}")
    if options.faults < LEAST_FAULTS:
        print(f"Memory is judged from {LEAST_FAULTS} faults up.")
        return
    fifth = len(soak.memory) // 5
    parts = [statistics.median(soak.memory[index * fifth : (index + 1) * fifth]) / 1e6 for index in range(5)]
    print("MB of anonymous memory in one vguard over the first half, by fifths:", *(f"{part:.2f}" for part in parts))
    if parts[4] > parts[2] * (1 + MOST_GROWTH):
        sys.exit("The memory is not flat.")


if __name__ == "__main__":
    main()
