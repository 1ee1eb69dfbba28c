"""Resumes plain text without hooks: what a client has been given, and how a second generation is joined to it.

A stream goes on by sending the prompt's and the output's token ids as a new prompt. Tokens and text are not in step
at a cut, for two reasons. vLLM gives no text for tokens that end inside a character: those are dropped and generated
again. And it holds back the last characters in case they begin a stop string: those are recovered from /detokenize.

Where token ids will not do, the request is run again from its start and the text that the client has is skipped.
That text is compared first, so a generation that differs ends in an error.
"""

import json
import re
from array import array
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from vguard.releases import routes
from vguard.releases.routes import COMPLETIONS
from vguard.shield.protocol.errors import interrupted
from vguard.shield.protocol.requests import parse_object
from vguard.shield.streams.eligibility import CARRIED, ResumePlan
from vguard.shield.streams.formats import DONE

# Inside a JSON string a quote is escaped, so generated text cannot match.
_IDS = re.compile(rb'token_ids": ?\[[-\d, ]*\]')
_CONTEXT = 64  # prompt tokens decoded along with the output, whose first space depends on them
_MAX_DROPPED = 32
_MAX_EVENT = 32 * 2**20
_DIFFERS = "the new generation differs from the text already sent"


@dataclass(frozen=True)
class UpstreamRequest:
    """A request to vLLM: a POST, or without fields a GET."""

    path: str
    fields: dict[str, Any] | None = None


@dataclass
class _Piece:
    """One event's content, in either route's format."""

    text: str
    ids: list[int] | None
    finish: str | None
    stop_reason: Any


