"""All instances of a node, one line each."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from vguard.cli.output import wrap, wrapped_table
from vguard.cli.views.status import colour, since
from vguard.core.text import ranges
from vguard.store.discovery import Instance, OtherClaims, StatusSummary

_HEADER = ["NAME", "STATE", "MODEL", "GPUS", "LOAD", "LAST INCIDENT"]
_MODEL = _HEADER.index("MODEL")
_LEGEND = "LOAD is requests running+waiting, and KV cache use. More: vguard status NAME"
_SHORTEST_MODEL = 12


def node_text(instances: Sequence[Instance], shared: Mapping[Path, OtherClaims], now: float, width: int | None) -> str:
    """`shared` has, by an instance's folder, the others that claim its GPUs."""
    rows = [_HEADER, *(_row(instance, now) for instance in instances)]
    if width:
        others = sum(max(map(len, column)) + 2 for at, column in enumerate(zip(*rows, strict=True)) if at != _MODEL)
        for row in rows:
            row[_MODEL] = _shortened(row[_MODEL], max(_SHORTEST_MODEL, width - others))
    lines = wrapped_table(rows, width, has_header=True)
    for instance in instances:
        state = _state(instance.summary)
        start = re.compile(f"^({re.escape(instance.name)} +){state} ")
        lines = [start.sub(rf"\1{click.style(state, colour(instance.summary))} ", line) for line in lines]
    notes = [
        line
        for instance in instances
        for note in _notes(instance, instances, shared.get(instance.folder, []))
        for line in wrap(f"{instance.name}: {note}", width, "", "  ")
    ]
    return "\n\n".join("\n".join(block) for block in (lines, notes, wrap(_LEGEND, width)) if block)


def _row(instance: Instance, now: float) -> list[str]:
    status, load = instance.summary, instance.summary.load
    gpus = [gpu.index for gpu in status.claimed_gpus] or [gpu.index for gpu in status.gpus]
    cache = "" if load is None or load.kv_cache_used is None else f" {load.kv_cache_used:.0%}"
    last = status.incidents[-1] if status.incidents else None
    return [
        instance.name,
        _state(status),
        status.model or "-",
        ranges(gpus) if gpus and instance.running else "-",
        f"{load.running}+{load.waiting}{cache}" if load else "-",
        f"{last.cause} {' '.join(since(last.time, now).split()[:2])} ago" if last else "-",
    ]


def _state(status: StatusSummary) -> str:
    return "degraded" if status.state == "serving" and status.degraded else status.state


def _shortened(model: str, room: int) -> str:
    """The end of a path or a hub name says the most. A folder in the hub's cache ends in a hash, after the name."""
    if len(model) > room:
        model = re.sub(r"/snapshots/\w+$", "", model.rstrip("/")).rpartition("/")[2].rpartition("--")[2]
    return model if len(model) <= room else model[: room - 3] + "..."


def _notes(instance: Instance, instances: Sequence[Instance], shared: OtherClaims) -> list[str]:
    status = instance.summary
    notes = [status.reason] if status.reason and status.state not in ("serving", "stopped") else []
    notes += [warning.text for warning in status.warnings]
    notes += [f"{name} also claims GPU {ranges(indexes)}" for name, indexes in shared]
    if any(other.name == instance.name and other is not instance for other in instances):
        notes.append(f"the one that is {status.state} needs --state-dir {instance.folder.parent}")
    return notes
