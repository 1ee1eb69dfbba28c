"""`vguard serve`."""

import gc
from functools import partial

import click

from vguard.cli.options import invocation
from vguard.cli.passthrough import VerbatimCommand, become_vllm
from vguard.cli.prepare import prepare_serve
from vguard.engine.process.signals import take_signals
from vguard.launch.read import wants_help
from vguard.settings import Settings


@click.command("serve", cls=VerbatimCommand)
@click.pass_obj
def command(settings: Settings, words: tuple[str, ...]) -> None:
    """Check the launch, then supervise `vllm serve ARGS`."""
    if settings.mode == "off" or wants_help(words):
        become_vllm(settings, ["serve", *words])
    take_signals()
    gc.disable()  # imports make no garbage, and vLLM waits for them
    # Imported last: it takes about 0.3 s, which --mode off is spared, and in which a signal must not be lost.
    from vguard.supervisor.startup import supervise

    read = partial(prepare_serve, settings, need_vllm=True, invocation=invocation("serve"))
    supervise(settings, lambda arguments: read(words if arguments is None else arguments))
