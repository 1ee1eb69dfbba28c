"""Choosing the instance that a command is about."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from vguard.cli.options import settings_from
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


def pass_named_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Like `click.pass_obj`, for a command that may be followed by `NAME` or `--name NAME`."""

    @click.option("--name", "name_option", metavar="NAME", help="The instance, if there are several.")
    @click.argument("name", required=False, shell_complete=complete_name)
    @functools.wraps(command)
    def with_name(name: str | None, name_option: str | None, **values: Any) -> None:
        command(named_settings(name, name_option), **values)

    return with_name


def named_settings(*names: str | None) -> Settings:
    """The running command's settings, with the name that follows the command. It beats a variable and the file."""
    root = click.get_current_context().find_root()
    settings: Settings = root.obj
    if "" in names:  # as after `vguard stop "$UNSET"`, which must not stop whichever instance there is
        raise Refusal("the instance's name is empty. `vguard status` lists the names.")
    given = list(dict.fromkeys(filter(None, (root.params["name"], *names))))
    if len(given) > 1:
        raise Refusal(f"{' and '.join(given)} are both given as the instance's name. Give one.")
    return replace(settings, name=given[0].strip()) if given else settings


def complete_name(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    try:
        found = find(replace(settings_from(ctx.find_root().params, os.environ), name=None))
    except Refusal:  # the command itself will say what is wrong
        return []
    return [instance.name for instance in found if instance.name.startswith(typed)]


def choose(settings: Settings, *, to_change: bool = False) -> Instance:
    """Raises NoInstance, or Refusal if a name is needed."""
    found = find(settings, to_change=to_change)
    if instance := evident(found):
        return instance
    if len({instance.folder.name for instance in found}) == 1:
        raise Refusal(f"there are several instances: {_listing(found)}. Choose one: vguard --state-dir DIR ...")
    ctx = click.get_current_context()
    follows = any(param.name == "name_option" for param in ctx.command.params)
    form = f"{ctx.info_name} NAME, or vguard --name NAME ..." if follows else f"--name NAME {ctx.info_name} ..."
    raise Refusal(f"there are several instances: {_listing(found)}. Choose one: vguard {form}")


def find(settings: Settings, *, to_change: bool = False) -> list[Instance]:
    """The instances that have the name in `settings`, or all. Raises NoInstance."""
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
    return found


def evident(found: list[Instance]) -> Instance | None:
    """The one that is meant, if that is clear. Folders left by ended instances do not force the user to give a name."""
    running = [instance for instance in found if instance.running]
    if running:
        return running[0] if len(running) == 1 else None
    if len({instance.folder.name for instance in found}) > 1:
        return None
    return max(found, key=lambda instance: instance.summary.started_at or 0)


def _described(root: Path) -> str:
    closed = os.path.isdir(root) and not os.access(root, os.R_OK | os.X_OK)
    return f"{root} (not readable by this user)" if closed else str(root)


def _listing(instances: Iterable[Instance]) -> str:
    return ", ".join(f"{each.name} ({each.summary.state}, in {each.folder.parent})" for each in instances)
