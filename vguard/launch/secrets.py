"""Keeps secrets out of what vguard writes: those that the launch holds, and whatever has the shape of one."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from vguard.core.launch import Launch
from vguard.core.text import printable
from vguard.launch.args.values import UNREADABLE
from vguard.launch.args.words import config_words
from vguard.launch.edit import changed_variables, command_line
from vguard.launch.secret_names import SECRET_ENDING, is_secret_flag, is_secret_name

MASK = "***"

# A shorter value is masked only where its place gives it away, or a key of `1` would garble every number.
_SHORTEST = 4
# A shorter value is masked only as a whole word.
_DISTINCTIVE = 8
_NOT_SECRET = ("none", "null", "true", "false", MASK)

# The closing quote or bracket is optional, since a line may have been cut short.
_QUOTED = r"""\\"(?:(?!\\").)*|"(?:[^"\\\n]|\\.)*|'(?:[^'\\\n]|\\.)*"""
_LIST = r"""\[(?:\\"(?:(?!\\").)*\\"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[^\]\n])*"""
_BARE = r"""[^\s'"\\,;&(){}\[\]]+"""
_SCHEME = r"(?:(?:Bearer|Basic|Token) +)?"
_NAMED = re.compile(
    # api_key='x' and HF_TOKEN=x; 'api_key': ['x']; api-key: x. A bare `token: x` is more often prose.
    rf"""(?P<name>{SECRET_ENDING}(?:=|\\?['"] ?: ?|(?<![ \n]token): +))"""
    rf"(?P<value>{_LIST}|{_QUOTED}|{_SCHEME}{_BARE})",
    re.IGNORECASE,
)
_PROSE = r"(?:a|and|as|belongs|flag|for|has|if|in|is|must|needs|on|option|or|takes|the|to|was|when|with)(?!\S)"
_AFTER_FLAG = re.compile(
    rf"""(?P<name>--(?:api[-_]key|hf[-_]token|seed[-_]token)(?: +|['"], ))"""
    # --api-key takes several; the further ones are told from prose by a digit, dash or underscore.
    rf"(?P<value>{_QUOTED}|(?!-|{_PROSE}){_BARE}(?: +(?=[A-Za-z]*[0-9]|[A-Za-z]+[-_])\w[\w.=+-]*(?!\S))*)"
)
_WATERMARK = re.compile(
    r"""(?P<name>watermark_config['"]?[=:] ?\w*[({][^)}\n]{0,200}?key['"]?[=:] ?)(?P<value>[^,)}\n]+)"""
)
_IN_URL = re.compile(r"(?P<name>://)(?P<value>[^\s/?#]{1,512})(?=@)")
_IN_QUERY = re.compile(
    r"""(?P<name>[?&](?:[\w-]{0,20}(?:signature|credential)|sig|key|auth)=)(?P<value>[^\s&'"\\]+)""", re.I
)
_BEARER = re.compile(r"(?P<name>\bBearer +)(?P<value>[\w.~+/=-]{8,})")
_BY_PREFIX = re.compile(
    r"(?P<name>\b)(?P<value>hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30,})"
)
_SHAPES = (_IN_URL, _IN_QUERY, _WATERMARK, _NAMED, _AFTER_FLAG, _BEARER, _BY_PREFIX)


class Scrubber:
    """Call it on text before that is written anywhere, and before it is cut short or turned into JSON."""

    def __init__(self, launch: Launch | None, extra: Iterable[str] = ()) -> None:
        secrets = set(_secrets_of(launch)) if launch else set()
        for text in extra:
            secrets.update([text, *_within(text)])
        forms = {form for secret in secrets if _worth_masking(secret) for form in _forms(secret)}
        self._long = sorted((form for form in forms if len(form) >= _DISTINCTIVE), key=lambda form: (-len(form), form))
        short = "|".join(re.escape(form) for form in sorted(forms.difference(self._long), key=len, reverse=True))
        self._short = re.compile(rf"(?<![A-Za-z0-9])(?:{short})(?![A-Za-z0-9])") if short else None

    def __call__(self, text: str) -> str:
        for form in self._long:
            text = text.replace(form, MASK)
        if self._short:
            text = self._short.sub(MASK, text)
        for shape in _SHAPES:
            text = shape.sub(_masked, text)
        return text


