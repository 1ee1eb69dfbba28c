"""`vguard incidents`: the failures that an instance has recorded."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import click

from vguard.cli.instances import NoInstance, choose, complete_name, find, named_settings
from vguard.cli.output import show, show_json, wrap_width
from vguard.cli.views.incidents import incident_markdown, incident_table
from vguard.core.documents import SCHEMA, incident_document
from vguard.core.exits import Refusal
from vguard.core.status import Incident
from vguard.settings import Settings
from vguard.store import files, incidents

log = logging.getLogger(__name__)


@click.command("incidents")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--name", "name_option", metavar="NAME", help="The instance, if there are several.")
@click.argument("name", required=False, shell_complete=complete_name)
@click.argument("wanted", metavar="[ID]", required=False)
@click.pass_obj
def command(settings: Settings, as_json: bool, name_option: str | None, name: str | None, wanted: str | None) -> None:
    """List an instance's failures, or print one for a bug report.

    ID is an incident's id, the start of one, or `last`. One incident is printed as Markdown.
    """
    if name is not None and wanted is None and (name_option or not _is_a_name(settings, name)):
        name, wanted = None, name
    settings = named_settings(name, name_option)
    as_json = as_json or settings.json
    folder = choose(settings).folder
    records = _load(folder)
    if wanted is not None:
        incident = _pick(records, wanted, folder)
        if as_json:
            show_json(incident_document(incident))
        else:
            show(incident_markdown(incident, wrap_width()))
    elif as_json:
        show_json({"schema": SCHEMA, "incidents": [incident_document(each) for each in records]})
    else:
        show(incident_table(records, folder, wrap_width()))


def _is_a_name(settings: Settings, word: str) -> bool:
    """A lone word may be a name or an id, and both may be numbers."""
    if word == "last":
        return False
    try:
        return bool(find(replace(settings, name=word)))
    except NoInstance:
        return not re.fullmatch(r"[\d-]*", word)


def _load(folder: Path) -> list[Incident]:
    try:
        return incidents.load(
            folder, incidents.KEPT, lambda path, why: log.warning(f"cannot read {path} ({why}); skipped")
        )
    except PermissionError:
        raise Refusal(f"the incidents in {folder} can be read only by the instance's owner and root") from None
    except OSError as error:
        raise Refusal(f"cannot read the incidents in {folder}: {files.describe(error)}") from None


def _pick(records: list[Incident], wanted: str, folder: Path) -> Incident:
    if not records:
        raise Refusal(f"there are no incidents in {folder}")
    if wanted == "last":
        return records[-1]
    matches = [each for each in records if each.id == wanted] or [
        each for each in records if each.id.startswith(wanted)
    ]
    if len(matches) != 1:
        how_many = f"{len(matches)} incidents have an id that starts with" if matches else "no incident has the id"
        raise Refusal(f"{how_many} {wanted!r}; `vguard incidents` lists them, and `last` is the latest")
    return matches[0]
