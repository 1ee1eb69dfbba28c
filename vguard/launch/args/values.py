"""From the text of a value to the value, as vLLM converts it, and back."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from vguard.core.launch import Value
from vguard.core.version import Version
from vguard.releases import features
from vguard.releases.table import Flag

_FACTORS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SIZE = r"(\d+(?:\.\d+)?)([kKmMgGtT])"
_LIMITS = "--limit-mm-per-prompt"
_COMPILATION = "--compilation-config"

# What Python raises for a number with thousands of digits, or JSON nested thousands deep, beside plain mistakes.
UNREADABLE = (ValueError, OverflowError, RecursionError)


def size(text: str) -> int:
    """`32k` is 32000 and `32K` is 32768. Only the lower case takes decimals."""
    match = re.fullmatch(_SIZE, text.strip())
    if not match:
        return int(text)
    number, suffix = match.groups()
    return int((float(number) if suffix.islower() else int(number)) * _FACTORS[suffix])


def _length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else size(text)


def _truth(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _json_or_text(text: str) -> Any:
    stripped = text.strip()
    return json.loads(text) if stripped.startswith("{") and stripped.endswith("}") else text


def _config(text: str) -> Any:
    """JSON in which a size may stand bare: {"cpu_bytes_to_use": 80m}."""
    string_or_size = rf'"(?:[^"\\]|\\.)*"|\b{_SIZE}\b'
    return json.loads(re.sub(string_or_size, lambda match: str(size(match[0])) if match[1] else match[0], text))


CONVERTERS: dict[str, Callable[[str], Any]] = {
    "text": str,
    "other": str,
    "int": int,
    "float": float,
    "size": size,
    "length": _length,
    "truth": _truth,
    "json": json.loads,
    "json-or-text": _json_or_text,
    "config": _config,
}


def pairs(text: str) -> dict[str, int]:
    """The old form of a limit: `image=4,video=1`."""
    return {key.strip().lower(): int(count) for key, count in (item.split("=") for item in text.split(","))}


def convert(flag: Flag, text: str, version: Version) -> Value:
    """Raises one of UNREADABLE where vLLM would reject the text."""
    # Which numbers `None` unsets has changed from release to release. Where that is not recorded, accept it for all.
    may_unset = not features.UNSETTABLE_FLAGS_ARE_RECORDED.holds_for(version) and flag.type not in (
        "text",
        "json-or-text",
    )
    if text in ("", "None") and (flag.nullable or may_unset):
        return None
    as_json = features.MM_LIMIT_TAKES_JSON.holds_for(version) and text.lstrip().startswith("{")
    if flag.name == _LIMITS and features.MM_LIMIT_TAKES_PAIRS.holds_for(version) and not as_json:
        return pairs(text)
    if flag.name == _COMPILATION and features.O_MEANS_COMPILATION_CONFIG.holds_for(version):
        if text in ("0", "1", "2", "3"):
            return {level_key(version): int(text)}
        if features.COMPILATION_CONFIG_IS_PYTHON.holds_for(version):
            return _python_or_json(text)
    value: Value = CONVERTERS[flag.type](text)
    return value


def level_key(version: Version) -> str:
    """The key of --compilation-config that `-O3` set, before it became a flag of its own."""
    return "mode" if features.COMPILATION_LEVEL_IS_CALLED_MODE.holds_for(version) else "level"


def _python_or_json(text: str) -> Value:
    try:
        value: Value = json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError, *UNREADABLE):
        value = json.loads(text)
    return value


def dotted_value(text: str, version: Version) -> Any:
    """The value after `--flag.key`: JSON, else a size, else the text itself."""
    for read in (json.loads, size) if features.SIZES_IN_DOTTED_KEYS.holds_for(version) else (json.loads,):
        try:
            return read(text)
        except UNREADABLE:
            continue
    return text


def spell(flag: Flag, value: Value, version: Version) -> str:
    """The text that `convert` reads as `value`."""
    if value is None:
        return "null" if flag.type == "json" else "None"
    if flag.name == _LIMITS and features.MM_LIMIT_TAKES_PAIRS.holds_for(version) and isinstance(value, dict):
        return ",".join(f"{key}={count}" for key, count in value.items())
    if not isinstance(value, dict | list):
        return str(value)
    text = json.dumps(value, separators=(",", ":"))
    if (
        flag.name == _COMPILATION
        and features.COMPILATION_CONFIG_IS_PYTHON.holds_for(version)
        and re.search(r"\b(true|false|null)\b", text)
    ):
        return repr(value)
    return text