def _masked(match: re.Match[str]) -> str:
    value = match["value"]
    opening = value[: len(value) - len(value.lstrip("[\\\"'"))]
    if value[len(opening) :].lower().strip("\\\"'") in ("", *_NOT_SECRET):
        return match[0]
    if opening.startswith("["):
        # Keep the quotes of a list in balance, so that JSON stays JSON.
        mark = opening[1:3] if opening[1:2] == "\\" else opening[1:2]
        return f"{match['name']}[{mark}{MASK}{mark}"
    return f"{match['name']}{opening}{MASK}"


def masked_command(launch: Launch) -> str:
    """The command as a shell would take it, with all changes, and the changed variables in front."""
    scrub = Scrubber(launch)
    variables = changed_variables(launch)
    unset = [word for name, value in variables.items() if value is None for word in ("-u", name)]
    front = [shlex.join(["env", *unset])] if unset else []
    for name, value in variables.items():
        if value is not None:
            front.append(f"{name}={shlex.quote(MASK if is_secret_name(name) else scrub(value))}")
    words = command_line(launch)
    secret = dict(_secret_words(words))
    shown = [word.removesuffix(secret[at]) + MASK if secret.get(at) else scrub(word) for at, word in enumerate(words)]
    return printable(" ".join([*front, shlex.join(shown)]))


def _worth_masking(secret: str) -> bool:
    return len(secret.strip()) >= _SHORTEST and secret.lower() not in _NOT_SECRET


def _forms(secret: str) -> set[str]:
    """As it stands, and as a repr, JSON, a URL or a shell would show it."""
    shown = {secret, secret.strip(), unquote(secret), repr(secret)[1:-1], ascii(secret)[1:-1]}
    shown |= {quote(secret, safe="", errors="replace"), secret.replace("'", "'\"'\"'")}
    # A log in JSON quotes each of those once more.
    shown |= {again for form in shown for again in (json.dumps(form)[1:-1], printable(form))}
    return {form for form in shown if _worth_masking(form)}


def _secrets_of(launch: Launch) -> Iterator[str]:
    words = [*launch.program, *launch.words]
    lists = [words, [word.text for word in config_words(launch)]]
    for word in launch.program:
        if " " in word:  # the script of `bash -c`
            try:
                lists.append(shlex.split(word))
            except ValueError:
                lists.append(word.split())
    for texts in lists:
        for _, secret in _secret_words(texts):
            yield secret
        for text in texts:
            yield from _within(text)
    named = [*launch.env.items(), *launch.options.items(), *((change.name, change.new) for change in launch.changes)]
    for name, value in named:
        yield from _leaves(value, secret=is_secret_flag(name) if name.startswith("--") else is_secret_name(name))


def _secret_words(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The places of the values of secret flags, at every repeat, and the values."""
    awaited = several = False
    for at, word in enumerate(words):
        if is_secret_flag(word):
            name, *value = re.split("[= ]", word, maxsplit=1)
            awaited, several = not any(value), "api" in name.lower()  # --api-key alone takes more than one
            if not awaited:
                yield at, value[0]
        elif word.startswith("--") or re.fullmatch(r"-[a-zA-Z]{1,3}\d*([=.].*)?", word):
            awaited = False
        elif awaited:
            yield at, word
            awaited = several or word == "="


def _json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except UNREADABLE:
        return None


def _within(text: str) -> Iterator[str]:
    """The secrets in a text that is not one itself: in JSON, in a URL, after a telling name."""
    yield from _leaves(_json(text.partition("=")[2] if text.startswith("-") else text), secret=False)
    for shape in (_IN_URL, _IN_QUERY, _NAMED):
        for match in shape.finditer(text):
            value = match["value"].strip("[\\\"'")
            yield from _leaves(value, secret=True)
            if shape is _IN_URL:
                yield value.partition(":")[2]


def _leaves(value: Any, *, secret: bool) -> Iterator[str]:
    """The secrets in a value: all of it if `secret`, but of a mapping only what stands under a telling key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, secret=is_secret_name(str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, secret=secret)
    elif secret and value is not None:
        yield str(value)
        yield re.sub(r"^(Bearer|Basic|Token) +", "", str(value))
    elif isinstance(value, str):
        yield from _within(value)
