"""A request's optional fields, known without their values, and the variants of a request that serve as controls."""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

from vguard.releases import routes

# A hash of each field's value, by its name. In a pattern, None stands for any value.
Fields = dict[str, str | None]

# A retry may change these, and the engine's work does not depend on them.
INCIDENTAL = frozenset({"stream", "stream_options", "user", "request_id", "metadata"})
_SMALLEST_INPUTS: dict[str, Any] = {
    "messages": [{"role": "user", "content": "Hello"}],
    **dict.fromkeys(("prompt", "input", "query", "text_1", "text_2"), "Hello"),
    **dict.fromkeys(("documents", "texts"), ("Hello",)),
}
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NOT_OPTIONS = INCIDENTAL | {"model", *_SMALLEST_INPUTS, *_LENGTHS}
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")  # names are shown to the operator, and clients choose them
_MAX_FIELDS = 64
_STREAMING_ROUTES = (routes.COMPLETIONS, routes.CHAT, *routes.WITH_NAMED_EVENTS)


def optional_fields(body: dict[str, Any]) -> Fields:
    """Those that are in use: not null, false, zero or empty."""
    names = sorted(name for name, value in body.items() if value and name not in _NOT_OPTIONS and _NAME.fullmatch(name))
    return {
        name: hashlib.sha256(json.dumps(body[name], sort_keys=True).encode()).hexdigest()[:16]
        for name in names[:_MAX_FIELDS]
    }


def matches(pattern: Fields, fields: Fields) -> bool:
    return all(name in fields and value in (None, fields[name]) for name, value in pattern.items())


def control_body(route: str, body: dict[str, Any], without: Collection[str] = ()) -> bytes:
    """It streams where it can, so that it shows the engine at work before it is complete."""
    kept = {name: value for name, value in body.items() if name not in without and name not in INCIDENTAL}
    return json.dumps({**kept, "stream": True} if route in _STREAMING_ROUTES else kept).encode()


def smallest_like(body: dict[str, Any]) -> dict[str, Any] | None:
    """A tiny request for the same route and model, with nothing else of `body`. None if its form is not known."""
    inputs = {name: value for name, value in _SMALLEST_INPUTS.items() if name in body}
    lengths = {name: 16 for name in _LENGTHS if name in body}
    return {**inputs, **lengths, **({"model": body["model"]} if "model" in body else {})} if inputs else None
