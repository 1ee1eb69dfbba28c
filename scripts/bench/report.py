"""The figures as Markdown tables and one chart."""

from statistics import median

from scripts.bench import throughput
from scripts.bench.faults import ARMS, REAL_FAULTS, TIMEOUT
from scripts.bench.server import FULL, PEER, PLAIN

TITLES = {"stand-in": "out of memory until the settings drop (stand-in)"}
VERDICTS = {True: "yes", False: "**no**", None: "within the noise"}
PARTS = ("noticing", "clearing", "starting")


def spread(values, digits=1):
    if not values:
        return ""
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return f"{median(values):.{digits}f}" + (f" ({low} to {high})" if low != high else "")


def column(trials, key):
    return [trial[key] for trial in trials if trial.get(key) is not None]


def timed(trials, key, fault, never):
    values = column(trials, key)
    missing = f"{never} in {TIMEOUT.get(fault, 120)} s"
    if len(values) == len(trials):
        return spread(values)
    return f"{spread(values)}; {len(trials) - len(values)} with {missing}" if values else missing


def table(*rows):
    head, *body = rows
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (head, ["---"] * len(head), *body))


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


def outputs(logs):
    rows = [
        (
            name,
            spread(column(trials, "speed"), 0),
            f"{median(trial['speed'] / trial['pipe'] for trial in trials):.2f}",
            f"{sum(column(trials, 'scanned'))} of {len(trials)}",
        )
        for name, trials in logs.items()
    ]
    return table(("Log", "MB/s", "Share of a plain pipe's speed", "Trials in which all was scanned"), *rows)


def losses(cost):
    rest, error = throughput.ratio(cost["throughput"], adjusted=True)
    return table(
        ("What vguard takes from a busy vLLM", "Share"),
        ("Time in which the engine waits longer, with one client", f"{1 - rest:.2%}, standard error {error:.2%}"),
        ("CPU time, with four clients", f"{cost['cpu share']:.2%}"),
    )


def targets(faults, cost):
    kills = faults["engine killed"]
    if failed := [arm for arm, trials in kills.items() if not all(trial["outage"] for trial in trials)]:
        return f"Not every engine kill was recovered from, under {', '.join(failed)}."
    plain, full = (
        median(column(kills[arm], "outage")) / median(column(kills[PEER], "outage")) for arm in (PLAIN, FULL)
    )
    share = median(trial["noticing"] + trial["clearing"] for trial in kills[PLAIN])
    added, peer = median(cost["added"]) / median(cost["start"]), f"`{PEER}`"
    served, error = throughput.ratio(cost["throughput"], adjusted=False)
    output = min(median(column(trials, "speed")) for trials in cost["output"].values())
    rows = [
        (f"Outage after an engine kill, against {peer}", "at most 0.95", f"{plain:.2f}", plain <= 0.95),
        ("The same with `--standby --shield`", "at most 0.65", f"{full:.2f}", full <= 0.65),
        ("vguard's share of that outage", "at most 1 s", f"{share:.2f} s", share <= 1),
        (
            "Time added to a launch, against vLLM's start",
            "at most 2%",
            f"{added:.1%} ({median(cost['added']):.2f} s of {median(cost['start']):.1f} s)",
            added <= 0.02,
        ),
        (
            "Throughput, against the same vLLM with vguard stopped",
            "at least 0.995",
            f"{served:.3f}, standard error {error:.3f}",
            None if abs(served - 0.995) < 2 * error else served >= 0.995,
        ),
        (
            "Output passed through, for the slowest of the logs below",
            "at least 100 MB/s",
            f"{output:.0f} MB/s",
            output >= 100,
        ),
        (
            "Memory of vguard's processes",
            "at most 50 MB",
            f"{cost['memory']:.0f} MB, {cost['memory'] / cost['peer memory']:.2f} of {peer}'s",
            cost["memory"] <= 50,
        ),
        ("CPU when idle", "at most 0.5% of a core", f"{cost['idle']:.2%}", cost["idle"] <= 0.005),
    ]
    return table(("", "Target", "Measured", "Met"), *((*row[:3], VERDICTS[row[3]]) for row in rows))


def tables(results):
    """By the name of the place in docs/benchmarks.md where each stands."""
    faults = results["faults"]
    return {
        "outages": outages(faults),
        "verdicts": verdicts(faults),
        "parts": parts(faults),
        "targets": targets(faults, results["overhead"]),
        "losses": losses(results["overhead"]),
        "outputs": outputs(results["overhead"]["output"]),
    }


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
