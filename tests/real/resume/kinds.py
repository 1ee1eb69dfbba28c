"""The kinds of stream, each read by its official client and that client's own accumulator, with retries off."""

import base64
import json
import struct
import zlib
from dataclasses import dataclass, field
from urllib.parse import quote

import anthropic
import openai


def object_of(kind, *names):
    properties = {name: {"type": kind} for name in names}
    return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


PLACE = object_of("string", "city", "unit")
# With this grammar, even a model without training comes to an end.
SKY = object_of("boolean", "is_it_raining_over_the_old_bridge", "is_the_sun_out_in_the_north", "will_it_snow_tomorrow")
NAME = "look_up_the_weather"
ARGUMENTS = [{"city": city, "unit": "celsius"} for city in ("Zürich am See", "東京 and its suburbs")]
THOUGHT, PROSE = "They ask about 東京, so think 🤔 first.", "It is 晴れ 🙂 in all of the towns today."
STOP, END = " That is all", "<|im_end|>"


def as_json(arguments, key="arguments"):
    return json.dumps({"name": NAME, key: arguments}, ensure_ascii=False)


# What a model writes for two calls, by tool parser; and around its thoughts, by reasoning parser.
CALLS = {
    "hermes": "\n".join(f"<tool_call>\n{as_json(each)}\n</tool_call>" for each in ARGUMENTS),
    "llama3_json": "; ".join(as_json(each, "parameters") for each in ARGUMENTS),
    "pythonic": "[" + ", ".join(f'{NAME}(city="{each["city"]}", unit="{each["unit"]}")' for each in ARGUMENTS) + "]",
}
THINKING = {
    None: ("", ""),
    "deepseek_r1": ("<think>", "</think>"),
    "qwen3": ("<think>", "</think>"),
    "granite": ("Here is my thought process:", "Here is my response:"),
}


@dataclass
class Kind:
    route: str
    fields: dict
    extra: dict = field(default_factory=dict)  # vLLM's own fields
    choices: int = 1


def dictated(text):
    return f"Weather?<gh_stars>{quote(text)}"


def red_square():
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header, rows = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0), (b"\0" + b"\xff\0\0" * 32) * 32
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


def kinds_for(tool_parser, reasoning_parser):
    """Where a script ends without END, the model goes on by itself, so the engine's own state counts too."""
    begin, end = THINKING[reasoning_parser]
    thought = begin + THOUGHT + end if reasoning_parser else ""
    calls, prose, free = (dictated(thought + rest) for rest in (CALLS[tool_parser] + END, PROSE + END, ""))
    length = 70 if reasoning_parser else 40
    function = {"name": NAME, "description": "The weather", "parameters": PLACE}
    tools = {"tools": [{"type": "function", "function": function}]}
    strict = {"tools": [{"type": "function", "function": {**function, "parameters": SKY, "strict": True}}]}
    usage = {"stream_options": {"include_usage": True}}

    def chat(content, extra=None, **fields):
        fields = {"messages": [{"role": "user", "content": content}], "max_tokens": 240, **usage, **fields}
        return Kind("chat", fields, extra or {}, fields.get("n", 1))

    def completion(prompt, choices=1, **fields):
        return Kind("completions", {"prompt": prompt, "max_tokens": 30, **usage, **fields}, choices=choices)

    def response(content, **fields):
        return Kind("responses", {"input": content, "max_output_tokens": 240, **fields})

    def message(content, **fields):
        return Kind("messages", {"messages": [{"role": "user", "content": content}], "max_tokens": 240, **fields})

    image = [{"type": "image_url", "image_url": {"url": red_square()}}, {"type": "text", "text": free}]
    schema = {"name": "sky", "schema": SKY}
    return {
        "prose": chat(prose),
        "stop string": chat(dictated(thought + PROSE + STOP + " and more"), stop=[STOP], logprobs=True, top_logprobs=1),
        "tools offered": chat(prose, **tools),
        "calls": chat(calls, **tools),
        # With logprobs every token has its event, so a cut can fall between any two.
        "calls with logprobs": chat(calls, **tools, logprobs=True, top_logprobs=2),
        "named tool": chat(free, **strict, tool_choice={"type": "function", "function": {"name": NAME}}),
        # As extra fields, or the client would raise when the model is still making calls at the limit.
        "required tool": chat(free, {**strict, "tool_choice": "required"}),
        "JSON schema": chat(free, response_format={"type": "json_schema", "json_schema": schema}),
        "logprobs": chat(dictated(thought + PROSE), logprobs=True, top_logprobs=3, max_tokens=length),
        "repetition penalty": chat(free, {"repetition_penalty": 1.8}, max_tokens=length),
        "presence and frequency": chat(free, presence_penalty=1.5, frequency_penalty=0.7, max_tokens=length),
        "several tokens a delta": chat(calls, {"stream_interval": 4}, **tools),
        "sampled": chat(prose, temperature=0.7, seed=7),
        "three choices": chat(prose, n=3, temperature=0.5),
        "image": chat(image, max_tokens=length),
        "completion": completion("Once upon a time", logprobs=2),
        "echo": completion("Once upon a time", echo=True, logprobs=1),
        "two prompts": completion(["Once upon a time", dictated(PROSE + END) + "<file_sep>"], choices=2),
        "response": response(dictated(thought + PROSE), max_output_tokens=length),
        "response with calls": response(calls, tools=[{"type": "function", **function}]),
        "response in JSON": response(free, text={"format": {"type": "json_schema", **schema}}),
        "message": message(dictated(thought + PROSE + STOP + " and more"), stop_sequences=[STOP]),
        "message with calls": message(calls, tools=[{"name": NAME, "input_schema": PLACE}]),
    }


