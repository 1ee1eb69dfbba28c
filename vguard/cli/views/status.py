"""The status of an instance, to be read at a glance."""

from collections.abc import Mapping
from typing import Any

import click

from vguard.cli.output import local_time, table
from vguard.core.launch import show_value
from vguard.core.status import Load, Quarantined
from vguard.core.text import duration, printable, size
from vguard.store.discovery import GpuLine, Instance, StatusSummary

_BAR = 20
_INCIDENTS = 5


def status_text(instance: Instance, now: float) -> str:
    """With colour codes, which click drops unless they are wanted."""
    status = instance.summary
    sections = {
        "Why": [printable(status.reason)] if status.reason else [],
        "Warnings": [printable(f"{one.kind}, for {_since(one.since, now)}: {one.text}") for one in status.warnings],
        "vLLM": _vllm(status, instance.running),
        "vguard": _vguard(instance, now),
        "Load": [_load(status.load)] if status.load else [],
        "Restarts": [_restarts(status)],
        "Degraded": _changes(status.degraded),
        "Corrected": _changes(status.fixes),
        "GPUs": table([_gpu(gpu) for gpu in status.gpus]) if instance.running else [],
        "Shield": _shield(status, status.isolating if instance.running else 0),
        "Refused": _quarantine(status.quarantine if instance.running else (), now),
        "Hangs": [f"cannot be seen: {printable(status.hangs_unseen)}"] if status.hangs_unseen else [],
        "Incidents": _incidents(status, now),
        "State": [printable(str(instance.folder))],
    }
    lines = [_headline(status, now)]
    for title, rows in sections.items():
        lines += [f"  {title if index == 0 else '':<9}  {row}" for index, row in enumerate(rows)]
    return "\n".join(lines)


def _headline(status: StatusSummary, now: float) -> str:
    text: str = status.state
    if status.state == "serving":
        text += f" for {_since(status.serving_since, now)}" if status.serving_since else ""
        text += ", degraded" if status.degraded else ""
        text += ", with a warning" if status.warnings else ""
    elif status.stage and status.state in ("starting", "restarting"):
        text += f" ({printable(status.stage)})"
    elif status.exit_status is not None:
        text += f" (exit status {status.exit_status})"
    colour = "green" if status.state == "serving" and not (status.degraded or status.warnings) else "yellow"
    return f"{printable(status.name)}: " + click.style(text, "red" if status.state == "failed" else colour, bold=True)


def _since(then: float, now: float) -> str:
    return duration(max(0, round(now - then)))


def _vllm(status: StatusSummary, running: bool) -> list[str]:
    pid = f"pid {status.vllm_pid}" if status.vllm_pid and running else None
    parts = [part for part in (status.vllm_version, status.address, pid) if part]
    return [printable(", ".join(parts))] if parts else []


def _vguard(instance: Instance, now: float) -> list[str]:
    started = instance.summary.started_at
    if started is None:
        return []
    if instance.running:
        return [f"up {_since(started, now)}, pid {instance.summary.pid}"]
    return [f"not running; last started {local_time(started)}"]


def _load(load: Load) -> str:
    parts = [f"{load.running} running", f"{load.waiting} waiting"]
    if load.kv_cache_used is not None:
        parts.append(f"KV cache {load.kv_cache_used:.0%}")
    parts.append(f"{load.preemptions} preempted")
    if load.tokens_per_second is not None:
        parts.append(f"{load.tokens_per_second:,.0f} tokens/s out, {load.prompt_tokens_per_second or 0:,.0f} in")
    return ", ".join(parts)


def _restarts(status: StatusSummary) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in status.restarts_by_cause.items() if count)
    down = f", down {duration(status.outage_seconds)} in all" if status.outage_seconds else ""
    return printable(f"{status.restarts}{f' ({causes})' if causes else ''}{down}")


def _shield(status: StatusSummary, isolating: int) -> list[str]:
    counts = ", ".join(f"{count} {what.replace('_', ' ')}" for what, count in (status.shield or {}).items())
    lines = [printable(counts)] if counts else []
    return [*lines, f"isolating suspects ({isolating} left): other inference waits"] if isolating else lines


def _quarantine(entries: tuple[Quarantined, ...], now: float) -> list[str]:
    lines = []
    for entry in entries:
        what = f"one request (sha256 {entry.sha256[:16]})" if entry.sha256 else "requests"
        fields = f" with {', '.join(entry.fields)}" if entry.fields else ""
        lines.append(printable(f"{what} to {' or '.join(entry.routes)}{fields}, for {_since(now, entry.until)} more"))
    return [*lines, "`vguard reset` lifts the quarantine"] if lines else []


def _changes(changes: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return table(
        [
            [name, f"{show_value(change.get('from'))} -> {show_value(change.get('to'))}", str(change.get("reason", ""))]
            for name, change in changes.items()
        ]
    )


def _gpu(gpu: GpuLine) -> list[str]:
    memory = "memory unknown"
    if gpu.total and gpu.used is not None:
        filled = min(_BAR, max(0, round(_BAR * gpu.used / gpu.total)))
        memory = f"[{'#' * filled}{'.' * (_BAR - filled)}] {size(gpu.used)} of {size(gpu.total)}"
    return [
        f"{gpu.index} {gpu.name}",
        memory,
        "" if gpu.utilization is None else f"{gpu.utilization}% busy",
        "" if gpu.temperature is None else f"{gpu.temperature} C",
        f"FAULT: {gpu.fault}" if gpu.fault else "",
    ]


def _incidents(status: StatusSummary, now: float) -> list[str]:
    return table(
        [
            [
                f"{_since(incident.time, now)} ago",
                incident.cause,
                "" if incident.outage_seconds is None else f"down {duration(incident.outage_seconds)}",
                incident.action,
            ]
            for incident in reversed(status.incidents[-_INCIDENTS:])
        ]
    )
