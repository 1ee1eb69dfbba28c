"""The outages as tables and a chart."""

from statistics import median

from scripts.bench.faults import REAL_FAULTS, TIMEOUT
from scripts.bench.server import ARMS, FULL, PEER, PLAIN
from scripts.bench.tables import column, spread, table, targets

TITLES = {"stand-in": "out of memory until the settings drop (stand-in)"}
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
            title = TITLES.get(fault, fault) if arm == PEER else ""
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
        (fault if arm == PLAIN else "", f"`{arm}`", *(spread(column(faults[fault][arm], part), 2) for part in PARTS))
        for fault in REAL_FAULTS
        for arm in (PLAIN, FULL)
    ]
    return table(("Fault", "Supervisor", *(f"{part.capitalize()}, s" for part in PARTS)), *rows)


def engine_kill(faults):
    kills = faults["engine killed"]
    if failed := [arm for arm, trials in kills.items() if not all(trial["outage"] for trial in trials)]:
        return f"Not every engine kill was recovered from, under {', '.join(failed)}."
    plain, full = (
        median(column(kills[arm], "outage")) / median(column(kills[PEER], "outage")) for arm in (PLAIN, FULL)
    )
    share = median(trial["noticing"] + trial["clearing"] for trial in kills[PLAIN])
    return targets(
        (f"Outage after an engine kill, against `{PEER}`", f"{plain:.2f}", "at most 0.95", plain <= 0.95),
        ("The same with `--standby --shield`", f"{full:.2f}", "at most 0.65", full <= 0.65),
        ("vguard's share of that outage", f"{share:.2f} s", "at most 1 s", share <= 1),
    )


def draw(faults, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vguard"})
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, (arm, colour) in enumerate(zip(ARMS, ("#999999", "#2166ac", "#1b9e77"), strict=True)):
        for row, fault in enumerate(REAL_FAULTS):
            values, place = column(faults[fault][arm], "outage"), row + (offset - 1) * 0.27
            length = median(values) if values else TIMEOUT.get(fault, 120)
            bar = axes.barh(place, length, 0.25, color=colour, hatch="" if values else "//", label="" if row else arm)
            axes.bar_label(bar, [f"{length:.1f}" if values else "no recovery"], padding=3, fontsize=9)
    axes.set_yticks(range(len(REAL_FAULTS)), list(REAL_FAULTS))
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Seconds from the fault to the next answered request (median)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