class Clients:
    def __init__(self, url):
        options = {"api_key": "none", "max_retries": 0, "timeout": 900}
        self.openai = openai.AsyncOpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultAsyncHttpxClient(trust_env=False), **options
        )
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=url, http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False), **options
        )

    async def close(self):
        await self.openai.close()
        await self.anthropic.close()

    async def read(self, kind, headers=None, on_event=lambda: None):
        """The accumulated answer, in which each id is replaced by its number in the order of first appearance."""
        fields = {"model": "m", **kind.fields, "extra_headers": headers}
        fields["extra_body"] = {"temperature": fields.pop("temperature", 0), **kind.extra}
        events = []

        async def follow(stream):
            async for event in stream:
                events.append(event)
                on_event()

        if kind.route == "chat":
            async with self.openai.chat.completions.stream(**fields) as stream:
                await follow(stream)
            assert len({(each.chunk.id, each.chunk.created) for each in events if each.type == "chunk"}) == 1
            return comparable(stream.current_completion_snapshot.model_dump(warnings=False))
        if kind.route == "completions":  # the client has no accumulator for these
            await follow(await self.openai.completions.create(**fields, stream=True))
            assert len({(each.id, each.created) for each in events}) == 1
            return comparable(joined(events))
        if kind.route == "responses":
            async with self.openai.responses.stream(**fields) as stream:
                await follow(stream)
            assert [each.sequence_number for each in events] == list(range(len(events)))
            assert events[-1].type in ("response.completed", "response.incomplete")
            frame = [each.model_dump(warnings=False) for each in events if not each.type.endswith(".delta")]
            deltas = {}
            for each in (each for each in events if each.type.endswith(".delta")):
                deltas[each.item_id] = deltas.get(each.item_id, "") + each.delta
            return comparable([frame, [{"id": name, "text": text} for name, text in deltas.items()]])
        async with self.anthropic.messages.stream(**fields) as stream:
            await follow(stream)
            assert [each.type for each in events].count("message_start") == 1
            return comparable((await stream.get_final_message()).model_dump(warnings=False))


def joined(chunks):
    choices = {}
    for part in (part for chunk in chunks for part in chunk.choices):
        choice = choices.setdefault(part.index, {"text": "", "finish": [], "logprobs": []})
        choice["text"] += part.text
        choice["finish"] += [part.finish_reason] if part.finish_reason else []
        if part.logprobs:
            choice["logprobs"] += zip(part.logprobs.tokens, part.logprobs.token_logprobs, strict=True)
    return {"choices": choices, "usage": chunks[-1].usage.model_dump()}


class Near(float):
    """A logprob from a prefill differs in its last digits from one that was decoded."""

    __hash__ = None

    def __eq__(self, other):
        return isinstance(other, float) and abs(self - other) < 0.01

    def __ne__(self, other):
        return not self == other


def comparable(answer):
    numbers = {}
    # The first depend on the moment, and the last two on what else the engine has served.
    left_out = ("created", "created_at", "system_fingerprint", "sequence_number", "prompt_tokens_details")
    left_out += ("input_tokens_details", "cached_tokens_per_turn")

    def walk(value, name=None):
        if name in ("id", "item_id", "call_id", "signature") and isinstance(value, str):
            return numbers.setdefault(value, len(numbers))
        if isinstance(value, dict):
            return {name: walk(each, name) for name, each in value.items() if name not in left_out}
        if isinstance(value, list | tuple):
            return [walk(each) for each in value]
        return Near(value) if isinstance(value, float) else value

    return walk(answer)
