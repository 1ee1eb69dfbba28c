"""Which streams may be continued without hooks, judged from the request."""

import json
from dataclasses import dataclass
from typing import Any

from vguard.releases.api_defaults import COMPLETION_MAX_TOKENS
from vguard.releases.routes import CHAT, COMPLETIONS
from vguard.shield.config import ServerTraits
from vguard.shield.protocol.requests import MAX_PARSED, parse_object

# Fields copied to the continuation: they mean the same at /v1/completions, wherever the prompt ends.
CARRIED = frozenset(
    {
        *("model", "stream", "stream_options", "stream_interval", "user", "priority", "cache_salt", "session_id"),
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "ignore_eos"),
        *("stop", "stop_token_ids", "include_stop_str_in_output"),
        *("skip_special_tokens", "spaces_between_special_tokens"),
    }
)
# Fields left out of it: they only shape the prompt, are calculated anew, or are ignored by vLLM.
_SPENT = frozenset(
    {
        *("prompt", "messages", "max_tokens", "max_completion_tokens", "min_tokens", "return_token_ids"),
        *("add_special_tokens", "add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"),
        *("chat_template", "chat_template_kwargs", "truncate_prompt_tokens", "truncation_side", "request_id"),
        *("parallel_tool_calls", "tool_choice", "length_penalty", "return_tokens_as_token_ids"),
        *("metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    }
)
# Any other field must have a value that does nothing, so that one from a later vLLM is never dropped in silence.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "seed": (-1,),
    "repetition_penalty": (1,),
    "include_reasoning": (True,),
    "response_format": ({"type": "text"},),
    "prompt_logprobs": (),
}
_EMPTY: tuple[Any, ...] = (False, "", [], {})


@dataclass(frozen=True)
class ResumePlan:
    """What is needed to continue one request's stream."""

    chat: bool
    traits: ServerTraits
    greedy: bool
    max_tokens: int | None  # None: as many as the context holds
    min_tokens: int
    stops: tuple[str, ...]
    include_stop: bool
    wants_ids: bool
    wants_usage: bool
    truncates: bool
    needs_ids_added: bool

    @property
    def held_back(self) -> int:
        """How many characters vLLM keeps from the client, in case they begin a stop string."""
        return 0 if self.include_stop else max(map(len, self.stops), default=1) - 1


def plan_resume(route: str, body: bytes, traits: ServerTraits) -> ResumePlan | str:
    """The plan, or why this request's stream cannot be continued."""
    if route not in (COMPLETIONS, CHAT):
        return "only completions and chat completions are continued"
    if len(body) > MAX_PARSED:
        return "its request is too large"
    fields = parse_object(body) if b'"stream"' in body else None
    if fields is None or fields.get("stream") is not True:
        return "its request was not understood"
    chat = route == CHAT
    if reason := _obstacle(fields, chat, traits):
        return reason
    stop = fields.get("stop") or []
    stops = [stop] if isinstance(stop, str) else stop
    limit = fields.get("max_completion_tokens") if chat else None
    limit = fields.get("max_tokens") if limit is None else limit
    if limit is None:
        unlimited = chat or ("max_tokens" in fields and traits.null_is_unlimited)
        limit = traits.default_max_tokens if unlimited else COMPLETION_MAX_TOKENS
    least, options = fields.get("min_tokens") or 0, fields.get("stream_options") or {}
    switches = [fields.get(name) for name in ("include_stop_str_in_output", "return_token_ids")]
    if not (
        isinstance(stops, list)
        and all(isinstance(text, str) and text for text in stops)
        and isinstance(limit, int | None)
        and isinstance(least, int)
        and isinstance(options, dict)
        and all(isinstance(switch, bool | None) for switch in switches)
    ):
        return "its request was not understood"
    wants_ids = bool(fields.get("return_token_ids"))
    return ResumePlan(
        chat=chat,
        traits=traits,
        greedy=fields.get("temperature") == 0,
        max_tokens=min((count for count in (limit, traits.max_tokens_cap) if count is not None), default=None),
        min_tokens=least,
        stops=tuple(stops),
        include_stop=bool(fields.get("include_stop_str_in_output")),
        wants_ids=wants_ids,
        wants_usage=bool(options.get("include_usage")),
        truncates=fields.get("truncate_prompt_tokens") is not None,
        needs_ids_added=traits.token_ids and not wants_ids,
    )


def _obstacle(fields: dict[str, Any], chat: bool, traits: ServerTraits) -> str | None:
    for name, value in fields.items():
        if value is None or name in CARRIED or name in _SPENT:
            continue
        if name == "logprobs" and not chat:  # a count here, and 0 still asks for them
            return "it uses `logprobs`"
        if value not in _NEUTRAL.get(name, _EMPTY):
            return f"it uses `{name[:40]}`"
    if traits.penalties and None in (fields.get("presence_penalty"), fields.get("frequency_penalty")):
        return "the server has a default penalty"
    if not chat:
        prompt = fields.get("prompt")
        several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        return "it has several prompts" if several else None
    if traits.reasoning_parser:
        return "the server uses a reasoning parser"
    messages = fields.get("messages")
    return None if isinstance(messages, list) and all(map(_is_text, messages)) else "its messages are not all text"


def _is_text(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("tools"):
        return False
    parts = message.get("content")
    return not isinstance(parts, list) or all(
        isinstance(part, str) or (isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"))
        for part in parts
    )


def with_token_ids(body: bytes) -> bytes:
    """The request, asking for token ids too. The client's own bytes stay as they are where that is possible."""
    if b"return_token_ids" not in body:
        return body.rstrip()[:-1] + b',"return_token_ids":true}'
    return json.dumps({**json.loads(body), "return_token_ids": True}).encode()
