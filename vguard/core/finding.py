"""What preflight has to say about a launch."""

from dataclasses import dataclass
from typing import Literal

from vguard.core.launch import Change

Severity = Literal["error", "fix", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    remedy: str
    changes: tuple[Change, ...] = ()  # what `serve` applies, for severity `fix`
