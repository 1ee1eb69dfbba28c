"""A model of a few tokens, behind vLLM's rules for detokenizing, stop strings and stream formats.

Each token depends on all before it, so one that is lost, repeated or out of place changes the rest of the text.
Some tokens end inside a character. Standard library only.
"""

import itertools
import json
import zlib

VOCABULARY = [
    *(word.encode() for word in (" the", " a", "b", "ab", " cat", ".", "\n", '"', " é", "\\")),
    b"\xf0\x9f",  # 10 to 12: an emoji
    b"\x99",
    b"\x82",
    b" \xe6",  # 13 to 15: two characters, and no token ends with the first
    b"\x97\xa5\xe6",
    b"\x9c\xac",
    b"<|pad|>",
]
SPECIAL = 16
FORCED = {10: 11, 11: 12, 13: 14, 14: 15}
FREE = [*range(11), 13, SPECIAL]
CONTEXT = 400
_numbers = itertools.count()


def encode(text):
    return [100 + byte for byte in text.encode()]


def decode(tokens, special=True):
    pieces = (bytes([t - 100]) if t >= 100 else VOCABULARY[t] for t in tokens if special or t != SPECIAL)
    return b"".join(pieces).decode(errors="replace")


def prompt_of(body):
    if "messages" in body:
        return encode("".join(f"<{each['role']}>{each['content']}" for each in body["messages"]) + "<assistant>")
    return encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]


def steps(body, salt=0):
    """(text, token, finish reason, stop reason) for each token. Another `salt` is another draw."""
    context = list(prompt_of(body))
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
    include = body.get("include_stop_str_in_output")
    held = 0 if include else max(map(len, stops), default=1) - 1
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    limit = limit or (CONTEXT - len(context) if "messages" in body else 16)
    text, sent, pending = "", 0, []
    for count in range(1, limit + 1):
        token = FORCED.get(context[-1]) or FREE[zlib.crc32(f"{salt}{context}".encode()) % len(FREE)]
        context.append(token)
        pending.append(token)
        before, new = len(text), decode(pending, special=False)
        if not new.endswith("\ufffd"):
            text, pending = text + new, []
        finish, reason = "length" if count == limit else None, None
        ends = [(text.find(stop, max(before + 1 - len(stop), 0)), stop) for stop in stops]
        ends = [(index + len(stop), stop) for index, stop in ends if index >= 0]
        if ends and count > body.get("min_tokens", 0):
            end, reason = min(ends, key=lambda match: match[0])
            text, finish = text[: end if include else end - len(reason)], "stop"
        upto = max(len(text) if finish else len(text) - held, sent)
        yield text[sent:upto], token, finish, reason
        sent = upto
        if finish:
            return


def usage(body, count):
    prompt = len(prompt_of(body))
    return {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}


def head(body, kind):
    prefix = "chatcmpl" if "messages" in body else "cmpl"
    return {"id": f"{prefix}-{next(_numbers)}", "object": kind, "created": 1, "model": body.get("model", "toy")}


def answer(body):
    done = list(steps(body))
    text, chat = "".join(step[0] for step in done), "messages" in body
    choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
    return {
        **head(body, "chat.completion" if chat else "text_completion"),
        "choices": [{"index": 0, **choice, "finish_reason": done[-1][2]}],
        "usage": usage(body, len(done)),
    }


def events(body, sizes=(1,), salt=0, knows_ids=True):
    """The stream's events as bytes. `sizes` says in turn how many tokens share one, as when the API server lags."""
    chat, ids = "messages" in body, knows_ids and body.get("return_token_ids")
    top, options = head(body, "chat.completion.chunk" if chat else "text_completion"), body.get("stream_options") or {}
    prompt = prompt_of(body) if ids else None
    if chat:
        role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield event({**top, "choices": [role], "prompt_token_ids": prompt})
    remaining, count = steps(body, salt), 0
    for size in itertools.cycle(sizes):
        group = list(itertools.islice(remaining, size))
        if not group:
            break
        text, count = "".join(step[0] for step in group), count + len(group)
        choice = {"delta": {"content": text}} if chat else {"text": text, "prompt_token_ids": prompt}
        choice |= {"index": 0, "finish_reason": group[-1][2], "stop_reason": group[-1][3]}
        choice["token_ids"], prompt = [step[1] for step in group] if ids else None, None
        so_far = {"usage": usage(body, count)} if options.get("continuous_usage_stats") else {}
        yield event({**top, "choices": [choice], **so_far})
    if options.get("include_usage"):
        yield event({**top, "choices": [], "usage": usage(body, count)})
    yield b"data: [DONE]\n\n"


def event(fields):
    return b"data: " + json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode() + b"\n\n"


def lookup(path, body):
    if path == "/detokenize":
        return {"prompt": decode(body["tokens"])}
    return {"data": [{"id": "adapter", "max_model_len": None}, {"id": "toy", "max_model_len": CONTEXT}]}
