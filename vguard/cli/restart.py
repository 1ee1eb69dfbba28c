"""`vguard restart`: have a running instance restart its vLLM."""

import logging

import click

from vguard.cli.instances import NoInstance, choose
from vguard.core.exits import NOT_SERVING, Refusal
from vguard.settings import Settings
from vguard.store import control

log = logging.getLogger(__name__)


@click.command("restart")
@click.pass_obj
def command(settings: Settings) -> None:
    """Restart an instance's vLLM. Without --shield, requests in flight are cut.

    For the instance's owner and root. It returns at once; `vguard status` shows when vLLM serves again.
    """
    try:
        instance = choose(settings, to_change=True)
    except NoInstance as nothing:
        raise Refusal(str(nothing), NOT_SERVING) from None
    name = instance.summary.name
    try:
        log.info(control.order(instance.folder, "restart"))
    except control.NobodyListens:
        if instance.running:
            raise Refusal(f"{name} cannot be reached: it runs on another host, or has only just started") from None
        raise Refusal(f"{name} is not running ({instance.folder}); start it with `vguard serve`", NOT_SERVING) from None
    except control.ControlDeclined as declined:
        raise Refusal(f"{name} was not restarted: {declined}") from None
