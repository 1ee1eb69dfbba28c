"""Runs inside tests/cpu_vllm/isolated.sh; scripts/bench.sh sets that up."""

import argparse
import json
import os
import re
from pathlib import Path

from scripts.bench import faults, overhead, report
from tests.support import ROOT
from tests.support.real import RealVllm

parser = argparse.ArgumentParser(
    prog="scripts/bench.sh", description="vguard beside standard-supervisor, on real vLLM."
)
parser.add_argument("--trials", type=int, default=3, help="of each fault; the engine is killed 2N + 1 times")
parser.add_argument("--json", type=Path, default=ROOT / "build/bench.json", help="where every trial is kept")
parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/")
parser.add_argument("--only", choices=("overhead", "faults"), help="take the other part from the --json file")
options = parser.parse_args()

real = RealVllm(os.environ["VGUARD_TEST_VLLM"])
results = json.loads(options.json.read_text()) if options.only else {}
options.json.parent.mkdir(exist_ok=True)
for name, part in (("overhead", overhead), ("faults", faults)):
    if options.only in (None, name):
        results[name] = part.measure(real, options.trials)
        options.json.write_text(json.dumps(results, indent=1))

tables = report.tables(results)
print(*tables.values(), sep="\n\n")
if options.write:
    page = ROOT / "docs/benchmarks.md"
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    if homeless := tables.keys() - set(marked.findall(page.read_text())):
        raise SystemExit(f"{page} has no place for {', '.join(homeless)}. The figures are in {options.json}")
    page.write_text(
        marked.sub(lambda place: f"<!-- {place[1]} -->\n{tables[place[1]]}\n<!-- end -->", page.read_text())
    )
    report.draw(results["faults"], ROOT / "docs/outage.svg")
