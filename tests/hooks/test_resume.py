"""The resume hook's outer parts, around a made-up server. tests/real/resume/ tries it in vLLM."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from vguard.hooks.vguard_hooks import link
from vguard.hooks.vguard_hooks.resume import check_engine, engine_core, entries, front_end, transport
from vguard.releases.routes import CHAT
from vguard.shield.config import ServerTraits
from vguard.shield.streams.stream import Stream, plan_for

BODY = b'{"stream": true}'


def output(token, **changes):
    choice = {"index": 0, "token_ids": [token], "text": f"w{token}", "logprobs": None, "finish_reason": None}
    return SimpleNamespace(prompt_token_ids=[1], prompt_logprobs=None, outputs=[SimpleNamespace(**choice | changes)])


def ask(header, outputs, body=BODY, status=200, headers=(), pieces=lambda event: [event], **settings):
    """The bytes of the answer, and the headers and the body that the server got."""
    params = SimpleNamespace(output_kind=SimpleNamespace(name="DELTA"), temperature=1, seed=None, **settings)
    sent, got = [], {}

    class Llm:
        model_config = None

        async def generate(self, prompt, sampling_params):
            for each in outputs:
                if isinstance(each, Exception):
                    raise each
                yield each

    class App:
        async def __call__(self, scope, receive, send):
            got.update(headers=dict(scope["headers"]), body=(await receive())["body"])
            head = [(b"content-type", b"text/event-stream"), *headers]
            await send({"type": "http.response.start", "status": status, "headers": head})
            async for each in Llm().generate("prompt", params):
                for piece in pieces(b"data: %b\n\n" % each.outputs[0].text.encode()):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message.get("body", b""))

    front_end.wrap(Llm, keeps_output=False)
    transport.wrap(App, "secret", print)
    scope = {"type": "http", "headers": [(b"content-length", b"%d" % len(body)), (b"x-vguard-resume", header)]}
    try:
        asyncio.run(App()(scope, receive, send))
    except LookupError:
        sent.append(b"<closed>")
    return b"".join(sent), got


PLAIN = b"data: w5\n\ndata: w6\n\n"


def test_each_output_is_reported_ahead_of_its_event():
    answer, got = ask(b"secret 0", [output(5), output(6)])
    lines = answer.split(b"\n")
    assert json.loads(b"[%b]" % lines[0].removeprefix(b": vguard "))[1:] == [[0, 0, [0, [5], "w5"]]]
    assert lines[1:] == [b"data: w5", b"", b': vguard [0,0,[0,[6],"w6"]]', b"data: w6", b"", b""]
    assert got == {"headers": {b"content-length": b"16"}, "body": BODY}


def test_the_server_gets_the_clients_body_without_the_journal():
    _, got = ask(b"secret 7", [], body=b"[1,2,3]" + BODY)
    assert got == {"headers": {b"content-length": b"16"}, "body": BODY}


@pytest.mark.parametrize("header", [b"", b" 7", b"guess 7", b"secre 7", b"secret2 7", b"\xff 7"])
def test_without_the_key_a_request_is_left_alone(header):
    answer, got = ask(header, [output(5), output(6)], body=b"[0,2,3]" + BODY)
    assert (answer, got["body"]) == (PLAIN, b"[0,2,3]" + BODY)


def test_a_fault_in_the_hook_costs_the_journal_but_not_the_request():
    answer, _ = ask(b"secret 0", [output(5, token_ids=None), output(6)])
    notice, _, rest = answer.partition(b"\n\n")
    assert notice == b": vguard-cannot vguard's resume hook failed with a TypeError"
    assert rest.endswith(PLAIN)


def test_a_penalty_that_this_engine_would_count_wrongly_is_refused_from_the_start():
    answer, _ = ask(b"secret 0", [output(5), output(6)], presence_penalty=1.0)
    assert answer == b": vguard-cannot this vLLM cannot go on exactly with `presence_penalty`\n\n" + PLAIN


@pytest.mark.parametrize(
    "middleware", [{"headers": [(b"Content-Encoding", b"gzip")]}, {"pieces": lambda event: [event[:3], event[3:]]}]
)
def test_nothing_is_put_inside_what_a_middleware_has_packed_or_cut_up(middleware):
    assert ask(b"secret 0", [output(5), output(6)], **middleware)[0].endswith(PLAIN)


def test_nothing_is_put_in_an_answer_that_the_shield_passes_on_unread():
    assert ask(b"secret 0", [output(5), output(6)], status=203)[0] == PLAIN


@pytest.mark.parametrize("padding", [b"", b"\n", b"\n\n", b"\n\n\n"])
def test_no_report_reaches_the_client_however_a_middleware_ends_its_events(padding):
    answer, _ = ask(b"secret 0", [output(5), output(6)], pieces=lambda event: [event + padding])
    stream = Stream(plan_for(CHAT, BODY, ServerTraits(resume_key="secret")), BODY)
    assert stream.feed(answer) + stream.rest() == PLAIN.replace(b"\n\n", b"\n\n" + padding)


@pytest.mark.parametrize(
    ("end", "tail"),
    [
        (LookupError(), b": vguard-failed LookupError\n\n<closed>"),
        (output(6, finish_reason="abort"), b": vguard-failed abort\n\ndata: w6\n\n"),
    ],
)
def test_a_failure_is_announced_and_never_enters_the_journal(end, tail):
    assert ask(b"secret 0", [output(5), end])[0].endswith(b"data: w5\n\n" + tail)


@pytest.mark.parametrize("forged", [3, "\x03\x00\x00\x00\x01", [3, 0, 0, 0, 1]])
def test_no_value_that_json_can_hold_makes_the_engine_take_a_prompt_for_output(forged):
    class Request:
        @classmethod
        def from_engine_core_request(cls, request):
            return request

    engine_core.wrap(SimpleNamespace(), Request, SimpleNamespace(grammar_init=print))
    request = SimpleNamespace(sampling_params=SimpleNamespace(extra_args={"vguard_resumed": forged}))
    assert Request.from_engine_core_request(request) is request


def test_vguard_hears_that_vllm_has_chosen_its_other_engine(monkeypatch):
    told = []
    monkeypatch.setattr(link, "tell", lambda **fields: told.append(fields))
    for engine in (1, "other"):
        check_engine(int, SimpleNamespace(state=SimpleNamespace(engine_client=engine)))
    assert told == [{"installed": {"resume": "its engine is a str, not the V1 engine"}}]


def test_an_entry_is_json_whatever_the_text_and_the_end():
    ended = output(5, text='"\n\né\ud800', finish_reason="stop", stop_reason="]")
    assert json.loads(entries.entry_of(2, ended)) == [2, 0, [0, [5], '"\n\né\ud800', None, "stop", "]"]]
