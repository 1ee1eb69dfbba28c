"""Sends an order to a running instance, and shows what comes back."""

import logging
from collections.abc import Callable
from dataclasses import replace

import click

from vguard.cli.instances import NoInstance, choose
from vguard.cli.output import tell
from vguard.core.exits import NOT_SERVING, TRY_LATER, Refusal
from vguard.settings import OPTIONS, Settings
from vguard.store import control

log = logging.getLogger(__name__)

_FOR_THE_COMMAND = ("name", "state-dir", "log-level", "skip-check")


def send_order(settings: Settings, order: control.Order, done: str, progress: Callable[[str], None] = tell) -> None:
    """Raises Refusal unless it succeeds. `done` completes "NAME was not ..."."""
    try:
        instance = choose(settings, to_change=True)
    except NoInstance as nothing:
        raise Refusal(str(nothing), NOT_SERVING) from None
    name = instance.summary.name
    if order.verb != "stop":
        _warn_of_idle_options()
        order = replace(order, skip_check=settings.skip_check)
    try:
        result = control.order(instance.folder, order, progress)
    except control.NobodyListens:
        if instance.running:
            raise Refusal(f"{name} cannot be reached: it runs on another host, or has only just started") from None
        raise Refusal(f"{name} is not running ({instance.folder}); start it with `vguard serve`", NOT_SERVING) from None
    except control.EndedMeanwhile as ended:
        if order.verb == "stop" and not choose(replace(settings, name=instance.name)).running:
            return
        raise Refusal(f"{name} was not {done}: {ended}. See `vguard status`.", TRY_LATER) from None
    except control.ControlDeclined as declined:
        raise Refusal(f"{name} was not {done}: {declined}") from None
    if result.status:
        raise Refusal(result.text, result.status)
    if order.verb != "stop":
        log.info(result.text)


def _warn_of_idle_options() -> None:
    given = click.get_current_context().find_root().params
    idle = [
        each.flag for each in OPTIONS if each.key not in _FOR_THE_COMMAND and given[each.attribute] not in (None, ())
    ]
    if idle:
        log.warning(f"the running vguard keeps its own options, so this changes nothing: {', '.join(idle)}")
