"""Typed messages between vguard and its child processes.

A message is a `NamedTuple` or a dataclass. Its fields hold None, numbers, text, tuples, dictionaries with text keys,
and other such classes. It travels as one line of ASCII: `MARK`, then JSON. Readers skip everything else, so the
stream may be a stdout on which a library prints too.

Each direction of a conversation is declared once, where both ends import it, so that mypy checks both:

    REPORTS: MessageCodec[Started | Ended] = MessageCodec(Started, Ended)

A `NamedTuple` without fields is false, so test a decoded message with `isinstance` or `is None`.

The keeper imports this without site-packages, and other children under vLLM's interpreter. So it uses only the
standard library of Python 3.9, and not `dataclasses`, which would double the time that its imports take.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

M = TypeVar("M")

MARK = b"vguard-message:"


class MessageCodec(Generic[M]):
    """The messages that travel in one direction. `nested` lists the classes that occur in their fields."""

    def __init__(self, *kinds: type[M], nested: Iterable[type] = ()) -> None:
        self._kinds = kinds
        self._classes: dict[str, type] = {kind.__name__: kind for kind in (dict, *kinds, *nested)}

    def encode(self, message: M) -> bytes:
        # JSON's escapes also carry the surrogates that stand for undecodable bytes in variables and arguments.
        return MARK + json.dumps(self._to_json(message)).encode() + b"\n"

    def decode(self, line: bytes) -> M | None:
        """None unless the line ends with one whole message. Stray output may come before it."""
        try:
            message = self._from_json(json.loads(line.partition(MARK)[2]))
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        return message if isinstance(message, self._kinds) else None

    def read(self, lines: Iterable[bytes]) -> Iterator[M]:
        """The messages among these lines, such as those of a blocking file."""
        return (message for message in map(self.decode, lines) if message is not None)

    def _to_json(self, value: Any) -> object:
        """An instance or a dictionary becomes `{class name: {field: value}}`."""
        name = type(value).__name__
        if self._classes.get(name) is type(value):
            return {name: {key: self._to_json(field) for key, field in _fields(value).items()}}
        if type(value) in (tuple, list):
            return [self._to_json(item) for item in value]
        if value is None or isinstance(value, (str, int, float)):
            return value
        raise TypeError(f"{name} is not among the classes of this MessageCodec")

    def _from_json(self, value: object) -> object:
        if isinstance(value, dict):
            ((name, fields),) = value.items()
            return self._classes[name](**{key: self._from_json(field) for key, field in fields.items()})
        return tuple(map(self._from_json, value)) if isinstance(value, list) else value


def _fields(value: Any) -> dict[str, object]:
    if isinstance(value, dict):
        return value
    return dict(value._asdict()) if hasattr(value, "_asdict") else dict(vars(value))


class MessageBuffer(Generic[M]):
    """For a reader that polls, and so gets bytes in pieces of any size."""

    def __init__(self, codec: MessageCodec[M]) -> None:
        self._codec = codec
        self._unfinished = b""

    def feed(self, data: bytes) -> list[M]:
        """The messages that `data` completes."""
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return list(self._codec.read(lines))
