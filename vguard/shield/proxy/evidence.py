"""What isolating requests has shown so far: who crashed the engine alone, and which fields did no harm. Pure."""

from dataclasses import dataclass

from vguard.shield.protocol.fields import Fields

_MAX_LONE_CRASHES = 20
_MAX_HARMLESS = 10_000


@dataclass(frozen=True)
class SentRequest:
    """A request that was in the engine, without its content."""

    digest: str | None  # None if it cannot be blamed, as when its body was not kept
    route: str
    fields: Fields
    size: int
    sent_at: float
    had_output: bool


@dataclass(frozen=True)
class LoneCrash:
    """A crash with one isolated request in the engine."""

    request: SentRequest
    signature: str
    incidents: tuple[str, ...]  # with this signature and this request in the engine, up to this one
    served_before: int  # how many requests that start of the engine had served
    at: float

    def is_controlled_by(self, served: int) -> bool:
        """Whether a start that has served this many requests is a control for a second crash.

        An engine that fails at its Nth request, whichever that is, must not hit the same one twice.
        """
        return served > 0 and served != self.served_before


class CrashEvidence:
    def __init__(self) -> None:
        self.lone_crashes: list[LoneCrash] = []  # oldest first
        self._harmless: set[tuple[str, str | None]] = (
            set()
        )  # each field of a served request, with its value and without

    def add(self, crash: LoneCrash) -> None:
        self.lone_crashes = [*self.lone_crashes, crash][-_MAX_LONE_CRASHES:]

    def of(self, digest: str | None) -> list[LoneCrash]:
        return [crash for crash in self.lone_crashes if crash.request.digest == digest]

    def forget(self, digest: str | None) -> None:
        self.lone_crashes = [crash for crash in self.lone_crashes if crash.request.digest != digest]

    def forget_before(self, time: float) -> None:
        self.lone_crashes = [crash for crash in self.lone_crashes if crash.at >= time]

    def note_served(self, fields: Fields) -> None:
        if len(self._harmless) < _MAX_HARMLESS:
            self._harmless.update(fields.items(), ((name, None) for name in fields))

    def has_untried(self, fields: Fields) -> bool:
        return any((name, None) not in self._harmless for name in fields)

    def shared(self, one: Fields, other: Fields) -> Fields:
        """The narrowest pattern that both match, less the parts that a served request has matched too."""
        pattern = {name: value if value == other[name] else None for name, value in one.items() if name in other}
        return dict(part for part in pattern.items() if part not in self._harmless)
