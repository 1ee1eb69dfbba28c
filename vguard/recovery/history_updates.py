"""How the history changes, but for a new remedy: that is `plan`."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from vguard.core.facts import Facts
from vguard.core.failure import LoggedFigures
from vguard.core.history import AppliedRemedy, History
from vguard.core.launch import Change, Launch
from vguard.launch.edit import can_change
from vguard.launch.secrets import Scrubber
from vguard.preflight.objections import objections
from vguard.recovery import guesses, names
from vguard.recovery.situation import Degrade
from vguard.releases.defaults import is_multi_node

DAY = 86400.0
EXPIRED = "a guess ends after a day of stable serving"


def fingerprint(launch: Launch) -> str:
    """Of the command, the version and the variables that a remedy could override.

    Secrets are masked first: a short key could be guessed from its hash, and a new key changes no remedy.
    """
    scrub = Scrubber(launch)
    options = {flag: value for flag, value in launch.options.items() if flag not in ("--api-key", "--hf-token")}
    parts = [
        str(launch.version),
        *launch.program,
        *launch.words,
        json.dumps(options, sort_keys=True, default=str),  # holds what --config says
        *(f"{name}={launch.env[name]}" for name in names.FINGERPRINTED if name in launch.env),
    ]
    return _digest([scrub(part) for part in parts])


def settings_digest(history: History) -> str:
    """Equal for two histories that start vLLM with the same remedies. A JSON flag's secrets are masked first."""
    scrub = Scrubber(None)
    return _digest({change.name: scrub.value(change.new) for change in history.degraded})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def resumed(saved: History | None, base: Launch, degrade: Degrade) -> tuple[History, str | None]:
    """The history for a new run of vguard, and a line to say if saved remedies were dropped."""
    fresh = History(fingerprint=fingerprint(base))
    if saved is None:
        return fresh, None
    if saved.fingerprint != fresh.fingerprint:
        return fresh, _dropped(saved.degraded, "the command or the vLLM version has changed")
    saved = replace(saved, retries=())
    if not _applies(saved, base):
        return reset(saved), _dropped(saved.changes, "they do not fit this launch")
    if degrade == "off":
        return replace(saved, steps=(), spent=()), _dropped(saved.degraded, "--degrade is off")
    lossy = {name for step in saved.steps for name in step.lossy}
    if degrade == "all" or not lossy:
        return saved, None
    # A later change to the same name built on the lossy one, and a later floor may have: all those go too.
    first = next(index for index, step in enumerate(saved.steps) if step.lossy)
    mixed = without(saved.steps[first], saved.steps[first].lossy)
    kept = with_steps(saved, (*saved.steps[:first], *mixed))
    return kept, _dropped(differences(saved, kept, ""), "they needed --degrade all")


def _applies(saved: History, base: Launch) -> bool:
    """The file can be edited, and what it says goes onto vLLM's command line."""
    if saved.changes and is_multi_node(base):
        return False
    return all(_may_make(change, base) for change in saved.changes)


def _may_make(change: Change, base: Launch) -> bool:
    if change.is_flag:
        return change.name in names.FLAGS and not base.opaque and can_change(base, change.name, change.new)
    as_before = change.name in names.FINGERPRINTED or change.old == base.get(change.name)
    return change.name in names.VARIABLES and as_before and isinstance(change.new, str) and change.new.isdecimal()


def rechecked(history: History, base: Launch, facts: Facts, now: float) -> tuple[History, list[str]]:
    """A resumed history without expired guesses and steps that fail preflight, and the lines that say so."""
    current = without_guesses(history, base, facts) if has_served_a_day(history, now) else history
    passing, objection = _passing(current, base, facts)
    lines = _dropped(differences(history, current, ""), EXPIRED), _dropped(differences(current, passing, ""), objection)
    return passing, [line for line in lines if line]


def has_served_a_day(history: History, now: float) -> bool:
    """Whether the last start served for a day. One whose end vguard did not see is taken to have lasted until now."""
    if history.served_at is None:
        return False
    failures = (failure.time for failure in history.failures if failure.time > history.served_at)
    return min(now, history.stopped_at or now, *failures) - history.served_at >= DAY


