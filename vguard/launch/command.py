"""Finds vLLM in a command that starts it, behind whatever wraps it."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from vguard.releases import modules

_SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")

# Behind these, vLLM sees other files, ports or GPUs than we do, so nothing can be concluded from its arguments.
_ELSEWHERE = (
    *("docker", "podman", "nerdctl", "kubectl", "oc", "apptainer", "singularity", "enroot", "chroot", "nsenter"),
    *("unshare", "bwrap", "ssh", "srun", "salloc", "sbatch", "mpirun", "mpiexec", "systemd-run", "ray"),
)
# These stay on this machine, but under another user, folder or environment.
_OTHER_USER = ("sudo", "su", "runuser", "doas")
_OTHER_SETTING = ("--directory", "--env-file", "--cwd", "--chdir")

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


class VllmInCommand(NamedTuple):
    start: int  # the word that is `vllm`, or the Python that runs it
    arguments: int  # the first of vLLM's arguments
    serve: bool  # False for the `python -m` form of the API server


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"(python|pypy)[\d.]*t?", os.path.basename(word)))


def locate(command: Sequence[str]) -> VllmInCommand | None:
    for at, word in enumerate(command):
        name = os.path.basename(word)
        if name in _ELSEWHERE:
            return None
        module = word.removeprefix("-m")
        serve = (name == "vllm" or module == modules.COMMAND_LINE) and tuple(command[at + 1 : at + 2]) == ("serve",)
        if serve or module in modules.API_SERVERS or word.endswith("vllm/entrypoints/openai/api_server.py"):
            pythons = [place for place in range(at) if is_python(command[place])]
            direct = pythons and all(each.startswith("-") for each in command[pythons[-1] + 1 : at])
            return VllmInCommand(pythons[-1] if direct else at, at + 1 + serve, serve)
    return None


def assignments(wrapper: Sequence[str]) -> dict[int, tuple[str, str]]:
    """The `NAME=value` words that follow an `env`, by place."""
    found = {}
    after_env = False
    for at, word in enumerate(wrapper):
        if after_env and ASSIGNMENT.fullmatch(word):
            name, _, value = word.partition("=")
            found[at] = (name, value)
        else:
            after_env = os.path.basename(word) == "env"
    return found


def changes_the_setting(wrapper: Sequence[str]) -> bool:
    """Whether vLLM will run as another user, in another folder, or with variables that we cannot know."""
    for word, following in zip(wrapper, [*wrapper[1:], ""], strict=False):
        name = os.path.basename(word)
        if name in (*_OTHER_USER, *_SHELLS) or word.partition("=")[0] in _OTHER_SETTING:
            return True
        if name == "env" and following.startswith("-"):
            return True
    return False


def inside_shell(command: Sequence[str]) -> list[str] | None:
    """The words that start vLLM in `bash -c SCRIPT`, if it does so once and the shell would expand nothing in them."""
    if len(command) < 3 or os.path.basename(command[0]) not in _SHELLS or not re.fullmatch(r"-\w*c", command[1]):
        return None
    script = command[2].replace("\\\n", "")
    lexer = shlex.shlex(script.replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    simple: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip("();<>|&"):
                simple.append([])
            else:
                simple[-1].append(word)
    except ValueError:
        return None
    starts = [words for words in simple if locate(words)]
    if len(starts) != 1 or "`" in script or any(re.search(r"[$*?]|^~", word) for word in starts[0]):
        return None
    return starts[0]
