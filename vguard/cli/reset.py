"""`vguard reset`: drop an instance's degraded settings, and lift its quarantine."""

import logging

import click

from vguard.cli.instances import choose, pass_named_settings
from vguard.core.exits import Refusal
from vguard.recovery.history_updates import reset
from vguard.settings import Settings
from vguard.store import control, discovery, files, lock

log = logging.getLogger(__name__)


@click.command("reset")
@pass_named_settings
def command(settings: Settings) -> None:
    """Drop an instance's degraded settings, and lift its quarantine.

    For the instance's owner and root. A vLLM that serves is left alone: the next start has the user's own
    settings, and `vguard reload` brings that about at once. The shield's quarantine ends now. The incidents are kept.
    """
    instance = choose(settings, to_change=True)
    try:
        try:
            log.info(control.order(instance.folder, control.Order("reset")).text)
        except control.NobodyListens:
            log.info(_reset_saved(instance))
    except control.ControlDeclined as declined:
        raise Refusal(f"{instance.summary.name} was not reset: {declined}") from None


def _reset_saved(instance: discovery.Instance) -> str:
    try:
        old = discovery.reset_history(instance.folder, reset)
    except lock.LockHeld:
        raise control.ControlDeclined("it runs on another host, or has only just started") from None
    except PermissionError:
        raise control.ControlDeclined(
            f"only its owner and root may do that, and {instance.folder} must be writable"
        ) from None
    except OSError as error:
        raise control.ControlDeclined(f"cannot write to {instance.folder} ({files.describe(error)})") from None
    if not old.changes:
        return f"{instance.summary.name} has no degraded settings ({instance.folder})"
    dropped = ", ".join(change.name for change in old.changes)
    return f"dropped {dropped} ({instance.folder}); the next start has your own settings"
