"""How soon `vguard check` refuses a launch, against real vLLM's own refusal of it."""

import resource
import subprocess
import time
from statistics import median

from scripts.bench.effort import Effort, real_vllm
from scripts.bench.tables import VERDICTS, Figures, column, ratio, spread, table
from tests.support.guard import VGUARD

TRIALS = 2
CHECKS_IN_A_TRIAL = 5
TARGET = 30
# For each launch: its arguments, the rule that refuses it, and vLLM's own words.
LAUNCHES = {
    "A batch below the length, without chunked prefill": (
        "--no-enable-chunked-prefill --max-num-batched-tokens 512 --max-model-len 1024",
        "batched-tokens",
        "is smaller than max_model_len",
    ),
    "A length above the model's": ("--max-model-len 100k", "model-length", "greater than the derived max_model_len"),
    "TP that does not divide the heads": ("-tp 2", "attention-heads", "must be divisible by tensor parallel size"),
}


def refusal(command: list[str], words: str) -> tuple[float, float]:
    """Wall and CPU seconds of a command that must fail with `words`."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode == 0 or words not in done.stdout:
        raise SystemExit(f"{command[0]} did not fail with {words!r}:\n{done.stdout[-2000:]}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def trial(args: str, rule: str, words: str) -> Figures:
    real = real_vllm()
    vllm, launch = str(real.executable), [str(real.smol), *args.split()]
    their_wall, their_cpu = refusal([vllm, "serve", *launch], words)
    command = [VGUARD, "--vllm", vllm, "check", *launch]
    checks = [refusal(command, f"--skip-check {rule}") for _ in range(CHECKS_IN_A_TRIAL)]
    our_wall, our_cpu = map(median, zip(*checks, strict=True))
    return {"vllm": their_wall, "vllm cpu": their_cpu, "check": our_wall, "check cpu": our_cpu}


def measure(effort: Effort) -> Figures:
    return {name: [trial(*launch) for _ in range(effort.trials)] for name, launch in LAUNCHES.items()}


def refusals(figures: Figures) -> str:
    rows = []
    for name, trials in figures.items():
        sooner, cheaper = ratio(trials, "vllm", "check"), ratio(trials, "vllm cpu", "check cpu")
        seconds = spread(column(trials, "vllm")), spread(column(trials, "check"), 2)
        rows.append((name, *seconds, f"{sooner:.0f}", f"{cheaper:.0f}", VERDICTS[sooner >= TARGET]))
    return table(("Launch", "vLLM, s", "`vguard check`, s", "Ratio", "By CPU time", f"At least {TARGET}"), *rows)


TABLES = {"refusals": refusals}
