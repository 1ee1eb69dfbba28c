"""vLLM's release numbers."""

import re
from typing import NamedTuple


class Version(NamedTuple):
    """Compares with plain tuples: `version >= (0, 11, 1)`, `version < (0, 16)`."""

    major: int
    minor: int
    patch: int = 0

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


# The releases whose behaviour was read. Outside them, nothing that depends on the version is certain.
OLDEST = Version(0, 8, 1)
NEWEST = Version(0, 35, 0)


def parse_version(text: str) -> Version | None:
    """The release that `text` belongs to; suffixes such as `.post1`, `rc1` and `+cu128` are dropped."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", text.strip(), re.ASCII)
    return Version(*(int(part or 0) for part in match.groups())) if match else None


def is_known(version: Version | None) -> bool:
    return version is not None and version >= OLDEST and version[:2] <= NEWEST[:2]
