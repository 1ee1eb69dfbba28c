"""Choosing the instance that `status`, `incidents`, `restart` and `reset` are about."""

import os
from collections.abc import Iterable
from pathlib import Path

from vguard.core.exits import USAGE, Refusal
from vguard.settings import Settings
from vguard.store import discovery, paths
from vguard.store.discovery import Instance


class NoInstance(Refusal):
    def __init__(self, name: str | None, roots: list[Path], others: list[Instance]) -> None:
        self.roots = roots
        which = f"no instance named {name}" if name else "no instance"
        there = f"; there is {_listing(others)}" if others else ""
        super().__init__(f"{which} was found; looked in {', '.join(map(_described, roots))}{there}", USAGE)


def choose(settings: Settings, *, to_change: bool = False) -> Instance:
    """Raises NoInstance, or Refusal if a name is needed."""
    if settings.state_dir:
        first = Path(os.path.abspath(settings.state_dir))
        roots = list(dict.fromkeys([first, paths.SYSTEM_ROOT]))
        found = discovery.find([first], settings.name, {})
        if not found:
            found = discovery.find(roots, settings.name, {})
            if found and to_change and not settings.name:  # a mistyped folder must not restart some other server
                raise NoInstance(None, [first], found)
    else:
        roots = discovery.search_roots(os.environ)
        found = discovery.find(roots, settings.name, os.environ)
    if not found:
        raise NoInstance(settings.name, roots, discovery.find(roots, None, os.environ) if settings.name else [])
    # Prefer running instances, so that folders left by ended ones do not force the user to give --name.
    candidates = [instance for instance in found if instance.running] or found
    if len(candidates) == 1:
        return candidates[0]
    if len({instance.folder.name for instance in candidates}) > 1:
        raise Refusal(f"there are several instances: {_listing(found)}. Choose one: vguard --name NAME ...")
    if candidates[0].running:
        raise Refusal(f"there are several instances: {_listing(candidates)}. Choose one: vguard --state-dir DIR ...")
    return max(candidates, key=lambda instance: instance.summary.started_at or 0)


def _described(root: Path) -> str:
    closed = os.path.isdir(root) and not os.access(root, os.R_OK | os.X_OK)
    return f"{root} (not readable by this user)" if closed else str(root)


def _listing(instances: Iterable[Instance]) -> str:
    def name(instance: Instance) -> str:
        return instance.folder.name if "@" in instance.folder.name else instance.summary.name

    return ", ".join(f"{name(each)} ({each.summary.state}, in {each.folder.parent})" for each in instances)
