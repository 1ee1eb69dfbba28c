"""The files that a launch's flags name and that are not there."""

from collections.abc import Iterator

from vguard.core.launch import Launch
from vguard.host.obstacles import is_absent
from vguard.launch.install import Install
from vguard.launch.support import is_builtin_template

_ALWAYS_PATHS = ("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--allowed-local-media-path")
_NAMES_OR_PATHS = ("--tokenizer", "--hf-config-path", "--tool-parser-plugin", "--reasoning-parser-plugin")


def missing_files(launch: Launch, install: Install) -> dict[str, tuple[str, ...]]:
    missing: dict[str, tuple[str, ...]] = {}
    for flag, path in _named_paths(launch, install):
        if is_absent(path):
            missing[flag] = (*missing.get(flag, ()), path)
    return missing


def _named_paths(launch: Launch, install: Install) -> Iterator[tuple[str, str]]:
    for flag in _ALWAYS_PATHS:
        if path := launch.text(flag):
            yield flag, path
    for flag in _NAMES_OR_PATHS:
        if (path := launch.text(flag)) and _is_path(path):
            yield flag, path
    template = launch.text("--chat-template")
    # With any of these characters vLLM takes the value for the template itself.
    if template and not set(template) & set("{}\n") and not is_builtin_template(install, template):
        yield "--chat-template", template
    modules = launch.get("--lora-modules")
    for module in modules if isinstance(modules, list) else ():
        place = module.get("path") if isinstance(module, dict) else str(module).partition("=")[2]
        if isinstance(place, str) and _is_path(place):
            yield "--lora-modules", place


def _is_path(value: str) -> bool:
    return value.startswith(("/", "./", "../")) or value.endswith(".py")
