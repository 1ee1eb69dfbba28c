"""Handing a command line to vLLM unchanged."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click
from click.shell_completion import CompletionItem

from vguard.cli.completion import complete_vllm_word
from vguard.cli.prepare import original_environment
from vguard.cli.typos import catch_typo
from vguard.core.exits import NOT_FOUND, Refusal
from vguard.launch.install import find_vllm
from vguard.report.systemd import hand_over
from vguard.settings import Settings


class VerbatimCommand(click.Command):
    """A command whose words click must not touch: they arrive as `words`, `--` and `--help` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = tuple(args)
        return []

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return complete_vllm_word(ctx, incomplete)


def become(settings: Settings, command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replaces this process with `command`."""
    if settings.mode == "off":
        hand_over(env)
    # Python ignores these two, and an ignored signal would survive the exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise Refusal(
            f"cannot run {command[0]}: {error.strerror}. Check the path and its #! line.", NOT_FOUND
        ) from None


def become_vllm(settings: Settings, words: Sequence[str]) -> NoReturn:
    env = original_environment()
    become(settings, [find_vllm(settings.vllm, env), *words], env)


def command_for(name: str, own_commands: Sequence[str]) -> click.Command:
    @click.command(name, cls=VerbatimCommand)
    @click.pass_obj
    def command(settings: Settings, words: tuple[str, ...]) -> None:
        catch_typo(settings, name, own_commands)
        become_vllm(settings, [name, *words])

    return command
