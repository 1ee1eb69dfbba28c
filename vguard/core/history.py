"""What recovery remembers about one command. It outlives vguard, in the state folder."""

from dataclasses import dataclass, field, replace

from vguard.core.failure import Cause, Hint, LoggedFigures, Phase
from vguard.core.launch import Change


@dataclass(frozen=True)
class PastFailure:
    cause: Cause
    phase: Phase
    time: float


@dataclass(frozen=True)
class AppliedRemedy:
    """A remedy in force, with the evidence that it answered: if it is undone, the next one is aimed by the same."""

    remedy: str
    failure: PastFailure
    changes: tuple[Change, ...]  # from the values that were in force before it
    lossy: tuple[str, ...] = ()  # the names among them that needed `--degrade all`
    hints: tuple[Hint, ...] = ()
    figures: LoggedFigures = field(default_factory=LoggedFigures)
    proven: bool = False  # vLLM has served with it


@dataclass(frozen=True)
class History:
    fingerprint: str = ""  # of the command and version that all this is about
    served_at: float | None = None  # when vLLM last began to serve
    stopped_at: float | None = None  # when that serving ended, if it was on request
    pinned_length: int | None = None  # what `--max-model-len auto` first came to
    first_peak: int | None = None  # the most requests seen at once before the first failure under load
    steps: tuple[AppliedRemedy, ...] = ()
    spent: tuple[str, ...] = ()  # remedies that have been tried, undone ones too
    barred: tuple[Change, ...] = ()  # changes that broke a start
    failed_starts: tuple[str, ...] = ()  # digests of the settings that did not start
    failures: tuple[PastFailure, ...] = ()  # of the last day
    retries: tuple[PastFailure, ...] = ()  # failures answered by a bounded retry or wait, in this run of vguard

    @property
    def has_served(self) -> bool:
        return self.served_at is not None

    @property
    def degraded(self) -> tuple[Change, ...]:
        """The remedies in force: one change for each name, from the user's value."""
        net: dict[str, Change] = {}
        for step in self.steps:
            for change in step.changes:
                net[change.name] = replace(change, old=net.get(change.name, change).old)
        return tuple(change for change in net.values() if change.old != change.new)

    @property
    def pinned(self) -> tuple[Change, ...]:
        """Keeps the server as it was, so it does not count as degradation."""
        if self.pinned_length is None:
            return ()
        return (Change("--max-model-len", "auto", self.pinned_length, "the length first served is kept"),)

    @property
    def changes(self) -> tuple[Change, ...]:
        """Everything to apply to the user's launch for the next start."""
        degraded = self.degraded
        names = {change.name for change in degraded}
        return (*(pin for pin in self.pinned if pin.name not in names), *degraded)
