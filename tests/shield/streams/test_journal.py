"""With the hook, vLLM writes a cut stream again. The client must get each event once, with the first ids."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.releases.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from vguard.shield.config import ServerTraits
from vguard.shield.protocol.errors import DeathSign, ShieldError
from vguard.shield.streams.formats import DONE, FORMATS
from vguard.shield.streams.stream import Stream, plan_for

HOOKED = ServerTraits(resume_key="secret")
REQUEST = b'{"stream": true}'
WORDS = ["plain", '"id":"in the text"', "data: ", "error", "abort", "\n\n: vguard [1]\n", "é"]


def event(fields, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps({'type': name, **fields}, separators=(',', ':'))}\n\n".encode()


def written(route, start, words=WORDS):
    """The events of one answer, with ids and a time that tell the starts apart."""
    if route == MESSAGES:
        return [
            event({"message": {"id": f"chatcmpl-{start}"}}, "message_start"),
            event({"delta": {"signature": f"signed-{start}"}}, "content_block_delta"),
            event({"content_block": {"id": f"tool-{start}"}}, "content_block_start"),
            *(event({"delta": {"partial_json": word}}, "content_block_delta") for word in words),
            event({}, "message_stop"),
        ]
    if route == RESPONSES:
        response = {"id": f"resp_{start}", "created_at": 100 + start}
        item = {"id": f"fc_{start}", "call_id": f"call_{start}"}
        return [
            event({"response": response}, "response.created"),
            event({"item": item}, "response.output_item.added"),
            *(event({"item_id": item["id"], "delta": word}, "response.output_text.delta") for word in words),
            event({"response": {**response, "output": [item]}}, "response.completed"),
        ]
    head = {"id": f"cmpl-{start}", "created": 100 + start}
    chunks = [event({**head, "choices": [{"index": 0, "text": word}]}) for word in words]
    return [*chunks, event({**head, "choices": [], "system_fingerprint": "f", "usage": {"took": 0}}), DONE]


def noted(events):
    return [b": vguard [0,%d]\n%b" % pair for pair in enumerate(events)]


def stream_for(route):
    return Stream(plan_for(route, REQUEST, HOOKED), REQUEST)


def resume(stream):
    stream.cut()
    assert stream.obstacle() is None
    return stream.kept.resume(REQUEST)


@given(st.sampled_from(list(FORMATS)), st.lists(st.integers(0, 900), max_size=4), st.integers(1, 300))
def test_a_stream_that_is_cut_at_any_bytes_reads_as_the_first_start_would_have_written_it(route, cuts, size):
    stream, got, whole = stream_for(route), b"", written(route, 0)
    for start, cut in enumerate([*cuts, None]):
        data = b"".join(noted(written(route, start)))[:cut]
        got += b"".join(stream.feed(data[offset : offset + size]) for offset in range(0, len(data), size))
        if stream.done:
            break
        if ending := stream.kept.ending():
            got += ending
            break
        resume(stream)
    first_seen = {}
    for value in FORMATS[route].drawn.findall(got):
        first_seen.setdefault(value[1].rstrip(b'"0123456789'), value[1])
        assert first_seen[value[1].rstrip(b'"0123456789')] == value[1]
    assert FORMATS[route].drawn.sub(b"", got) == FORMATS[route].drawn.sub(b"", b"".join(whole))


def test_the_journal_goes_back_as_it_came_and_a_response_keeps_its_id_in_vllm():
    stream = stream_for(RESPONSES)
    stream.feed(b"".join(noted(written(RESPONSES, 0))[:2]) + b": vguard [0,2]\nevent: half")
    length, body = resume(stream)
    assert body[:length] == b"[0,0],[0,1]"
    assert json.loads(body[length:]) == {"stream": True, "request_id": "resp_0"}


@pytest.mark.parametrize("chosen", ['a "quoted" id', "domain\\user", "é"])
def test_a_response_keeps_any_id_that_its_client_has_chosen(chosen):
    stream = stream_for(RESPONSES)
    stream.feed(event({"response": {"id": chosen, "created_at": 100}}, "response.created"))
    assert json.loads(resume(stream)[1])["request_id"] == chosen


@pytest.mark.parametrize("route", FORMATS)
@pytest.mark.parametrize("again", [["other", *WORDS[1:]], [WORDS[0] + WORDS[1], *WORDS[2:]], []])
def test_a_stream_that_comes_again_differently_ends_in_an_error_before_anything_new_is_sent(route, again):
    stream = stream_for(route)
    stream.feed(b"".join(written(route, 0)[:6]))
    resume(stream)
    with pytest.raises(ShieldError, match="differs"):
        for each in written(route, 1, again):
            assert stream.feed(each) == b""


def test_a_stream_that_just_stops_short_of_the_cut_is_an_error():
    stream = stream_for(MESSAGES)
    stream.feed(b"".join(written(MESSAGES, 0)[:4]))
    resume(stream)
    stream.feed(written(MESSAGES, 1)[0])
    with pytest.raises(ShieldError, match="shorter"):
        stream.rest()


@given(st.randoms(use_true_random=False), st.integers(1, 13))
def test_the_prompts_of_a_completion_may_take_turns_in_another_order(shuffler: random.Random, cut):
    def events(start):
        order, words = shuffler.sample([0, 1] * len(WORDS), 2 * len(WORDS)), [iter(WORDS), iter(WORDS)]
        return [event({"id": f"c{start}", "choices": [{"index": at, "text": next(words[at])}]}) for at in order]

    stream = stream_for(COMPLETIONS)
    got = stream.feed(b"".join(events(0)[:cut]))
    resume(stream)
    chunks = [json.loads(line[6:]) for line in (got + stream.feed(b"".join(events(1)))).split(b"\n\n")[:-1]]
    assert {chunk["id"] for chunk in chunks} == {"c0"}
    for index in (0, 1):
        assert [chunk["choices"][0]["text"] for chunk in chunks if chunk["choices"][0]["index"] == index] == WORDS


def test_what_a_route_writes_after_a_failure_is_held_back_until_the_engine_is_known_to_live():
    stream, closing = stream_for(MESSAGES), event({"index": 0}, "content_block_stop")
    stream.feed(written(MESSAGES, 0)[0])
    assert stream.feed(b": vguard-failed EngineDeadError\n\n" + closing) == b""
    assert stream.sign is DeathSign.STRONG
    assert stream.release() == closing


def test_the_hook_says_why_it_cannot_resume_a_stream_which_is_served_all_the_same():
    stream, events = stream_for(CHAT), written(CHAT, 0)
    assert stream.feed(b": vguard-cannot it has a penalty\n\n" + events[0]) == events[0]
    assert stream.obstacle() == "it has a penalty"

    stream = stream_for(CHAT)
    stream.feed(events[0])
    resume(stream)
    with pytest.raises(ShieldError, match="its prompt has changed"):
        stream.feed(b": vguard-cannot its prompt has changed\n\n")
