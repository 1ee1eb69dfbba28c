"""`vguard check`: run the preflight rules without starting vLLM."""

import sys
from dataclasses import replace

import click

from vguard.cli.output import show, show_json, wrap_width
from vguard.cli.passthrough import VerbatimCommand
from vguard.cli.prepare import prepare_serve
from vguard.cli.views.check import check_document, check_text
from vguard.core.exits import HOPELESS, OK
from vguard.host.facts import gather_facts
from vguard.launch.read import wants_help
from vguard.launch.secrets import Scrubber
from vguard.preflight.fit import summarize
from vguard.preflight.run import run_rules
from vguard.settings import Settings


@click.command("check", cls=VerbatimCommand, options_metavar="[--json] ARGS", add_help_option=False)
@click.pass_context
def command(ctx: click.Context, words: tuple[str, ...]) -> None:
    """Check a launch without starting vLLM.

    ARGS are the arguments of `vllm serve`. With --json as the first word, the report is JSON.
    The exit status is 78 if vLLM is certain to fail, else 0.
    """
    settings: Settings = ctx.obj
    as_json = settings.json or words[:1] == ("--json",)
    words = words[words[:1] == ("--json",) :]
    if wants_help(words):
        click.echo(ctx.get_help())
        return
    launch, install = prepare_serve(settings, words, need_vllm=False)
    facts = gather_facts(launch, install, spare_gpus=settings.spare_gpus)
    scrub = Scrubber(launch)
    findings = [
        replace(finding, message=scrub(finding.message), remedy=scrub(finding.remedy))
        for finding in run_rules(launch, facts, settings.skip_check)
    ]
    fit = summarize(launch, facts)
    if as_json:
        show_json(check_document(launch, findings, fit, scrub))
    else:
        show(check_text(launch, findings, fit, scrub, wrap_width()))
    sys.exit(HOPELESS if any(finding.severity == "error" for finding in findings) else OK)