class Transcript:
    def __init__(self, plan: ResumePlan, request: bytes) -> None:
        self._plan = plan
        self._request = request
        self._head: dict[str, Any] = {}  # id, created and model, as first sent
        self._prompt: array[int] = array("I")
        self._tokens: array[int] = array("I")
        self._has_ids = plan.traits.token_ids
        self._sent = bytearray()
        self._spoken = (0, 0)  # the counts of tokens between which text last appeared
        self._unplain: str | None = None
        self._finished = False
        self._usage_due = plan.wants_usage
        # Of the generation that follows a cut:
        self._kept: int | None = None  # output tokens in its prompt; None before any cut
        self._skip_text = ""
        self._skip_ids: list[int] = []
        self._unsent = ""
        self._watching = False  # for stop strings, because one may lie across the cut
        self._recent = ""  # the end of the text sent, while watching
        self.closed = False  # the shield has ended the stream itself, so the rest of the generation is unwanted

    def take(self, event: bytes) -> bytes:
        """One event of vLLM's, with its blank line, as the client is to get it."""
        chunk = parse_object(event[5:], _MAX_EVENT) if event.startswith(b"data:") else None
        if chunk is None or "choices" not in chunk:
            return event
        try:
            piece = self._read(chunk)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            self._unplain, piece = "its format is not known", None
        if self._kept is not None:
            return self._join(chunk, piece)
        if not self._head:
            self._head = {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}
        if piece:
            self._sent += piece.text.encode(errors="surrogatepass")
        return event if self._plan.wants_ids else _IDS.sub(b'token_ids":null', event)

    def _read(self, chunk: dict[str, Any]) -> _Piece | None:
        if not chunk["choices"]:
            self._usage_due = False
            return None
        (choice,) = chunk["choices"]
        if chunk.get("usage"):  # the server may add it unasked
            self._usage_due = True
        if not self._prompt:
            self._prompt = array("I", chunk.get("prompt_token_ids") or choice.get("prompt_token_ids") or ())
        if "delta" in choice:
            delta = choice["delta"]
            text = delta.get("content") or ""
            if any(value for name, value in delta.items() if name not in ("role", "content")):
                self._unplain = "it holds reasoning or a tool call"
        else:
            text = choice["text"]
        if not isinstance(text, str):
            raise TypeError
        piece = _Piece(text, choice.get("token_ids"), choice.get("finish_reason"), choice.get("stop_reason"))
        before = len(self._tokens)
        self._tokens.extend(piece.ids or ())
        if text:
            self._spoken = (before, len(self._tokens))
            self._has_ids = self._has_ids and bool(piece.ids or piece.finish)
        self._finished = self._finished or piece.finish is not None
        return piece

    @property
    def _text(self) -> str:
        return self._sent.decode(errors="surrogatepass")

    @property
    def _by_ids(self) -> bool:
        return self._has_ids and bool(self._prompt)

    def ending(self) -> bytes | None:
        """The rest of the stream, if the cut came after its last token."""
        if not self._finished or (self._usage_due and not self._by_ids):
            return None
        return self._close()

    def obstacle(self) -> str | None:
        """Why it is not worth waiting for vLLM."""
        if self._unplain:
            return self._unplain
        if self._finished:
            return "its usage was lost"
        if self._sent and not self._by_ids and not self._plan.greedy:
            return "without token ids, only a stream at temperature 0 can be continued"
        return None

    def resume(self) -> Generator[UpstreamRequest, Any, UpstreamRequest | None]:
        """Yields questions, each to be answered with vLLM's JSON or with None.

        Returns the request that continues the stream. None means: the client's own request again.
        """
        plan, text = self._plan, self._text
        fields = json.loads(self._request)
        kept, unsent, limit = 0, "", plan.max_tokens
        if text and self._by_ids and not self._skip_text:
            kept, unsent = yield from self._find_joint(text, fields.get("model"))
        if kept and (limit is None or plan.truncates):
            limit = _within_context(limit, len(self._prompt), (yield UpstreamRequest(routes.MODELS)))
        if limit is None or kept >= limit:
            kept, unsent = 0, ""

        if plan.wants_ids:
            self._skip_ids = [*self._tokens[kept:], *self._skip_ids]
        del self._tokens[kept:]
        self._kept, self._unsent, self._spoken = kept, unsent, (max(kept - 1, 0), kept)
        self._skip_text = "" if kept else text
        self._watching = bool(kept) and _begins_a_stop(text + unsent, plan.stops)
        self._recent = text[-max(map(len, plan.stops), default=1) :]
        if not kept or limit is None:
            return None
        request = {name: value for name, value in fields.items() if name in CARRIED and value is not None}
        if self._watching:
            del request["stop"]
        # The request's zeros override a server's default penalties, and must go on doing so.
        request |= {name: fields[name] for name in fields if name.endswith("_penalty") and fields[name] is not None}
        request |= {"prompt": [*self._prompt, *self._tokens], "max_tokens": limit - kept, "return_token_ids": True}
        if plan.min_tokens > kept:
            request["min_tokens"] = plan.min_tokens - kept
        return UpstreamRequest(COMPLETIONS, request)

    def _find_joint(self, text: str, model: Any) -> Generator[UpstreamRequest, Any, tuple[int, str]]:
        """How many tokens to keep, and the part of their text that was not sent. No tokens if that is in doubt."""
        before, after = self._spoken
        in_step = not self._plan.held_back and not (self._plan.chat and self._plan.traits.tool_parser)
        if in_step and after == before + 1:  # a token that gives text completes its characters
            return after, ""

        def decode(count: int) -> Generator[UpstreamRequest, Any, str | None]:
            tokens = [*self._prompt[-_CONTEXT:], *self._tokens[:count]]
            answer = yield UpstreamRequest("/detokenize", {"model": model, "tokens": tokens})
            decoded = answer.get("prompt") if isinstance(answer, dict) else None
            return decoded if isinstance(decoded, str) else None

        last = after if in_step else len(self._tokens)
        for count in range(last, max(before, last - _MAX_DROPPED), -1):
            whole = yield from decode(count)
            if whole is None:
                break
            if whole.endswith("\ufffd"):  # vLLM's own test for an unfinished character
                continue
            if in_step:
                return count, ""
            context = yield from decode(0)
            known = (context or "") + text
            if context is not None and whole.startswith(known) and len(whole) - len(known) <= self._plan.held_back:
                return count, whole[len(known) :]
            break
        return 0, ""

    def _join(self, chunk: dict[str, Any], piece: _Piece | None) -> bytes:
        if self._unplain:
            raise interrupted(self._unplain)
        if piece is None:
            return self._event(chunk, [])
        self._skip(piece)
        searched = len(self._unsent)
        self._unsent += piece.text
        stopped = self._watching and self._find_stop(piece, searched)
        keep = self._plan.held_back if self._watching and not piece.finish else 0
        cut = max(len(self._unsent) - keep, 0)
        text, self._unsent = self._unsent[:cut], self._unsent[cut:]
        self._sent += text.encode(errors="surrogatepass")
        if self._watching:
            self._recent = (self._recent + text)[-max(map(len, self._plan.stops)) :]
        if not (text or piece.finish or (piece.ids and self._plan.wants_ids)):
            return b""
        choice = {name: value for name, value in chunk["choices"][0].items() if name not in ("text", "delta")}
        choice |= {"finish_reason": piece.finish, "token_ids": piece.ids if self._plan.wants_ids else None}
        if piece.finish:
            choice["stop_reason"] = piece.stop_reason
        if self._plan.chat:
            choice["delta"] = {"content": text}
            choice.pop("prompt_token_ids", None)
        else:
            choice |= {"text": text, "prompt_token_ids": None}
        return self._event(chunk, [choice]) + (self._close() if stopped else b"")

    def _skip(self, piece: _Piece) -> None:
        """Takes from the piece what the client already has."""
        length = min(len(piece.text), len(self._skip_text))
        ids = piece.ids or []
        count = min(len(ids), len(self._skip_ids))
        if piece.text[:length] != self._skip_text[:length] or ids[:count] != self._skip_ids[:count]:
            raise interrupted(_DIFFERS)
        piece.text, self._skip_text = piece.text[length:], self._skip_text[length:]
        piece.ids, self._skip_ids = ids[count:], self._skip_ids[count:]
        if piece.finish and (self._skip_text or self._skip_ids):
            raise interrupted(_DIFFERS)

    def _find_stop(self, piece: _Piece, searched: int) -> bool:
        """As vLLM does it: of the stop strings that end in new text, the one that ends first."""
        if len(self._tokens) <= self._plan.min_tokens:
            return False
        text, offset = self._recent + self._unsent, len(self._recent)
        found = [(text.find(stop, max(offset + searched + 1 - len(stop), 0)), stop) for stop in self._plan.stops]
        found = [(index, stop) for index, stop in found if index >= 0]
        if not found:
            return False
        index, stop = min(found, key=lambda match: match[0] + len(match[1]))
        self._unsent = text[offset : index + len(stop) if self._plan.include_stop else index]
        piece.finish, piece.stop_reason, self._finished = "stop", stop, True
        return True

    def _close(self) -> bytes:
        self.closed = True
        return (self._event({"usage": {}}, []) if self._usage_due else b"") + DONE

    def _event(self, chunk: dict[str, Any], choices: list[dict[str, Any]]) -> bytes:
        chunk = {**self._head, **chunk, **self._head, "choices": choices}
        chunk.pop("prompt_token_ids", None)
        usage = chunk.get("usage")
        if isinstance(usage, dict) and (self._kept or not usage):
            prompt, output = len(self._prompt), len(self._tokens)
            usage |= {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
            details = usage.get("prompt_tokens_details")
            if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
                details["cached_tokens"] = min(details["cached_tokens"], prompt)
        return b"data: " + json.dumps(chunk, separators=(",", ":")).encode() + b"\n\n"


def _begins_a_stop(text: str, stops: tuple[str, ...]) -> bool:
    """Whether the text's end might be a stop string's beginning. A false yes costs nothing but work."""
    return any(len(stop) > 256 or any(text.endswith(stop[:size]) for size in range(1, len(stop))) for stop in stops)


def _within_context(limit: int | None, prompt: int, models: Any) -> int | None:
    try:
        room = next(int(model["max_model_len"]) for model in models["data"] if model.get("max_model_len")) - prompt
    except (AttributeError, KeyError, TypeError, ValueError, StopIteration):
        return None
    return room if limit is None else min(limit, room)
