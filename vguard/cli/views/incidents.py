"""Incidents as a table, and one incident as Markdown. Text from a log never becomes markup."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vguard.cli.output import local_time, table
from vguard.core.gpu import Gpu
from vguard.core.launch import show_value
from vguard.core.status import Incident
from vguard.core.text import duration, printable, size

_PHASES = {"startup": "while starting", "serving": "while serving", None: ""}


def incident_table(incidents: Sequence[Incident], folder: Path) -> str:
    if not incidents:
        return printable(f"No incidents in {folder}.")
    rows = [["ID", "TIME", "CAUSE", "PHASE", "OUTAGE", "ACTION"]]
    for incident in incidents:
        outage = "-" if incident.outage_seconds is None else duration(incident.outage_seconds)
        changes = ", ".join(f"{change.name} {show_value(change.new)}" for change in incident.changes)
        when = local_time(incident.time)
        rows.append(
            [incident.id, when, incident.cause.value, incident.phase or "-", outage, changes or incident.action]
        )
    return "\n".join(table(rows))


def incident_markdown(incident: Incident) -> str:
    outage = incident.outage_seconds
    facts = {
        "Time": local_time(incident.time, "%Y-%m-%d %H:%M:%S %z"),
        "vLLM": incident.vllm_version or "unknown",
        "vguard": incident.vguard_version or "unknown",
        "Action": incident.action,
        "Outage": "vLLM did not serve again in this run, or has not yet" if outage is None else duration(outage),
        "Incident": incident.id,
    }
    evidence = [f"{'host' if item.line is None else item.line:>6}  {item.text}" for item in incident.evidence]
    changes = [
        [_code(change.name), _code(show_value(change.old)), _code(show_value(change.new)), _text(change.reason)]
        for change in incident.changes
    ]
    blocks = [
        f"# {_code(incident.cause.value)} {_PHASES[incident.phase]}".rstrip(),
        _literal([incident.summary]),
        "\n".join(f"- **{title}:** {_text(value)}" for title, value in facts.items()),
        *_section("Evidence", _literal(evidence)),
        *_section("Details", _literal(incident.details)),
        *_section(
            "GPUs",
            _markdown_table(["GPU", "Name", "Memory", "Busy", "Temperature", "Faults"], map(_gpu, incident.gpus)),
        ),
        *_section("Advice", _text(incident.advice)),
        *_section("Changes", _markdown_table(["Setting", "From", "To", "Reason"], changes)),
    ]
    if incident.command:
        lead = "To make the change permanent, start with this" if incident.changes else "Nothing was changed"
        blocks += ["## Command", f"{lead}. Secrets are masked.", _literal([incident.command])]
    return "\n\n".join(block for block in blocks if block)


def _section(title: str, body: str) -> list[str]:
    return [f"## {title}", body] if body else []


def _literal(lines: Iterable[str]) -> str:
    """An indented code block. A fenced one could be closed by backticks in the log."""
    return "\n".join(f"    {printable(line.expandtabs(4))}" for text in lines for line in text.split("\n") if text)


def _text(text: str) -> str:
    """Prose, in which `code` stays code and nothing else is markup."""
    parts = re.split(r"(`[^`|]+`)", printable(text))
    special = r"[\\`*\[\]<|#~&]|(?<![^\W_])_|_(?![^\W_])"
    return "".join(part if index % 2 else re.sub(special, r"\\\g<0>", part) for index, part in enumerate(parts))


def _code(text: str) -> str:
    return _text(text) if re.search("[`|]", text) or not text else f"`{printable(text)}`"


def _markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    body = list(rows)
    return "\n".join(table([header, *body], markdown=True)) if body else ""


def _gpu(gpu: Gpu) -> list[str]:
    faults = [gpu.fault, f"{gpu.ecc_errors} uncorrected ECC errors" if gpu.ecc_errors else None]
    return [
        str(gpu.index),
        _text(gpu.name),
        f"{size(gpu.used)} of {size(gpu.total)}" if gpu.total and gpu.used is not None else "unknown",
        "unknown" if gpu.utilization is None else f"{gpu.utilization}%",
        "unknown" if gpu.temperature is None else f"{gpu.temperature} C",
        _text("; ".join(fault for fault in faults if fault)) or "none",
    ]
