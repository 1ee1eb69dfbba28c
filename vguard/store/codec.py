"""The files of the state folder as values. Whatever is on disk, the result is well typed or `UnreadableFile`."""

import json
import math
import re
from typing import Any, TypeVar, cast

import msgspec

from vguard.core.documents import CHANGE_KEYS, Document

# Adding a field with a default needs no new number: readers skip the fields that they do not know.
FORMAT = 1

T = TypeVar("T")


class UnreadableFile(Exception):
    """Its message continues the words "the file", and never quotes the file's content."""


def dump(document: Document) -> bytes:
    # The json module, here and in `parse`, because msgspec's JSON refuses lone surrogates.
    return json.dumps({"format": FORMAT, **document}, indent=1).encode() + b"\n"


def parse(data: bytes) -> Document:
    try:
        document = json.loads(data, parse_float=_finite, parse_constant=_finite, parse_int=_bounded)
    except (ValueError, RecursionError):
        raise UnreadableFile("is not valid JSON") from None
    number = document.pop("format", None) if isinstance(document, dict) else None
    if type(number) is int and number > FORMAT:
        raise UnreadableFile(f"has format {number}, from a newer vguard")
    if number != FORMAT:
        raise UnreadableFile("was not written by vguard")
    return cast(Document, document)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _bounded(text: str) -> int:
    if len(text) > 30:
        raise ValueError(text)
    return int(text)


def build(kind: type[T], document: Document) -> T:
    """The dataclass that `documents.plain` made `document` from."""
    try:
        return msgspec.convert(_with_change_fields(document), kind)
    except msgspec.ValidationError as error:
        raise UnreadableFile(_complaint(str(error))) from None
    except (UnicodeError, RecursionError):  # a lone surrogate where a fixed word belongs, or extreme nesting
        raise UnreadableFile("has a bad value") from None


def _with_change_fields(value: Any) -> Any:
    """Gives each stored Change the field names of its class. msgspec cannot rename the fields of a dataclass."""
    if isinstance(value, list):
        return [_with_change_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "name" in value and not value.keys().isdisjoint(CHANGE_KEYS.values()):
        return value | {field: value[key] for field, key in CHANGE_KEYS.items() if key in value}
    return {key: _with_change_fields(item) for key, item in value.items()}


def _complaint(message: str) -> str:
    """Names only the field. msgspec's `message` may quote the value, which may be a secret."""
    if missing := re.match(r"Object missing required field `(\w+)`", message):
        return f"lacks {CHANGE_KEYS.get(missing[1], missing[1])}"
    if path := re.search(r"\.(\w+)(?:\[[\d.]+\])*`\Z", message):  # it ends like "at `$.steps[0].hints[1]`"
        return f"has a bad value for {CHANGE_KEYS.get(path[1], path[1])}"
    return "has a bad value"