def without_guesses(history: History, base: Launch, facts: Facts) -> History:
    """Later steps stay, unless they were valid only together with a guess."""
    steps = guesses.steps_without_guesses(history)
    return history if steps == history.steps else _passing(with_steps(history, steps), base, facts)[0]


def _passing(history: History, base: Launch, facts: Facts) -> tuple[History, str]:
    """As many of the first steps as pass preflight, and what it has against the others."""
    why = ""
    pinned = base.with_changes(history.pinned)
    while history.steps and (found := objections(pinned, base.with_changes(history.changes), facts)):
        why = f"they do not pass the check {found[0].rule}"
        history = with_steps(history, history.steps[:-1])
    return history, why


def _dropped(changes: tuple[Change, ...], why: str) -> str | None:
    listed = ", ".join(change.name for change in changes if change.name in (*names.FLAGS, *names.VARIABLES))
    return f"saved settings are dropped{f' ({listed})' if listed else ''}: {why}" if changes else None


def served(history: History, base: Launch, figures: LoggedFigures, now: float) -> History:
    """vLLM has come up with `history.changes`."""
    pinned = history.pinned_length
    if pinned is None and base.with_changes(history.changes).integer(names.LENGTH) == -1 and not is_multi_node(base):
        pinned = figures.max_model_len if (figures.max_model_len or 0) > 0 else None
    working = settings_digest(history)
    return replace(
        history,
        served_at=now,
        stopped_at=None,
        pinned_length=pinned,
        steps=tuple(replace(step, proven=True) for step in history.steps),
        failed_starts=tuple(digest for digest in history.failed_starts if digest != working),
        retries=tuple(retry for retry in history.retries if retry.phase == "serving"),
    )


def stopped(history: History, stable_seconds: float) -> History:
    """A requested stop, after serving this long without a break. After a day, the remedies have done their job."""
    if stable_seconds < DAY:
        return replace(history, stopped_at=(history.served_at or 0) + stable_seconds)
    return replace(reset(history), pinned_length=history.pinned_length)


def reset(history: History) -> History:
    return History(fingerprint=history.fingerprint, served_at=history.served_at)


def without_failure(history: History, failed_at: float) -> tuple[History, tuple[Change, ...]]:
    """Forget the failure that was planned for at `failed_at`, since one request caused it. Also gives the undos."""
    steps = history.steps
    if steps and steps[-1].failure.time == failed_at:  # a later step may rest on an earlier one's floors
        steps = steps[:-1]
    forgiven = replace(
        with_steps(history, steps),
        failures=tuple(failure for failure in history.failures if failure.time != failed_at),
        retries=tuple(retry for retry in history.retries if retry.time != failed_at),
    )
    return forgiven, differences(history, forgiven, "undone: one request caused the crash")


def with_steps(history: History, steps: tuple[AppliedRemedy, ...]) -> History:
    """The remedies that go may be tried again."""
    gone = {step.remedy for step in history.steps} - {step.remedy for step in steps}
    return replace(history, steps=steps, spent=tuple(name for name in history.spent if name not in gone))


def without(step: AppliedRemedy, dropped: Iterable[str]) -> tuple[AppliedRemedy, ...]:
    """What is left of a step, if anything."""
    gone = set(dropped)
    changes = tuple(change for change in step.changes if change.name not in gone)
    lossy = tuple(name for name in step.lossy if name not in gone)
    return (replace(step, changes=changes, lossy=lossy),) if changes else ()


def differences(before: History, after: History, undo_reason: str) -> tuple[Change, ...]:
    """What to announce: from the values in force under `before` to those under `after`."""
    old = {change.name: change for change in before.changes}
    new = {change.name: change for change in after.changes}
    earlier = {(change.name, repr(change.new)) for step in before.steps for change in step.changes}
    found = [Change(name, change.new, change.old, undo_reason) for name, change in old.items() if name not in new]
    for name, change in new.items():
        if name not in old:
            found.append(change)
        elif old[name].new != change.new:
            undone = (name, repr(change.new)) in earlier
            found.append(Change(name, old[name].new, change.new, undo_reason if undone else change.reason))
    return tuple(found)
