"""`vguard stop`: end a running instance, and wait for that."""

import logging

import click

from vguard.cli.instances import choose, pass_named_settings
from vguard.cli.ordering import send_order
from vguard.settings import Settings
from vguard.store.control import Order

log = logging.getLogger(__name__)


@click.command("stop")
@pass_named_settings
def command(settings: Settings) -> None:
    """Drain an instance, stop it, and wait until it has ended.

    For the instance's owner and root. An instance that is not running counts as stopped.
    """
    if (instance := choose(settings, to_change=True)).running:
        send_order(settings, Order("stop", waits=True), "stopped")
    log.info(f"{instance.name} is stopped")
