"""What a name and a value say about being a secret.

A name is read as words, wherever they stand: `HF_TOKEN_READ`, `dbPassword2`, `extra.redis.pwd`.
"""

import re
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache

from vguard.releases.hints import nearest
from vguard.releases.table import entries

DASHES = "-\u2013\u2014\u2212"  # word processors turn the first into the others
MASK = "***"

_SECRET_FLAGS = ("api-key", "hf-token", "watermark-config")
_NOT_SECRET = ("", "none", "null", "true", "false", MASK)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OWNER = "api|access|account|admin|app|auth|client|encryption|hf|license|master|private|secret|session|shared|signing"
_CERTAIN_PAIR = re.compile(rf"(?:{_OWNER})(?:keys?|token)|connectionstring")
_CERTAIN = re.compile(
    rf"\w*(?:passw(?:or)?ds?|passphrase|secrets?|{_CERTAIN_PAIR.pattern}|pwd)|credentials?|authorization|cookies?"
)
_POSSIBLE = re.compile(
    r"keys?|\w*token|(?:db|ssh)?pass|pw|psk|pat|auth|creds?|jwt|bearer|sig|signature|sas|dsn|webhook|headers?"
)
# After such a word the value only tells of a secret: HF_TOKEN_PATH, RAY_AUTH_MODE.
_DESCRIBES = re.compile(
    r"(?:path|file|dir|sock|name|id|mode|method|type|config|error|budget|count|limit|size|length|timeout|state)s?"
    r"|enabled|ttl|dtype|dim|format|prefix|policy|backend|port"
)
# What stands beside a secret in `credentials` or `headers`.
_PLAIN_MEMBER = re.compile(r"\.(?:user|username|host|port|region|accept|user-agent)\Z", re.IGNORECASE)
# Beside these, tokens and keys are a model's: eos_token, num_key_value_heads.
_OF_A_MODEL = re.compile(
    r"bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|video|audio|first|last|next|per|max|min|num|adapter"
)
_RANDOM_LENGTH = 16
# Names such as MiniMaxM2ForCausalLM change case as often as a key does. A key holds none of these by chance.
_OF_A_CLASS = re.compile("Causal|Generation|Model|Kernel|Method|Fused|Expert|Backend|Manager|Indexer")
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class Secrecy(IntEnum):
    """What a name says of its value."""

    NONE = 0
    POSSIBLE = 1  # `key`, `HF_TOKEN_READ`: a secret unless the value is plainly a setting
    CERTAIN = 2


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name[-100:])]


@lru_cache(maxsize=1024)
def secrecy(name: str) -> Secrecy:
    if name in ("PWD", "OLDPWD") or _PLAIN_MEMBER.search(name):  # the first two are the shell's
        return Secrecy.NONE
    words = _words(re.sub(r"(?i)(access.?key|secret).?id", r"\1", name))
    found = Secrecy.NONE
    for at, word in enumerate(words):
        before = words[max(0, at - 3) : at]
        if _CERTAIN.fullmatch(word) or _CERTAIN_PAIR.fullmatch("".join(before[-1:]) + word):
            found = Secrecy.CERTAIN
        elif _POSSIBLE.fullmatch(word) and not _is_of_a_model(word, before):
            found = max(found, Secrecy.CERTAIN if word == "token" and at == len(words) - 1 else Secrecy.POSSIBLE)
        elif _DESCRIBES.fullmatch(word):
            found = Secrecy.NONE
    return found


def _is_of_a_model(word: str, before: list[str]) -> bool:
    is_key = word in ("key", "keys")
    if is_key and ("cache" in before or "sort" in before):
        return True
    return (is_key or word.endswith("token")) and any(map(_OF_A_MODEL.fullmatch, before))


def is_secret(name: str, value: str) -> bool:
    """Whether the name makes this value a secret."""
    level = secrecy(name)
    if level is Secrecy.NONE or is_placeholder(value):
        return False
    last = "".join(_words(name)[-1:])
    if re.fullmatch(r"~?(?:/[\w.-]+){2,}/?", value) and not any(map(looks_random, value.split("/"))):
        # The path of a key file. A password can begin with a slash too, and so can a key in base64.
        return looks_random(value) or last not in ("credentials", "key", "keys", "cert", "auth")
    is_setting = re.fullmatch(r"[\d.]{1,7}|[a-z_]{1,7}", value) and not _POSSIBLE.fullmatch(last)
    return level is Secrecy.CERTAIN or not is_setting


def is_placeholder(value: str) -> bool:
    """Also `${NAME:?}`, with which an incident's command takes a secret from the shell."""
    return value.strip().lower() in _NOT_SECRET or re.fullmatch(r"\$\{\w+:\?\}", value) is not None


def names_an_identifier(name: str) -> bool:
    """Whether a random value is expected under this name, and is no secret: a revision, a GPU, a container."""
    words = _words(name)
    public = r"id|uuid|uid|rev|revision|commit|sha|hash|digest|checksum|version|devices|hostname|name|model|path|dir"
    return bool(words) and re.fullmatch(public, words[-1]) is not None


def looks_random(value: str) -> bool:
    """Whether it looks generated, as a key in base64 does. Words and model names change case or kind far less often."""
    if len(value) < _RANDOM_LENGTH or not re.fullmatch(r"[\w+/=-]+", value, re.ASCII) or _OF_A_CLASS.search(value):
        return False
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    text = "".join(runs)
    if 2 * len(text) < len(value) or text.islower() or text.isupper() or text.isdigit():
        return False
    return len(text) < 3 * len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", text))


def looks_like_a_key(value: str) -> bool:
    """Also hexadecimal and UUIDs, which in a log are more often hashes and request ids."""
    return looks_random(value) or re.fullmatch(rf"(?:[a-z]+[-_])?[0-9a-f]{{32,}}|{_UUID}", value) is not None


def _is_secret_name(name: str) -> bool:
    return secrecy(name) is not Secrecy.NONE


def is_secret_flag(word: str, is_secret_name: Callable[[str], bool] = _is_secret_name) -> bool:
    """Also for an abbreviation, a dotted key, a plugin's flag, and a misspelling, which is sure to be reported."""
    if not word.startswith(tuple(DASHES)):
        return False
    path = word.partition("=")[0].partition(" ")[0].lstrip(DASHES).removesuffix("+")
    if "." in path:
        return is_secret_name(path)
    name = path.lower().replace("_", "-").removeprefix("no-")
    if f"--{name}" in entries():
        return name in _SECRET_FLAGS
    if longer := [flag[2:] for flag in entries() if flag.startswith(f"--{name}")]:
        return is_secret_name(name) or (len(name) > 2 and any(flag in _SECRET_FLAGS for flag in longer))
    return is_secret_name(name) or nearest(name, _SECRET_FLAGS, cutoff=0.7) is not None
