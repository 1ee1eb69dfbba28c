"""The file that vLLM's --config names, as the words that vLLM makes of it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vguard.core.launch import ArgumentProblem
from vguard.core.version import Version
from vguard.launch.args.words import Word
from vguard.releases import features
from vguard.releases.hints import about_unknown
from vguard.releases.table import spellings

if TYPE_CHECKING:
    from vguard.yamlfile import YamlEntry


@dataclass
class ConfigFile:
    path: str | None = None
    words: list[Word] = field(default_factory=list)
    remarks: list[ArgumentProblem] = field(default_factory=list)
    corrupt: bool = False  # it is there, and no release could parse it
    unseen: bool = False  # vLLM may read options from it that we could not

    def fault(self, message: str, remedy: str, *, certain: bool) -> "ConfigFile":
        self.remarks.append(ArgumentProblem("config-file", "--config", message, remedy, certain))
        return self


def read_config(words: Sequence[str], version: Version, *, serve: bool) -> ConfigFile:
    config = ConfigFile()
    if "--config" not in words:
        return config
    if words.count("--config") > 1:
        return config.fault("--config is given more than once", "Merge the files.", certain=True)
    if words[-1] == "--config":
        return config.fault("--config names no file", "Write --config FILE.", certain=True)
    path = config.path = words[words.index("--config") + 1]
    if path.rpartition(".")[2] not in ("yaml", "yml"):
        return config.fault(f"vLLM will not read {path}", "End its name in .yaml or .yml, in lower case.", certain=True)

    # Imported here to save `check` and the launch about 30 ms when there is no --config.
    from vguard.yamlfile import YamlBeyondLimits, YamlError, read_yaml

    try:
        document = read_yaml(path)
    except YamlBeyondLimits as error:
        config.unseen = True
        return config.fault(f"{error}, so vguard did not read it", "Check that it is the right file.", certain=False)
    except YamlError as error:
        config.corrupt = os.path.isfile(path)
        return config.fault(str(error), "Correct the file, or the path after --config.", certain=True)
    if document.encoding != "UTF-8":
        # vLLM reads it in the locale's encoding, which might be an 8-bit one.
        message = f"{path} is saved as {document.encoding}, which vLLM cannot read"
        config.fault(message, "Save it as UTF-8.", certain=document.encoding == "UTF-16")
    if document.empty:
        message = f"{path} is empty, and vLLM is likely to stop on that with an AttributeError"
        config.fault(message, "Write {} in it, or drop --config.", certain=False)
    # A repeated key keeps its first place and its last value.
    for entry in {entry.key: entry for entry in document.entries}.values():
        where = f"{path}:{entry.line}"
        try:
            config.words += [Word(text, where=where) for text in _words(entry, where, version, serve, config)]
        except (TypeError, ValueError):
            message = f"{where}: vLLM cannot make a flag of this entry"
            config.fault(message, "Put dates and numeric keys in quotes.", certain=False)
    return config


def _words(entry: "YamlEntry", where: str, version: Version, serve: bool, config: ConfigFile) -> list[str]:
    flag, value = "--" + entry.key, entry.value
    if isinstance(value, bool):
        # As with the --no- form below, vLLM finds these switches only in the `python -m` form.
        takes_value = entry.key in ("enable_chunked_prefill", "multi_step_stream_outputs") and not serve
        if takes_value and features.CONFIG_PASSES_BOOLEAN_VALUES.holds_for(version):
            return [flag, str(value)]
        return [flag] if value else _switched_off(entry.key, where, version, serve, config)
    if isinstance(value, list) and features.CONFIG_EXPANDS_LISTS.holds_for(version):
        return [flag, *map(str, value)] if value else []
    if isinstance(value, dict) and features.CONFIG_MAPPINGS_BECOME_JSON.holds_for(version):
        return [flag, json.dumps(value)]
    return [flag, str(value)]


def _switched_off(key: str, where: str, version: Version, serve: bool, config: ConfigFile) -> list[str]:
    known = spellings(version)
    # vLLM looks for the --no- form in its outermost parser, which under `vllm serve` has none of these flags.
    if features.CONFIG_FALSE_BECOMES_NO_FORM.holds_for(version) and not serve and f"--no-{key}" in known:
        return [f"--no-{key}"]
    name = key.replace("_", "-")
    spelling = known.get(f"--{name}")
    if spelling and not spelling.negated and spelling.flag.may_be_on:
        message = f"{where}: vLLM drops `{key}: false`, so it keeps its default"
        remedy = f"Write `no-{name}: true`." if f"--no-{name}" in known else f"Pass --{name}=False on the command line."
        config.remarks.append(ArgumentProblem("config-ignored", spelling.flag.name, message, remedy))
    elif "." in key:
        message = f"{where}: vLLM drops `{key}: false`"
        config.remarks.append(ArgumentProblem("config-ignored", f"--{name}", message, 'Put "false" in quotes.'))
    elif not spelling:
        message, remedy = about_unknown(version, f"--{name}")
        config.remarks.append(ArgumentProblem("unknown-flag", f"--{name}", f"{where}: {message}", remedy))
    return []
