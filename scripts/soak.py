"""soak.py [FAULTS [SEED]]: random faults, signals and stops against the stand-in. Fails on a broken promise."""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.standin.install import StandIn
from tests.support.guard import Guard
from tests.support.soak import Soak


def main(count="500", seed="1"):
    with tempfile.TemporaryDirectory(prefix="vguard-soak-") as folder:
        standin = StandIn(Path(folder, "vllm"))
        guard = Guard(Path(folder), standin.executable)
        soak = Soak(guard, standin, int(seed))
        try:
            soak.run(int(count))
        except BaseException:
            soak.running.clean_up()
            raise
        finally:
            standin.clean_up()
        print(f"{soak.done.total()} faults, {len(standin.starts)} starts, {len(guard.running)} runs of vguard")
    print(", ".join(f"{kind} {times}" for kind, times in soak.done.most_common()))
    fifth = len(soak.memory) // 5
    parts = [statistics.median(soak.memory[index * fifth : (index + 1) * fifth]) / 1e6 for index in range(5)]
    print(
        "MB of anonymous memory in one vguard over the first half, by fifths:",
        " ".join(f"{part:.1f}" for part in parts),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
