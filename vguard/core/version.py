"""vLLM's release numbers."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Version:
    """Has no order, on purpose: to learn what a release does, ask for a fact in `vguard.releases.features`."""

    major: int
    minor: int
    patch: int = 0

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


def parse_version(text: str) -> Version | None:
    """The release that `text` belongs to; suffixes such as `.post1`, `rc1` and `+cu128` are dropped."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", text.strip(), re.ASCII)
    return Version(*(int(part or 0) for part in match.groups())) if match else None
