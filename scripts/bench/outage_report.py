"""The outages as tables and a chart."""

import math
from statistics import median

from scripts.bench.busy import throughput
from scripts.bench.faults import REAL_FAULTS, TIMEOUT
from scripts.bench.server import ARMS, FULL, PEER, PLAIN, SPARE
from scripts.bench.tables import column, spread, table, targets

TITLES = {"stand-in": "out of memory until the settings drop (stand-in)"}
KILLS = ("engine killed", "worker killed, -tp 2")
LEAST_THROUGHPUT = 0.99
PARTS = ("noticing", "clearing", "starting")


def timed(trials, key, fault, never):
    values = column(trials, key)
    missing = f"{never} in {TIMEOUT.get(fault, 120)} s"
    if len(values) == len(trials):
        return spread(values)
    return f"{spread(values)}; {len(trials) - len(values)} with {missing}" if values else missing


def outages(faults):
    rows = [("Fault", "Supervisor", "Trials", "Seconds to the next answer", "Failed requests", "Leftover processes")]
    for fault in (*REAL_FAULTS, "stand-in"):
        for arm, trials in faults[fault].items():
            counts = [spread(column(trials, key), 0) for key in ("failed", "left")]
            title = TITLES.get(fault, fault) if arm == next(iter(faults[fault])) else ""
            rows.append((title, f"`{arm}`", len(trials), timed(trials, "outage", fault, "none"), *counts))
    return table(*rows)


def verdicts(faults):
    rows = [
        (f"`{arm}`", timed(trials, "verdict", "hopeless", "no verdict"), spread(column(trials, "launches"), 0))
        for arm, trials in faults["hopeless"].items()
    ]
    return table(("Supervisor", "Seconds until it gives up", "Launches"), *rows)


def parts(faults):
    rows = [
        (fault, f"`{arm}`", *(spread(column(faults[fault][arm], part), 2) for part in PARTS))
        for fault in REAL_FAULTS
        for arm in (FULL, SPARE)
        if arm in faults[fault]
    ]
    return table(("Fault", "Supervisor", *(f"{part.capitalize()}, s" for part in PARTS)), *rows)


def outage_targets(faults):
    def outage(fault, arm):
        values = [trial["outage"] or math.inf for trial in faults[fault][arm]]
        return median(values)

    def row(title, values, most, unit=""):
        measured = "; ".join(f"{value:.{3 if value < 0.2 and not unit else 2}f}{unit}" for value in values)
        return title, measured, f"at most {most}{unit}", max(values) <= most

    def against_peer(these, arm):
        return [outage(fault, arm) / outage(kill, PEER) for fault, kill in zip(these, KILLS, strict=True)]

    waiting = [faults[f"waiting, -tp {size}"][SPARE][0] for size in (1, 2)]
    served = [throughput(each["blocks"], adjusted=False) for each in waiting]
    is_met = all(share - 2 * error >= LEAST_THROUGHPUT for share, error in served)
    is_missed = any(share + 2 * error < LEAST_THROUGHPUT for share, error in served)
    shielded = [
        trial for fault in (*REAL_FAULTS, "reload") for arm in (FULL, SPARE) for trial in faults[fault].get(arm, ())
    ]
    failed = sum(column(shielded, "failed"))
    own_share = [median(trial["noticing"] + trial["clearing"] for trial in faults[kill][PLAIN]) for kill in KILLS]
    return targets(
        row(f"Outage after a kill, against `{PEER}`: cold", against_peer(KILLS, PLAIN), 0.95),
        row("vguard's share of that outage", own_share, 1, " s"),
        row("With `--standby --shield`", against_peer(KILLS, FULL), 0.12),
        row("A frozen engine, with the same", against_peer(("engine frozen", "engine frozen, -tp 2"), FULL), 0.35),
        row("With `--spare-gpus`", against_peer(KILLS, SPARE), 0.04),
        row(
            "From vLLM's first error to the switch",
            [median(column(faults[kill][SPARE], "switch")) for kill in KILLS],
            0.2,
            " s",
        ),
        row("The longest delay by a reload, with `--spare-gpus`", column(faults["reload"][SPARE], "delay"), 1, " s"),
        ("Failed requests behind the shield", str(failed), "none", failed == 0),
        (
            "Throughput with a spare waiting",
            "; ".join(f"{share:.3f}, standard error {error:.3f}" for share, error in served),
            f"at least {LEAST_THROUGHPUT}",
            is_met or (False if is_missed else None),
        ),
    )


def spare_cost(faults):
    shares = (f"{faults[f'waiting, -tp {size}'][SPARE][0]['cpu share']:.1%}" for size in (1, 2))
    return table(("", "One engine", "`-tp 2`"), ("A waiting spare's CPU time, against the busy vLLM's", *shares))


def draw(faults, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vguard"})
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, drawn = figure.subplots(), [fault for fault in REAL_FAULTS if PEER in faults[fault]]
    for offset, (arm, colour) in enumerate(zip(ARMS, ("#999999", "#2166ac", "#1b9e77", "#d95f02"), strict=True)):
        for row, fault in enumerate(drawn):
            values, place = column(faults[fault][arm], "outage"), row + (offset - 1.5) * 0.22
            length = median(values) if values else TIMEOUT.get(fault, 120)
            bar = axes.barh(place, length, 0.2, color=colour, hatch="" if values else "//", label="" if row else arm)
            axes.bar_label(bar, [f"{length:.1f}" if values else "no recovery"], padding=3, fontsize=9)
    axes.set_yticks(range(len(drawn)), drawn)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Seconds from the fault to the next answered request (median)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
