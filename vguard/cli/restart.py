"""`vguard restart`: have a running instance restart its vLLM."""

import click

from vguard.cli.instances import pass_named_settings
from vguard.cli.ordering import send_order
from vguard.settings import Settings
from vguard.store.control import Order


@click.command("restart")
@click.option("--wait", is_flag=True, help="Show its progress, and wait for the result, as `reload` does.")
@pass_named_settings
def command(settings: Settings, wait: bool) -> None:
    """Check the launch again, then drain and restart vLLM.

    For the instance's owner and root. If the check fails, the exit status is 78 and nothing is touched.
    Otherwise it returns at once; `vguard status` shows when vLLM serves again.
    """
    send_order(settings, Order("restart", waits=wait), "restarted")
