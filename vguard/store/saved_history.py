"""The history as its file holds it: without secrets. They are taken from the command again when it is read.

A remedy that changes a JSON flag records the whole value, and so whatever password the user has put in it.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from vguard.core.history import History
from vguard.core.launch import Change, Launch
from vguard.launch.secret_names import MASK
from vguard.launch.secrets import Scrubber
from vguard.recovery.history_updates import fingerprint, reset
from vguard.store.first_fingerprint import first_fingerprint

log = logging.getLogger(__name__)

T = TypeVar("T")


def masked_history(history: History, scrub: Scrubber) -> History:
    def masked(change: Change) -> Change:
        # A plain new value is vguard's own, even if it happens to equal a key.
        return scrub.change(change) if isinstance(change.new, dict) else replace(scrub.change(change), new=change.new)

    return _with_each_change(history, masked)


def restored_history(stored: History, launch: Launch, scrub: Scrubber) -> History:
    """With the secrets that `launch` has now, also where an earlier vguard stored the old ones."""
    lost: set[str] = set()

    def restored(change: Change) -> Change:
        given = launch.given(change.name)
        change = replace(change, old=_filled(change.old, given, scrub), new=_filled(change.new, given, scrub))
        if json.dumps(change.new).count(MASK) > json.dumps(given).count(MASK):
            lost.add(change.name)
        return change

    current = fingerprint(launch)
    if stored.fingerprint != current and stored.fingerprint != first_fingerprint(launch):
        return stored  # of another command, so it is dropped
    history = _with_each_change(replace(masked_history(stored, scrub), fingerprint=current), restored)
    if lost:
        log.warning(f"saved settings are dropped: this command lacks a secret of {', '.join(sorted(lost))}")
    return reset(history) if lost else history


def _filled(masked: Any, given: Any, scrub: Scrubber) -> Any:
    """`masked`, with the user's own value in each place that the remedy left alone."""

    def fill(masked: Any, given: Any, shown: Any) -> Any:
        if masked == shown != given:
            return given
        if not (isinstance(masked, dict) and isinstance(given, dict)):
            return masked
        keys = {scrub(key): key for key in given}
        return {
            keys.get(key, key): fill(item, given[keys[key]], shown[key]) if key in keys else item
            for key, item in masked.items()
        }

    return fill(masked, given, scrub.value(given))


def _with_each_change(value: T, edit: Callable[[Change], Change]) -> T:
    edited: Any = value
    if isinstance(value, Change):
        edited = edit(value)
    elif isinstance(value, tuple):
        edited = tuple(_with_each_change(item, edit) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        members = {one.name: _with_each_change(getattr(value, one.name), edit) for one in fields(value)}
        edited = replace(value, **members)
    return edited  # type: ignore[no-any-return]
