"""`vguard reload`: have a running instance replace its vLLM by one with other arguments."""

import contextlib
import logging
import os
from dataclasses import replace

import click

from vguard.cli.instances import NoInstance, find, named_settings
from vguard.cli.ordering import send_order
from vguard.cli.passthrough import VerbatimCommand
from vguard.cli.unit_reload import edited_variables, units_vguard
from vguard.launch.read import wants_help
from vguard.settings import Settings
from vguard.store.control import Order

log = logging.getLogger(__name__)


@click.command("reload", cls=VerbatimCommand, options_metavar="[--name NAME] [ARGS]", add_help_option=False)
@click.pass_context
def command(ctx: click.Context, words: tuple[str, ...]) -> None:
    """Replace the running vLLM by one with other arguments.

    ARGS are all of vLLM's arguments, as after `serve`. Without them, the arguments stay, and --config is read anew.
    Relative paths start from the running vguard's folder, and the variables stay its own. A lone word is a name if
    an instance has it.

    For the instance's owner and root. The exit status is 0 if the new launch serves, 78 if it was refused and
    nothing was touched, and 75 if it failed and the last good launch is back.
    """
    if wants_help(words):
        click.echo(ctx.get_help())
        return
    settings, words = _take_name(ctx.obj, words)
    order = Order("reload", words or None, waits=True)
    if (vguard := units_vguard(os.environ)) is None:
        send_order(settings, order, "reloaded")
        if words:
            log.info("the new arguments last until vguard ends; put them in the unit or start script to keep them")
        return
    if edited := edited_variables(os.environ, vguard):
        log.warning(f"only `systemctl restart` takes up variables, and these differ from vguard's: {', '.join(edited)}")
    send_order(settings, order, "reloaded", progress=lambda line: None)  # the journal has those lines from vguard


def _take_name(settings: Settings, words: tuple[str, ...]) -> tuple[Settings, tuple[str, ...]]:
    """As after `restart` and `stop`. Taken for a model, a name would replace every argument of a server that works."""
    match words:
        case ("--name", name, *rest):
            return named_settings(name), tuple(rest)
        case (word, *rest) if word.startswith("--name="):
            return named_settings(word.removeprefix("--name=")), tuple(rest)
        case (word,) if not word or not settings.name:
            with contextlib.suppress(NoInstance):
                if not word or find(replace(settings, name=word)):
                    return named_settings(word), ()
    return settings, words
