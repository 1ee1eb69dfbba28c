"""`vguard status`: how an instance is doing."""

import logging
import sys
import time

import click

from vguard.cli.instances import NoInstance, choose, pass_named_settings
from vguard.cli.output import show, show_json
from vguard.cli.views.status import status_text
from vguard.core.exits import NOT_SERVING, OK
from vguard.settings import Settings
from vguard.store.discovery import blank_document

log = logging.getLogger(__name__)


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pass_named_settings
def command(settings: Settings, as_json: bool) -> None:
    """Show how a running or ended instance is doing.

    The exit status is 0 if it is serving, else 3.
    """
    as_json = as_json or settings.json
    try:
        instance = choose(settings)
    except NoInstance as nothing:
        log.warning(str(nothing))
        if as_json:
            show_json(blank_document(settings.name or "", "stopped", str(nothing)) | {"folder": None})
        sys.exit(NOT_SERVING)
    if as_json:
        show_json(instance.document | {"folder": str(instance.folder)})
    else:
        show(status_text(instance, time.time()))
    sys.exit(OK if instance.summary.state == "serving" else NOT_SERVING)
