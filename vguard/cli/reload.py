"""`vguard reload`: have a running instance replace its vLLM by one with other arguments."""

import click

from vguard.cli.ordering import send_order
from vguard.cli.passthrough import VerbatimCommand
from vguard.launch.read import wants_help
from vguard.store.control import Order


@click.command("reload", cls=VerbatimCommand, options_metavar="[ARGS]", add_help_option=False)
@click.pass_context
def command(ctx: click.Context, words: tuple[str, ...]) -> None:
    """Replace the running vLLM by one with other arguments.

    ARGS are all of vLLM's arguments, as after `serve`. Without them, the arguments stay, and --config is read anew.
    Relative paths start from the running vguard's folder, and the variables stay its own.

    For the instance's owner and root. The exit status is 0 if the new launch serves, 78 if it was refused and
    nothing was touched, and 75 if it failed and the last good launch is back.
    """
    if wants_help(words):
        click.echo(ctx.get_help())
        return
    send_order(ctx.obj, Order("reload", words or None, waits=True), "reloaded")
