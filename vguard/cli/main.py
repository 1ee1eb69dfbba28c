"""The `vguard` command: its options, and the choice of subcommand."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from vguard import __version__
from vguard.cli.options import settings_from, with_options
from vguard.cli.output import PREFIX, tell
from vguard.cli.passthrough import command_for
from vguard.cli.prepare import vllm_version_text
from vguard.core.exits import Refusal
from vguard.core.text import printable
from vguard.report.console import log_to
from vguard.settings import OPTIONS

# Each is a module of this package, imported only when it is asked for, so that `check` loads no part of the supervisor.
COMMANDS = ("serve", "run", "check", "explain", "status", "incidents", "reload", "restart", "stop", "reset")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = importlib.import_module(f"vguard.cli.{cmd_name}").command
            return command
        if cmd_name.startswith("-"):
            return None
        return command_for(cmd_name, COMMANDS)


@click.group(
    cls=Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Any other subcommand, such as `bench` or `chat`, is handed to vLLM.",
)
@with_options
@click.option("--version", "show_version", is_flag=True, help="Show vguard's version, then vLLM's.")
@click.pass_context
def vguard(ctx: click.Context, /, show_version: bool, **flags: Any) -> None:
    """Check, watch and restart vLLM. Write `vguard serve ARGS` where `vllm serve ARGS` stood.

    vguard's options stand before the subcommand. Every word after `serve` or `check` is vLLM's.
    """
    ctx.obj = settings_from(flags, os.environ)
    log_to(lambda line: tell(line.decode().removeprefix(PREFIX).removesuffix("\n")), ctx.obj.log_level)
    if show_version:
        click.echo(f"vguard {__version__}\n{printable(vllm_version_text(ctx.obj))}")
        ctx.exit()
    if ctx.invoked_subcommand is None:
        raise click.UsageError("Name a subcommand, such as `vguard serve MODEL`.")


def main() -> None:
    try:
        sys.exit(vguard.main(prog_name="vguard", standalone_mode=False))
    except Refusal as refusal:
        _fail(str(refusal), refusal.status)
    except click.NoSuchOption as error:
        is_misplaced = error.option_name in ("--settings", *(option.flag for option in OPTIONS))
        hint = "vguard's own options stand before the command." if is_misplaced else "See `vguard --help`."
        _fail(f"{error.format_message()} {hint}", 2)
    except click.ClickException as error:
        _fail(f"{error.format_message()} See `vguard --help`.", 2)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, status: int) -> None:
    for line in message.split("\n"):
        tell(line)
    sys.exit(status)
