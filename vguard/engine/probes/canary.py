"""The canary: one fixed, tiny, greedy request that reaches decoding, and the reading of what the model answered."""

import array
import base64
import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import httpx

from vguard.core.launch import Endpoint, Launch
from vguard.core.samples import CANARY_TOKENS, ModelOutput, ProbeAnswer, ProbeOutcome
from vguard.engine.probes.token_probe import TokenProbe, has_tokenizer
from vguard.releases import routes, wording

# Any model counts on with confidence, so batching does not change its answer. It is shorter than a block of the prefix
# cache, so it evicts nothing.
PROMPT = "1, 2, 3, 4,"
_CUT_SHORT = ("abort", "error")
_POOLED = ("embedding", "score", "probs", "data")


class CanaryProbe(TokenProbe):
    """A model that cannot complete a text gets the plain probe, whose numbers, if it gives any, are the output."""

    _WHAT = "the canary"

    def __init__(
        self, client: httpx.AsyncClient, launch: Launch, endpoint: Endpoint, *, logprobs: bool = False
    ) -> None:
        """For `logprobs`, vLLM computes them for its whole batch. That takes GPU memory, so it is not routine."""
        super().__init__(client, launch, endpoint)
        self._logprobs = logprobs

    def _ways(self, model: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
        if has_tokenizer(self._launch):
            body = {"model": model} if model else {}
            # NaN logits choose token 0, which is often a special one, or the end of the text.
            fixed = {"prompt": PROMPT, "max_tokens": CANARY_TOKENS, "temperature": 0, "stream": True}
            fixed |= {"ignore_eos": True, "skip_special_tokens": False}
            if self._logprobs:
                yield routes.COMPLETIONS, {"json": {**body, **fixed, "logprobs": 1}}
            yield routes.COMPLETIONS, {"json": {**body, **fixed}}
        for route, content in super()._ways(model):
            if route == routes.EMBEDDINGS:  # as JSON, NaN fails with an error that old releases do not explain
                yield route, {"json": {**content["json"], "encoding_format": "base64"}}
            yield route, content

    def _served(self, route: str, content: dict[str, Any], response: httpx.Response) -> ProbeAnswer:
        if not response.is_success and wording.NOT_FINITE in response.content:
            return ProbeAnswer(ProbeOutcome.SERVED, output=ModelOutput(None, (math.nan,)))
        events = _events(response.text)
        if route != routes.COMPLETIONS:
            values = tuple(_pooled_values(events))
            return ProbeAnswer(ProbeOutcome.SERVED, output=ModelOutput(None, values) if values else None)
        choices = [choice for event in events for choice in _objects(event.get("choices"))]
        if any(event.get("error") for event in events) or any(
            one.get("finish_reason") in _CUT_SHORT for one in choices
        ):
            return ProbeAnswer(ProbeOutcome.FAILED, "the answer was cut short")
        is_readable = content["json"]["prompt"] == PROMPT and any("text" in choice for choice in choices)
        return ProbeAnswer(ProbeOutcome.SERVED, output=_completion(choices) if is_readable else None)


def _events(text: str) -> list[dict[str, Any]]:
    """Those of a stream, or the one object of another answer."""
    parts = [line[5:] for line in text.split("\n") if line.startswith("data:")] or [text]
    events = []
    for part in parts:
        with contextlib.suppress(ValueError, RecursionError):
            events.append(json.loads(part))
    return _objects(events)


def _objects(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _completion(choices: list[dict[str, Any]]) -> ModelOutput:
    text = "".join(piece for choice in choices if isinstance(piece := choice.get("text"), str))
    logprobs = [one.get("token_logprobs") for one in _objects([choice.get("logprobs") for choice in choices])]
    return ModelOutput(text, tuple(_numbers([one for one in logprobs if isinstance(one, list)])))


def _pooled_values(events: list[dict[str, Any]]) -> Iterator[float]:
    for item in (item for event in events for item in _objects(event.get("data"))):
        for value in (item[key] for key in _POOLED if key in item):
            if isinstance(value, str):
                with contextlib.suppress(ValueError):
                    yield from array.array("f", base64.b64decode(value))
            else:
                yield from _numbers([value])


def _numbers(nested: list[Any]) -> Iterator[float]:
    """vLLM writes a value that is not finite as null."""
    pending = nested[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif value is None or isinstance(value, float):
            yield math.nan if value is None else value
        elif isinstance(value, int) and abs(value) < 2**53:
            yield float(value)
