"""A journal's entries. A prompt's first is its `opening`, and each later one is one `RequestOutput`.

Streaming parsers depend on where deltas end, so outputs are kept just as vLLM's front end was given them.
"""

from __future__ import annotations

import copy
import functools
import importlib
import json
import zlib
from array import array
from typing import Any

_CACHE_COUNTS = ("num_cached_tokens", "num_cache_creation_tokens")  # they appear in usage
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def opening(output: Any) -> list[Any]:
    """A checksum of the prompt, and how much of it was cached."""
    counts = {name: getattr(output, name) for name in _CACHE_COUNTS if hasattr(output, name)}
    return [zlib.crc32(array("q", output.prompt_token_ids)), counts]


def opening_entry(prompt: int, output: Any) -> str:
    return _encode([prompt, *opening(output)])


def entry_of(prompt: int, output: Any) -> str:
    """The prompt's number; its logprobs, or 0; and a delta for each choice.

    This runs for every token, and the JSON encoder is slow to start on a list, so the usual fields go without it.
    """
    entry = f"[{prompt},{_encode(_listed(output.prompt_logprobs)) if output.prompt_logprobs else 0}"
    for choice in output.outputs:
        entry += f",[{choice.index},[{','.join(map(str, choice.token_ids))}],{_encode(choice.text)}"
        if choice.finish_reason is not None or choice.logprobs is not None:
            logprobs = None if choice.logprobs is None else _listed(choice.logprobs)
            entry += "," + _encode([logprobs, choice.finish_reason, choice.stop_reason])[1:-1]
        entry += "]"
    return entry + "]"


class Delta:
    def __init__(
        self,
        index: int,
        token_ids: list[int],
        text: str,
        logprobs: list[Any] | None = None,
        finish_reason: str | None = None,
        stop_reason: int | str | None = None,
    ) -> None:
        self.index, self.token_ids, self.text = index, token_ids, text
        self.logprobs = None if logprobs is None else _restored(logprobs)
        self.finish_reason, self.stop_reason = finish_reason, stop_reason


class Step:
    """An entry, read back."""

    def __init__(self, prompt_logprobs: Any, *deltas: list[Any]) -> None:
        self.prompt_logprobs = _restored(prompt_logprobs) if prompt_logprobs else None
        self.deltas = [Delta(*delta) for delta in deltas]

    def as_output(self, like: Any, blank_choice: Any, *, finished: bool) -> Any:
        """`like` is an output of the same request, which has the fields that never change."""
        output = copy.copy(like)
        output.prompt_logprobs, output.finished, output.outputs = self.prompt_logprobs, finished, []
        for delta in self.deltas:
            output.outputs.append(choice := copy.copy(blank_choice))
            for name, value in vars(delta).items():
                setattr(choice, name, value)
        return output


def _listed(positions: Any) -> list[Any]:
    return [
        position and [[token, each.logprob, each.rank, each.decoded_token] for token, each in position.items()]
        for position in positions
    ]


def _restored(positions: list[Any]) -> list[Any]:
    logprob = _logprob_class()
    return [position and {token: logprob(*fields) for token, *fields in position} for position in positions]


@functools.cache
def _logprob_class() -> Any:
    try:
        return importlib.import_module("vllm.logprobs").Logprob
    except ModuleNotFoundError:
        return importlib.import_module("vllm.sequence").Logprob
