"""The files of the state folder as values. Whatever is on disk, the result is well typed or `UnreadableFile`."""

import json
import math
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from vguard.core.documents import Document, json_key

# Adding a field with a default needs no new number: readers skip the fields that they do not know.
FORMAT = 1

T = TypeVar("T")


class UnreadableFile(Exception):
    """Completes "the file ..."."""


def dump(document: Document) -> bytes:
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
    return cast(T, _convert(kind, document, kind.__name__.lower()))


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        for option in arguments:
            try:
                return _convert(option, value, where)
            except UnreadableFile:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, list):
            kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
            if len(kinds) == len(value):
                return tuple(_convert(part, item, where) for part, item in zip(kinds, value, strict=True))
    elif origin is dict:
        if isinstance(value, dict):
            return {key: _convert(arguments[1], item, where) for key, item in value.items()}
    elif origin is list:
        if isinstance(value, list):
            return [_convert(arguments[0], item, where) for item in value]
    elif is_dataclass(kind):
        if isinstance(value, dict):
            return _record(kind, value)
    elif issubclass(kind, Enum):
        for member in kind:
            if member.value == value:
                return member
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise UnreadableFile(f"has a bad value for {where}")


def _record(kind: Any, document: Document) -> Any:
    values = {}
    for field in fields(kind):
        key = json_key(kind, field.name)
        if key in document:
            values[field.name] = _convert(_hints(kind)[field.name], document[key], key)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise UnreadableFile(f"lacks {key}")
    return kind(**values)
