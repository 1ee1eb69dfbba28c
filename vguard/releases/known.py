"""Which releases of vLLM vguard knows, and the one rule for all others.

A release that is newer, or whose number cannot be read, is treated as the newest known one, and an older release as
the oldest (`treated_as`). Nothing that depends on the release is then certain (`is_known`), so a rule that would
refuse the launch only warns.
"""

from functools import cache

from vguard.core.version import Version, parse_version

# The releases whose source was read. Later patch releases of NEWEST count as known.
OLDEST = Version(0, 8, 1)
NEWEST = Version(0, 36, 0)


@cache
def treated_as(version: Version | None) -> Version:
    """The known release that vguard goes by."""
    if version is None or _is_untagged(version) or is_too_new(version):
        return NEWEST
    return version if at_least(version, OLDEST) else OLDEST


def is_known(version: Version | None) -> bool:
    """Whether what vguard knows of releases is certain for this one."""
    return treated_as(version) == version


def is_too_new(version: Version) -> bool:
    return at_least(version, next_minor(NEWEST))


def may_be_older(version: Version | None) -> bool:
    """Whether this vLLM may lack what the release that vguard goes by has."""
    return version is None or not (is_known(version) or is_too_new(version))


def may_be_newer(version: Version | None) -> bool:
    """Whether this vLLM may have what no known release has."""
    return not is_known(version) and treated_as(version) == NEWEST


def installed_release(text: str) -> Version | None:
    """The release that an installed vLLM's version names, if it names one."""
    version = parse_version(text)
    return None if version is None or _is_untagged(version) else version


def _is_untagged(version: Version) -> bool:
    """A build from a checkout without tags calls itself 0.0 or 0.1.dev123, whatever its age."""
    return not at_least(version, Version(0, 2))


def next_minor(version: Version) -> Version:
    return Version(version.major, version.minor + 1)


def at_least(version: Version, first: Version) -> bool:
    """The only ordering of versions. It is for this package alone."""
    return (version.major, version.minor, version.patch) >= (first.major, first.minor, first.patch)


@cache
def release(text: str) -> Version:
    """A release number as this package writes it: `0.16`, `0.11.1`."""
    return Version(*map(int, text.split(".")))
