"""The flags of `vllm serve`, release by release.

flags.json gives each flag the shape that it has in the last release to have it (scripts/new_release writes it).
An entry that a refresh replaced stays under `earlier`, by the first release without it. For the releases
from before the first refresh, `_EARLIER` lists the shapes that are known to differ.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vguard.core.version import Version
from vguard.releases import features
from vguard.releases.known import NEWEST, OLDEST, at_least, may_be_older, release, treated_as

# `toggle` has a --no- form and `nothing` has not; `maybe` takes no value or one; `repeated` collects one at each use.
Takes = Literal["nothing", "toggle", "maybe", "one", "many", "repeated"]


class Flag(NamedTuple):
    name: str
    takes: Takes
    type: str = "text"  # a key of values.CONVERTERS
    nullable: bool = False  # `None` and the empty string unset it
    choices: tuple[Any, ...] = ()
    may_be_on: bool = False  # a toggle that vLLM can turn on unasked
    sure: bool = False  # the shape is known for this very release, and not just taken over from a later one

    @property
    def is_switch(self) -> bool:
        return self.takes in ("nothing", "toggle")


class Spelling(NamedTuple):
    flag: Flag
    negated: bool = False


HELP = Flag("--help", "nothing")

_SERVER_SWITCHES = (
    *("--allow-credentials", "--disable-fastapi-docs", "--disable-frontend-multiprocessing"),
    *("--disable-uvicorn-access-log", "--enable-auto-tool-choice", "--enable-prompt-tokens-details"),
    *("--enable-request-id-headers", "--enable-server-load-tracking", "--enable-ssl-refresh"),
    "--return-tokens-as-token-ids",
)

# Flag, the first release without this shape, and the shape. The first match counts.
_EARLIER: tuple[tuple[str, str, Takes, str], ...] = (
    *((name, "0.10.0", "nothing", "text") for name in _SERVER_SWITCHES),
    ("--api-key", "0.10.1", "one", "text"),
    ("--collect-detailed-traces", "0.8.5", "one", "text"),
    ("--disable-log-requests", "0.10.1", "nothing", "text"),
    ("--disable-mm-preprocessor-cache", "0.10.1", "toggle", "text"),
    ("--enable-chunked-prefill", "0.8.5", "maybe", "truth"),
    ("--enable-multimodal-encoder-data-parallel", "0.10.2", "toggle", "text"),
    ("--ignore-patterns", "0.8.5", "repeated", "text"),
    ("--max-model-len", "0.8.4", "one", "int"),
    ("--max-model-len", "0.14", "one", "size"),
    ("--max-num-batched-tokens", "0.9.1", "one", "int"),
    ("--multi-step-stream-outputs", "0.8.5", "maybe", "truth"),
)

# Before these releases, `None` unset the flag where flags.json says that it is text, or the reverse.
_NULLABLE_CHANGED = {
    **dict.fromkeys(("--served-model-name", "--tokenizer"), "0.9.0"),
    **dict.fromkeys(("--middleware", "--tool-call-parser"), "0.10.0"),
}

# What these take is known for every release. Other flags are sure only if they are switches.
_STEADY = frozenset(
    f"--{name}"
    for name in (
        *("port", "host", "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "dtype"),
        *("max-model-len", "max-num-batched-tokens", "max-num-seqs", "gpu-memory-utilization", "limit-mm-per-prompt"),
    )
)


@cache
def entries() -> Mapping[str, Mapping[str, Any]]:
    """flags.json as it stands: every flag that any known release has."""
    flags: Mapping[str, Mapping[str, Any]] = json.loads(Path(__file__).with_name("flags.json").read_bytes())["flags"]
    return flags


def entry_of(name: str, version: Version) -> Mapping[str, Any]:
    """The entry that holds for this release. Empty if no known release has the flag."""
    entry = entries().get(name, {})
    replaced = (old for until, old in entry.get("earlier", {}).items() if not at_least(version, release(until)))
    return next(replaced, entry)


def is_yet_to_come(entry: Mapping[str, Any], version: Version) -> bool:
    return not at_least(version, release(entry["since"]))


def is_removed(entry: Mapping[str, Any], version: Version) -> bool:
    return "removed" in entry and at_least(version, release(entry["removed"]))


@cache
def spellings(version: Version | None) -> Mapping[str, Spelling]:
    """Every word that this release's parser knows as a flag."""
    version = treated_as(version)
    found = {"-h": Spelling(HELP), "--help": Spelling(HELP)}
    derived = {}
    for name in entries():
        entry = entry_of(name, version)
        if is_yet_to_come(entry, version) or is_removed(entry, version):
            continue
        flag = _shape(entry.get("same_as", name), entry, version)
        found[name] = Spelling(flag)
        found.update(
            {short: Spelling(flag) for short, at in entry.get("short", {}).items() if at_least(version, release(at))}
        )
        if flag.takes == "toggle":
            derived.update(dict.fromkeys(_negations(name, version), Spelling(flag, negated=True)))
    if features.O_MEANS_COMPILATION_CONFIG.holds_for(version):
        found["-O"] = found["--compilation-config"]
    return derived | found


def _shape(name: str, entry: Mapping[str, Any], version: Version) -> Flag:
    takes, kind = entry["takes"], entry.get("type", "text")
    for flag, until, old_takes, old_kind in _EARLIER:
        if flag == name and not at_least(version, release(until)):
            takes, kind = old_takes, old_kind
            break
    if (
        takes == "toggle"
        and not features.NO_FORM_FOR_SWITCHES.holds_for(version)
        and name not in ("--enable-prefix-caching", "--use-tqdm-on-load")
    ):
        takes = "nothing"
    recorded = features.FLAG_SHAPES_ARE_RECORDED.holds_for(version)
    choices = tuple(entry.get("choices", ())) if recorded else ()
    sure = recorded or name in _STEADY or takes in ("nothing", "toggle")
    nullable = entry.get("nullable", False)
    if name in _NULLABLE_CHANGED and not at_least(version, release(_NULLABLE_CHANGED[name])):
        nullable = not nullable
    return Flag(name, takes, kind, nullable, choices, entry.get("may_be_on", False), sure)


def _negations(name: str, version: Version) -> list[str]:
    words = [f"--no-{name[2:]}"]
    if features.ENABLE_AND_DISABLE_ARE_INVERSES.holds_for(version):
        for one, other in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
            if name.startswith(one):
                words.append(other + name.removeprefix(one))
    return words


def find_flag(version: Version | None, name: str) -> Flag | None:
    """The flag that `name` spells in full and in the positive."""
    spelling = spellings(version).get(name)
    return spelling.flag if spelling and not spelling.negated else None


def has_flag(version: Version | None, flag: str) -> bool:
    """`flag` is in full, positive spelling. An unknown version counts as the newest."""
    return find_flag(version, flag) is not None


def is_safe_to_add(version: Version | None, name: str) -> bool:
    """A flag that vLLM lacks stops it. So where vLLM may be of any age, only one that all releases have is safe."""
    if not may_be_older(version):
        return True
    oldest, newest = find_flag(OLDEST, name), find_flag(NEWEST, name)
    return oldest is not None and newest is not None and oldest.is_switch == newest.is_switch
