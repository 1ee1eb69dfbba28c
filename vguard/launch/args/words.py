"""Sorts vLLM's words into flags with their values, and the rest.

This follows vLLM's FlexibleArgumentParser and the argparse under it, step by step. argparse itself will not do:
it stops at the first fault, cannot pass over a plugin's flag, and does not say which words made a value.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vguard.core.launch import Launch
from vguard.core.version import Version
from vguard.launch.args.values import dotted_value, level_key
from vguard.releases import features
from vguard.releases.table import Spelling, spellings

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")


class Word(NamedTuple):
    text: str
    places: tuple[int, ...] = ()  # the words of the command line that it was made from
    where: str = ""  # `file:line`, for a word from --config
    dotted: bool = False  # built from dotted keys


@dataclass
class FlagUse:
    """One appearance of a flag."""

    word: Word
    typed: str  # without its `=value`
    matches: tuple[str, ...]  # the spellings that it may stand for: none if unknown, several if ambiguous
    spelling: Spelling | None
    attached: str | None = None  # the value in the same word
    values: list[Word] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        return [self.attached] if self.attached is not None else [word.text for word in self.values]

    @property
    def places(self) -> set[int]:
        return {place for word in (self.word, *self.values) for place in word.places}

    @property
    def is_exact(self) -> bool:
        """Spelt in full. A plugin could own any other word."""
        return self.matches == (self.typed,)


class LooseWord(NamedTuple):
    """A word that belongs to no flag."""

    word: Word
    after: FlagUse | None


def numbered(words: Iterable[str]) -> list[Word]:
    return [Word(text, (place,)) for place, text in enumerate(words)]


def scan(words: Sequence[Word], version: Version) -> tuple[list[FlagUse], list[LooseWord]]:
    words = _respelt(words, version)
    if features.DOTTED_KEYS.holds_for(version):
        words = _dotted_keys_folded(words, version)
    known = spellings(version)
    uses: list[FlagUse] = []
    loose: list[LooseWord] = []
    flags_ended = False
    for word in words:
        if word.text == "--" and not flags_ended:
            flags_ended = True
        elif not flags_ended and (use := _as_flag(word, known)):
            uses.append(use)
        elif not flags_ended and uses and _has_room(uses[-1]):
            uses[-1].values.append(word)
        else:
            loose.append(LooseWord(word, uses[-1] if uses else None))
    return uses, loose


def _has_room(use: FlagUse) -> bool:
    if use.attached is not None:
        return False
    if use.spelling is None:  # a plugin's flag may take any number
        return True
    flag = use.spelling.flag
    return not flag.is_switch and (flag.takes == "many" or not use.values)


def _as_flag(word: Word, known: Mapping[str, Spelling]) -> FlagUse | None:
    text = word.text
    if not text.startswith("-") or text == "-":
        return None
    typed, equals, rest = text.partition("=")
    attached = rest if equals else None
    if typed in known:
        return FlagUse(word, typed, (typed,), known[typed], attached)
    matches = tuple(name for name in known if name.startswith(typed if text.startswith("--") else text))
    if text[:2] in known:  # -n2
        matches, attached = (text[:2], *matches), text[2:]
    if not matches and (_NEGATIVE_NUMBER.fullmatch(text) or " " in text):
        return None
    return FlagUse(word, typed, matches, known[matches[0]] if len(matches) == 1 else None, attached)


def _respelt(words: Sequence[Word], version: Version) -> list[Word]:
    """Underscores become dashes, and -O becomes what it means in this release."""
    means_config = features.O_MEANS_COMPILATION_CONFIG.holds_for(version)
    rewrites_level = features.O_LEVEL_IS_REWRITTEN.holds_for(version)
    level = f"-O.{level_key(version)}" if means_config else "--optimization-level"
    name_ends = "[=.]" if features.DOTTED_KEYS_KEEP_UNDERSCORES.holds_for(version) else "="
    result = []
    for word, following in zip(words, [*(word.text for word in words[1:]), ""], strict=False):
        text = word.text
        if text.startswith("--"):
            name = re.split(name_ends, text, maxsplit=1)[0]
            texts = ["--help" if text.startswith("--help=") else name.replace("_", "-") + text[len(name) :]]
        elif not text.startswith("-O") or not rewrites_level or (text.startswith("-O.") and means_config):
            texts = [text]
        elif text == "-O":
            texts = [level if following in ("0", "1", "2", "3") else text]
        else:
            texts = [level, text[2:].removeprefix("=")]
        result += [word._replace(text=each) for each in texts]
    return result


def _dotted_keys_folded(words: Sequence[Word], version: Version) -> list[Word]:
    """`--flag.a.b 1` becomes `--flag {"a": {"b": 1}}` and moves to the end, so it replaces a whole value."""
    plain: list[Word] = []
    trees: dict[str, dict[str, Any]] = {}
    heads: dict[str, Word] = {}
    as_json = features.DOTTED_VALUES_ARE_JSON.holds_for(version)
    remaining = iter(words)
    for word in remaining:
        path, equals, text = word.text.partition("=")
        if not path.startswith("-" if as_json else "--") or "." not in path:
            plain.append(word)
            continue
        places = word.places
        if not equals:
            following = next(remaining, None)
            if following is None:
                plain.append(word if " " in path else word._replace(text=path.partition(".")[0], dotted=True))
                continue
            text, places = following.text, places + following.places
        value: Any = text
        if as_json:
            value = text.split(",") if path.endswith("+") else dotted_value(text, version)
            path = path.removesuffix("+")
        name, *keys = path.split(".")
        for key in reversed(keys):
            value = {key: value}
        _merge(trees.setdefault(name, {}), value)
        head = heads.get(name, Word(name, where=word.where, dotted=True))
        heads[name] = head._replace(places=head.places + places)
    return plain + [word for name, tree in trees.items() for word in (heads[name], Word(json.dumps(tree), dotted=True))]


def _merge(tree: dict[str, Any], more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        elif isinstance(value, list) and isinstance(tree.get(key), list):
            tree[key] += value
        else:
            tree[key] = value


@dataclass(frozen=True)
class ConfiguredLaunch(Launch):
    config: tuple[Word, ...] = field(default=(), repr=False)


def config_words(launch: Launch) -> tuple[Word, ...]:
    return launch.config if isinstance(launch, ConfiguredLaunch) else ()
