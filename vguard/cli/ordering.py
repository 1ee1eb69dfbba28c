"""Sends an order to a running instance, and shows what comes back."""

import logging

from vguard.cli.instances import NoInstance, choose
from vguard.cli.output import tell
from vguard.core.exits import NOT_SERVING, TRY_LATER, Refusal
from vguard.settings import Settings
from vguard.store import control

log = logging.getLogger(__name__)


def send_order(settings: Settings, order: control.Order, done: str) -> None:
    """Raises Refusal unless it succeeds. `done` completes "NAME was not ..."."""
    try:
        instance = choose(settings, to_change=True)
    except NoInstance as nothing:
        raise Refusal(str(nothing), NOT_SERVING) from None
    name = instance.summary.name
    try:
        result = control.order(instance.folder, order, tell)
    except control.NobodyListens:
        if instance.running:
            raise Refusal(f"{name} cannot be reached: it runs on another host, or has only just started") from None
        raise Refusal(f"{name} is not running ({instance.folder}); start it with `vguard serve`", NOT_SERVING) from None
    except control.EndedMeanwhile as ended:
        raise Refusal(f"{name} was not {done}: {ended}. See `vguard status`.", TRY_LATER) from None
    except control.ControlDeclined as declined:
        raise Refusal(f"{name} was not {done}: {declined}") from None
    if result.status:
        raise Refusal(result.text, result.status)
    if order.verb != "stop":
        log.info(result.text)
