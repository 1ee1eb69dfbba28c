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
from tests.support.soak import SHIELD, SPARE, STANDBY, Soak

MOST_GROWTH = 0.01  # from the middle fifth to the last; before that, modules are imported and caches fill
LEAST_FAULTS = 500  # to judge the memory by
FIRST_RUNS = {"plain": (), "standby": (STANDBY, SHIELD), "spare": (SPARE,)}


def listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=500)
    parser.add_argument("seed", type=int, nargs="?", default=1)
    parser.add_argument("first_run", choices=FIRST_RUNS, nargs="?", default="plain", help="it gets half of the faults")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="vguard-soak-") as folder:
        standin = StandIn(Path(folder, "vllm"))
        soak = Soak(Guard(Path(folder), standin.executable), standin, options.seed, FIRST_RUNS[options.first_run])
        try:
            soak.run(options.faults)
        except BaseException:
            print(f"After {listed(soak.done)}")
            soak.running.clean_up()
            raise
        finally:
            standin.clean_up()
        print(f"{soak.done.total()} faults: {listed(soak.done)}")
        print(f"They met: {listed(soak.met)}")
        print(f"{len(standin.starts)} starts under {soak.runs.total()} runs of vguard: {listed(soak.runs)}")
    if not (fifth := len(soak.memory) // 5):
        return
    parts = [statistics.median(soak.memory[index * fifth : (index + 1) * fifth]) / 1e6 for index in range(5)]
    print("MB of anonymous memory in one vguard over the first half, by fifths:", *(f"{part:.2f}" for part in parts))
    if options.faults < LEAST_FAULTS:
        print(f"Memory is judged from {LEAST_FAULTS} faults up.")
    elif parts[4] > parts[2] * (1 + MOST_GROWTH):
        sys.exit("The memory is not flat.")


if __name__ == "__main__":
    main()
