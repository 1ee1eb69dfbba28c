"""From a command to a `Launch`. Nothing in vLLM's arguments raises here: trouble becomes a remark."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from vguard.core.launch import Launch, Value
from vguard.core.version import Version
from vguard.launch.args.config_file import read_config
from vguard.launch.args.parse import parse
from vguard.launch.args.words import ConfiguredLaunch
from vguard.launch.command import assignments, changes_the_setting, inside_shell, locate
from vguard.launch.edit import reread
from vguard.releases.known import is_known, next_minor, treated_as

# What is kept of a command that we can read but neither check nor edit: enough to find its server.
_ENDPOINT_FLAGS = (
    *("--host", "--port", "--uds", "--api-key", "--headless", "--grpc", "--api-server-count"),
    *("--ssl-keyfile", "--ssl-certfile", "--ssl-cert-reqs", "--data-parallel-multi-port-external-lb"),
    *("--enable-sleep-mode", "--kv-transfer-config", "--ec-transfer-config"),  # when a request could do harm
    *("--data-parallel-size-local", "--checkpoint-prepare-on-startup"),  # when it is ready
    *("--skip-tokenizer-init", "--tokens-only"),  # what it can be asked
    *("--profiler-config", "--weight-transfer-config"),  # when it may stand still
    *("--enable-fault-tolerance", "--fault-tolerance-config"),
)


def wants_help(words: Sequence[str]) -> bool:
    flags = takewhile(lambda word: word != "--", words)
    return any(word in ("-h", "--hel", "--help") or word.startswith("--help=") for word in flags)


def read_serve(executable: str, words: Sequence[str], env: Mapping[str, str], version: Version | None) -> Launch:
    return _read((executable, "serve"), tuple(words), dict(env), version, serve=True)


def read_command(command: Sequence[str], env: Mapping[str, str], version: Version | None) -> Launch:
    command = tuple(command)
    found = locate(command)
    if found is None or changes_the_setting(command[: found.start]):
        options = _endpoint_options(inside_shell(command) or command, version)
        return Launch(command, (), dict(env), version, options, opaque=True)
    # PATH stays ours, since it finds the wrapper itself.
    assigned = {name: value for name, value in assignments(command[: found.start]).values() if name != "PATH"}
    program, words = command[: found.arguments], command[found.arguments :]
    return _read(program, words, {**env, **assigned}, version, serve=found.serve)


def as_development_build(launch: Launch) -> Launch:
    """A nightly is numbered after the last tag, and may already take what only the next release does."""
    if launch.version is None:
        return launch
    later = reread(replace(launch, version=next_minor(launch.version)), list(launch.words))
    lasting = {(remark.kind, remark.flag) for remark in later.remarks}
    remarks = (
        remark
        if remark.kind == "config-file" or (remark.kind, remark.flag) in lasting
        else replace(remark, certain=False)
        for remark in launch.remarks
    )
    return replace(launch, remarks=tuple(remarks))


def _read(
    program: tuple[str, ...], words: tuple[str, ...], env: dict[str, str], version: Version | None, *, serve: bool
) -> Launch:
    found = locate(program)
    wrapped = found is not None and found.start > 0
    config = read_config(words, treated_as(version), serve=serve)
    remarks = config.remarks
    unread = not config.words and any(remark.kind == "config-file" for remark in remarks)
    # A wrapper may change the folder, or write the file.
    unseen = config.unseen or (unread and wrapped)
    if unseen or not (is_known(version) or config.corrupt) or "--omni" in words:
        remarks = [replace(remark, certain=False) for remark in remarks]
    if unseen:
        # Half of the options would lead to wrong refusals, and to probing the wrong port.
        return Launch(program + words, (), env, version, {}, tuple(remarks), opaque=True)
    try:
        reading = parse(words, config.words, version, serve=serve)
    except RecursionError:  # a key with thousands of dots
        return Launch(program + words, (), env, version, {}, tuple(remarks), opaque=True)
    # With the file unread, its model is missing too; that is not a second fault.
    remarks += [remark for remark in reading.remarks if not (unread and remark.kind == "model")]
    if config.path is None:
        return Launch(program, words, env, version, reading.options, tuple(remarks))
    options = {**reading.options, "--config": config.path}
    return ConfiguredLaunch(program, words, env, version, options, tuple(remarks), config=tuple(config.words))


def _endpoint_options(command: Sequence[str], version: Version | None) -> dict[str, Value]:
    """Empty if the server cannot be found for sure; else --port is among them."""
    found = locate(command)
    if found is None or "--config" in command:
        return {}
    reading = parse(command[found.arguments :], (), version, serve=found.serve)
    if any(remark.kind in ("bad-value", "ambiguous-flag") for remark in reading.remarks):
        return {}
    options = {"--port": 8000} | {flag: value for flag, value in reading.options.items() if flag in _ENDPOINT_FLAGS}
    # A relative path may be meant from another folder.
    return options if str(options.get("--uds") or "/").startswith("/") else {}
