"""Telling a mistyped command of vguard's from a command of vLLM's."""

import logging
from collections.abc import Sequence

from vguard.cli.prepare import prepare_serve
from vguard.core.exits import Refusal
from vguard.releases.commands import VLLM_COMMANDS
from vguard.releases.hints import nearest
from vguard.releases.known import may_be_newer
from vguard.settings import Settings

log = logging.getLogger(__name__)

_CLOSE = 0.75  # two letters swapped in a word of four


def catch_typo(settings: Settings, word: str, commands: Sequence[str]) -> None:
    """Raises Refusal if `word` is close to one of `commands`, and the installed vLLM cannot have it either."""
    near = nearest(word, [*commands, *VLLM_COMMANDS], _CLOSE)
    if near not in commands or settings.mode == "off":
        return
    hint = f"Did you mean `vguard {near}`?"
    try:
        launch, _ = prepare_serve(settings, (), need_vllm=True)
    except Refusal:
        raise Refusal(f"there is no command {word!r}. {hint}") from None
    if not may_be_newer(launch.version):
        raise Refusal(f"there is no command {word!r}. {hint} To hand it to vLLM all the same, add --mode off.")
    log.warning(f"{word!r} is handed to vLLM, which may have such a command. {hint}")
