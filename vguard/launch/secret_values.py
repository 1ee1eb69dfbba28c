"""Finds the secrets that a launch holds: in its words, its --config file, its JSON flags and its variables."""

import base64
import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from vguard.core.launch import Launch
from vguard.launch.args.values import UNREADABLE
from vguard.launch.args.words import config_words
from vguard.launch.secret_names import is_secret, is_secret_flag, looks_like_a_key, names_an_identifier
from vguard.launch.secret_shapes import secret_spans

# A whole value that is an address. Its password may hold anything, and a proxy's or a database's may have no scheme.
_LOGIN = re.compile(
    r"(?:[\w+.-]+://|(?![\w+.-]+://|mailto:))(?P<user>[^\s/:={\"]*):(?!\d{1,5}/[\w./-]*@\w*\Z)"
    r"(?P<password>.+)@(?!sha256:)[\w\[][^\s@]*",
    re.DOTALL,
)
_EVIDENCE = ("--model", "--tokenizer", "--revision", "--served-model-name")


def secrets_of(launch: Launch) -> Iterator[str]:
    named: list[tuple[str, Any]] = [*launch.env.items(), *((change.name, change.new) for change in launch.changes)]
    for words in word_lists(launch):
        for _, secret in secret_words(words):
            yield from with_parts(secret)
        for word in words:
            yield from _within(word)
            if assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.+)", word, re.DOTALL):
                named.append((assignment[1], assignment[2]))
    # A start script often holds the model or its revision in a variable too.
    evidence = " ".join(str(launch.given(flag)) for flag in _EVIDENCE)
    for name, value in (*named, *launch.options.items()):
        if not name.startswith("--"):
            yield from _in_value(name, value, evidence)
        elif is_secret_flag(name) and not isinstance(value, dict):
            yield from _in_value("secret", value)
        else:  # vLLM's other flags are known to be no secrets themselves, whatever their names and values look like
            yield from _within(value) if isinstance(value, str) else _in_value("", value, evidence)


def word_lists(launch: Launch) -> Iterator[list[str]]:
    yield [*launch.program, *launch.words]
    yield [word.text for word in config_words(launch)]
    for word in launch.program:
        if " " in word:  # the script of `bash -c`
            try:
                yield shlex.split(word)
            except ValueError:
                yield word.split()


def secret_words(words: Sequence[str], is_flag: Callable[[str], bool] = is_secret_flag) -> Iterator[tuple[int, str]]:
    """The places of the values of secret flags, at every repeat, and the values."""
    awaited = several = False
    for at, word in enumerate(words):
        if is_flag(word):
            name, *value = re.split("[= ]", word, maxsplit=1)
            awaited, several = not any(value), "api" in name.lower()  # --api-key alone takes more than one
            if not awaited:
                yield at, value[0]
        elif word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}\d*([=.].*)?", word):
            awaited = False
        elif awaited:
            yield at, word
            awaited = several or word == "="


def json_in(word: str) -> Any:
    """The object or list that a word holds, also after `--flag=`; else None."""
    text = word.partition("=")[2] if word.startswith("-") else word
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except UNREADABLE:
        return None


def with_parts(secret: str) -> Iterator[str]:
    """The secret, and what a program may echo of it: one of several keys, a header's value, the end of a URL."""
    yield secret
    yield re.sub(r"^(?:Bearer|Basic|Token) +", "", secret)
    yield from _within(secret)
    for part in re.split(r"""[\s,;&=:/?@"']+|%20""", secret):
        if len(part) >= 12 and "." not in part and not re.fullmatch(r"[A-Za-z][a-z]*(?:[-_][A-Za-z][a-z]*)+", part):
            yield part


def member_name(outer: str, mapping: dict[Any, Any], key: Any) -> str:
    """The name that a member is judged by. It includes the outer ones, so all in `credentials` counts."""
    label = mapping.get("name") if key == "value" else None  # {"name": "API_KEY", "value": ...}
    return f"{outer}.{label or key}"


def _in_value(name: str, value: Any, evidence: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _in_value(member_name(name, value, key), item, evidence)
    elif isinstance(value, list):
        for item in value:
            yield from _in_value(name, item, evidence)
    elif is_secret(name, text := str(value)):
        yield from with_parts(text)
    elif isinstance(value, str):
        yield from _within(value)
        if not names_an_identifier(name):
            parts = value.split("/")[3:] if "://" in value else [value]
            yield from (part for part in parts if looks_like_a_key(part) and part not in evidence)


def _within(text: str) -> Iterator[str]:
    """The secrets in a text that need not be one itself."""
    if (document := json_in(text)) is not None:
        yield from _in_value("", document)
        return
    found = [text[start:end] for start, end in secret_spans(text)]
    logins = [found_text for found_text in found if f"://{found_text}@" in text]
    if login := _LOGIN.fullmatch(text):
        logins.append(f"{login['user']}:{login['password']}")
    for secret in found:
        yield from (secret, *re.split(r"""['"], ?['"]""", secret))  # a list is found as one
    for credentials in logins:
        password = credentials.partition(":")[2]
        # A URL parser stops at such a character, and quotes what it has read.
        yield from (credentials, password, *re.split("[/?#@+]", password))
        yield base64.b64encode(unquote(credentials).encode(errors="replace")).decode()  # as Basic authentication
