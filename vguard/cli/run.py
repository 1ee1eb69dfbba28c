"""`vguard run`."""

import gc

import click

from vguard.cli.options import invocation
from vguard.cli.passthrough import become
from vguard.cli.prepare import original_environment, prepare_command
from vguard.engine.process.signals import take_signals
from vguard.launch.command import locate
from vguard.settings import Settings


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND")
@click.pass_obj
def command(settings: Settings, words: tuple[str, ...]) -> None:
    """Like `serve`, for any command that starts vLLM."""
    if settings.mode == "off" or "--help" in words:
        become(settings, words, original_environment())
    take_signals()
    gc.disable()  # imports make no garbage, and vLLM waits for them
    # Imported last: it takes about 0.3 s, which --mode off is spared, and in which a signal must not be lost.
    from vguard.supervisor.startup import supervise

    own_words, found = invocation("run", "--"), locate(words)
    program = words[: found.arguments] if found else words
    supervise(settings, lambda new: prepare_command(settings, words if new is None else (*program, *new), own_words))
