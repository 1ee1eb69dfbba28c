"""`vguard status`: how an instance is doing, or all of them."""

import logging
import os
import sys
import time

import click

from vguard.cli.instances import NoInstance, choose, evident, find, pass_named_settings
from vguard.cli.output import show, show_json, wrap_width
from vguard.cli.views.node import node_text
from vguard.cli.views.status import status_text
from vguard.core.documents import SCHEMA, Document
from vguard.core.exits import NOT_SERVING, OK
from vguard.settings import Settings
from vguard.store.discovery import Instance, blank_document, other_claims

log = logging.getLogger(__name__)


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pass_named_settings
def command(settings: Settings, as_json: bool) -> None:
    """Show how an instance is doing, or list them all.

    The exit status is 0 if the instance is serving, else 3. With several instances and no NAME, it is 0 if at least
    one runs, and all that run are serving.
    """
    as_json = as_json or settings.json
    try:
        found = [choose(settings)] if settings.name else find(settings)
    except NoInstance as nothing:
        log.warning(str(nothing))
        if as_json:
            show_json(blank_document(settings.name or "", "stopped", str(nothing)) | {"folder": None})
        sys.exit(NOT_SERVING)
    if as_json:
        show_json(_document(found))
    else:
        show(_text(found))
    states = {instance.summary.state for instance in found if instance.running}
    sys.exit(OK if states == {"serving"} else NOT_SERVING)


def _document(found: list[Instance]) -> Document:
    """A script that reads the one running instance keeps working when an ended one has left its folder."""

    def of(instance: Instance) -> Document:
        return instance.document | {"folder": str(instance.folder)}

    meant = evident(found)
    document = of(meant) if meant else {"schema": SCHEMA}
    return document | {"instances": list(map(of, found))} if len(found) > 1 else document


def _text(found: list[Instance]) -> str:
    now, width = time.time(), wrap_width()
    shared = {
        each.folder: other_claims(each.folder, each.summary.claimed_gpus, os.environ) for each in found if each.running
    }
    meant = evident(found)
    blocks = [status_text(meant, now, width, shared.get(meant.folder, ()))] if meant else []
    if len(found) > 1:
        blocks.append(node_text(sorted(found, key=lambda each: not each.running), shared, now, width))
    return "\n\n".join(blocks)
