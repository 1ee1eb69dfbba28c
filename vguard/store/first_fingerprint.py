"""The fingerprint that the first release gave a command, so that an upgrade keeps the saved remedies.

It is a hash of the command with the secrets which that release knew masked. It is part of the file format: nothing
here may change, and nothing that is shown is masked with it.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from vguard.core.launch import Launch
from vguard.core.text import printable
from vguard.launch.secret_names import MASK, is_placeholder, is_secret_flag
from vguard.launch.secret_shapes import BARE, FLAG_VALUES, LIST, QUOTED, SCHEME, WATERMARK
from vguard.launch.secret_values import json_in, secret_words, word_lists

_VARIABLES = (
    *("RAY_CGRAPH_get_timeout", "RAY_CGRAPH_submit_timeout", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    *("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_USE_V1", "VLLM_MM_INPUT_CACHE_GIB", "VLLM_DISABLE_COMPILE_CACHE"),
    *("MAX_JOBS", "NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE"),
)
_ENDING = (
    r"(?:api[-_]?keys?|(?:access|account|auth|license|master|private|secret|signing)[-_]?key(?:[-_]?id)?"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!per_)(?<!first_)(?<!adapter-)token"
    r"|secret|passw(?:or)?d|passphrase|credentials|authorization|connection[-_]?string)"
)
_NAMED = rf"""(?i)(?P<name>{_ENDING}(?:=|\\?['"] ?: ?|(?<![ \n]token): +))(?P<value>{LIST}|{QUOTED}|{SCHEME}{BARE})"""
_IN_URL = r"(?P<name>://)(?P<value>[^\s/?#]{1,512})(?=@)"
_IN_QUERY = r"""(?i)(?P<name>[?&](?:[\w-]{0,20}(?:signature|credential)|sig|key|auth)=)(?P<value>[^\s&'"\\]+)"""
_SHAPES = (
    *(_IN_URL, _IN_QUERY, WATERMARK, _NAMED),
    rf"""(?P<name>--(?:api[-_]key|hf[-_]token|seed[-_]token)(?: +|['"], ))(?P<value>{FLAG_VALUES})""",
    r"(?P<name>\bBearer +)(?P<value>[\w.~+/=-]{8,})",
    r"(?P<name>\b)(?P<value>hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30,})",
)


def first_fingerprint(launch: Launch) -> str:
    options = {flag: value for flag, value in launch.options.items() if flag not in ("--api-key", "--hf-token")}
    parts = [str(launch.version), *launch.program, *launch.words, json.dumps(options, sort_keys=True, default=str)]
    parts += [f"{name}={launch.env[name]}" for name in _VARIABLES if name in launch.env]
    forms = {form for secret in filter(_counts, _secrets(launch)) for form in _forms(secret) if _counts(form)}
    for form in sorted(forms, key=lambda form: (-len(form), form)):
        pattern = re.escape(form) if len(form) >= 8 else rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"
        parts = [re.sub(pattern, MASK, part) for part in parts]
    for shape in _SHAPES:
        parts = [re.sub(shape, _masked, part) for part in parts]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _is_name(name: str) -> bool:
    return bool(re.search(rf"(?i)(?:{_ENDING}|(?:\A|[-_.])(?:key|pass|auth))\Z", name[-40:]))


_is_flag = partial(is_secret_flag, is_secret_name=_is_name)


def _counts(secret: str) -> bool:
    return len(secret.strip()) >= 4 and not is_placeholder(secret)


def _forms(secret: str) -> set[str]:
    shown = {secret, secret.strip(), unquote(secret), repr(secret)[1:-1], ascii(secret)[1:-1]}
    shown |= {quote(secret, safe="", errors="replace"), secret.replace("'", "'\"'\"'")}
    return shown | {again for form in shown for again in (json.dumps(form)[1:-1], printable(form))}


def _masked(match: re.Match[str]) -> str:
    value = match["value"]
    opening = value[: len(value) - len(value.lstrip("[\\\"'"))]
    if is_placeholder(value[len(opening) :].strip("\\\"'")):
        return match[0]
    if opening.startswith("["):
        mark = opening[1:3] if opening[1:2] == "\\" else opening[1:2]
        return f"{match['name']}[{mark}{MASK}{mark}"
    return f"{match['name']}{opening}{MASK}"


def _secrets(launch: Launch) -> Iterator[str]:
    for words in word_lists(launch):
        yield from (secret for _, secret in secret_words(words, _is_flag))
        yield from _leaves(words, secret=False)
    for name, value in (*launch.env.items(), *launch.options.items()):
        yield from _leaves(value, secret=_is_flag(name) if name.startswith("--") else _is_name(name))


def _leaves(value: Any, *, secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, secret=_is_name(str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, secret=secret)
    elif secret and value is not None:
        yield from (str(value), re.sub(r"^(Bearer|Basic|Token) +", "", str(value)))
    elif isinstance(value, str):
        yield from _leaves(json_in(value), secret=False)
        for shape in (_IN_URL, _IN_QUERY, _NAMED):
            for match in re.finditer(shape, value):
                yield from _leaves(found := match["value"].strip("[\\\"'"), secret=True)
                yield found.partition(":")[2] if shape is _IN_URL else ""
