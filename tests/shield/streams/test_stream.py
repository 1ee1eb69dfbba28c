"""A stream that is cut and continued must read like the uncut one."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shield.reading import read
from tests.standin import toy_model
from vguard.releases.routes import CHAT, COMPLETIONS
from vguard.shield.config import ServerTraits
from vguard.shield.protocol.errors import DeathSign, ShieldError
from vguard.shield.streams.eligibility import plan_resume
from vguard.shield.streams.stream import Stream

USAGE = {"stream_options": {"include_usage": True}}


def request(chat=False, prompt="Hi", **fields):
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    return {"model": "toy", "stream": True, "temperature": 0, "max_tokens": 40, **asked, **USAGE, **fields}


def stream_for(body, traits=ServerTraits()):  # noqa: B008
    raw = json.dumps(body).encode()
    return Stream(plan_resume(CHAT if "messages" in body else COMPLETIONS, raw, traits), raw)


def plan(stream, lookup=toy_model.lookup):
    planner, reply = stream.kept.resume(), None
    while True:
        try:
            ask = planner.send(reply)
        except StopIteration as end:
            return end.value
        reply = lookup(ask.path, ask.fields)


def carry(body, cuts, sizes=(1,), traits=ServerTraits(), lookup=toy_model.lookup, salts=(0,)):  # noqa: B008
    """What the client gets when each engine in turn dies after that many events; and the requests that were sent."""
    stream, out, sent = stream_for(body, traits), b"", []
    asking = original = {**body, "return_token_ids": True}
    for cut, salt in zip([*cuts, None], itertools.cycle(salts)):
        sent.append(asking)
        for event in itertools.islice(toy_model.events(asking, sizes, salt, traits.token_ids), cut):
            out += stream.feed(event)
            if stream.done:
                return out, sent
        stream.feed(b'data: {"id":"half an ev')
        stream.cut()
        if not stream.seen:
            stream = stream_for(body, traits)
        elif ending := stream.kept.ending():
            return out + ending, sent
        else:
            assert stream.obstacle() is None
            ask = plan(stream, lookup)
            asking = ask.fields if ask else original
    pytest.fail("the stream never ended")


def uncut(body):
    return read(b"".join(toy_model.events(body)))


def stops_in(body):
    """Stop strings that do occur, each over several tokens."""
    text = uncut(body).text
    return [text[start : start + length] for start, length in ((20, 7), (31, 2), (45, 12))]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("sizes", [(1,), (2,), (1, 3)])
def test_a_cut_at_any_place_changes_nothing(chat, sizes):
    body = request(chat)
    expected = uncut(body)
    assert {"🙂", "日"} & set(expected.text)
    for cut in range(44):
        got = read(carry(body, [cut], sizes)[0])
        assert got == expected, cut
        assert len(got.ids) == 1


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_a_stop_string_counts_wherever_the_cut_falls(chat, include):
    for stop in stops_in(request(chat)):
        body = request(chat, stop=[stop, "never"], include_stop_str_in_output=include)
        expected = uncut(body)
        assert expected.finishes == [("stop", stop)]
        for cut in range(30):
            assert read(carry(body, [cut])[0]) == expected, (stop, cut)


@settings(max_examples=200)
@given(
    chat=st.booleans(),
    prompt=st.text("abc", min_size=1, max_size=4),
    cuts=st.lists(st.integers(0, 12), max_size=4),
    sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    stop=st.lists(st.sampled_from(["b the", " a a", "🙂 ", "本.", "\n\n", "abb", " cat é the", "."]), max_size=2),
    more=st.fixed_dictionaries(
        {},
        optional={
            "include_stop_str_in_output": st.booleans(),
            "min_tokens": st.integers(0, 20),
            "return_token_ids": st.booleans(),
        },
    ),
    tool_parser=st.booleans(),
)
def test_any_cuts_of_any_stream(chat, prompt, cuts, sizes, stop, more, tool_parser):
    body = request(chat, prompt, stop=stop, **more)
    if stop:  # the shield cannot tell which token of a shared event completed a stop string that lies across a cut
        sizes = [1]
    got = read(carry(body, cuts, sizes, ServerTraits(tool_parser=tool_parser))[0])
    assert got == uncut(body)
    assert len(got.ids) == 1


def test_it_goes_on_from_the_cut_and_not_from_the_start():
    body = request(temperature=0.7, top_p=0.9, min_tokens=30, frequency_penalty=0, user="u")
    _, (_, second) = carry(body, [20])
    kept = len(second["prompt"]) - 2
    assert 17 <= kept <= 20
    assert second["prompt"] == toy_model.encode("Hi") + uncut({**body, "return_token_ids": True}).tokens[:kept]
    assert (second["max_tokens"], second["min_tokens"]) == (40 - kept, 30 - kept)
    assert (second["temperature"], second["top_p"], second["frequency_penalty"], second["user"]) == (0.7, 0.9, 0, "u")


def test_text_held_back_for_a_stop_string_is_recovered_without_starting_over():
    body = request(prompt="q", stop="never ever")
    out, (_, second) = carry(body, [7])
    assert isinstance(second["prompt"], list)
    assert read(out) == uncut(body)


@pytest.mark.parametrize(
    ("chat", "fields", "traits", "total"),
    [
        (False, {"max_tokens": None}, ServerTraits(), 16),
        (True, {"max_tokens": None}, ServerTraits(), toy_model.CONTEXT - 19),
        (True, {"max_tokens": None}, ServerTraits(default_max_tokens=30), 30),
        (True, {"max_completion_tokens": 25}, ServerTraits(), 25),
        (False, {}, ServerTraits(max_tokens_cap=20), 20),
    ],
)
def test_the_length_limit_is_the_one_that_vllm_applied(chat, fields, traits, total):
    out, _ = carry(request(chat, **fields), [8], traits=traits)
    assert read(out).usage[0]["completion_tokens"] == total


@pytest.mark.parametrize(("default", "total"), [(None, toy_model.CONTEXT - 2), (30, 30)])
def test_where_a_null_limit_means_none_the_continuation_is_not_cut_at_sixteen(default, total):
    traits = ServerTraits(null_is_unlimited=True, default_max_tokens=default)
    out, _ = carry(request(max_tokens=None), [8], traits=traits)
    assert read(out).usage[0]["completion_tokens"] == total
    unnamed = {name: value for name, value in request().items() if name != "max_tokens"}
    assert read(carry(unnamed, [8], traits=traits)[0]).usage[0]["completion_tokens"] == 16


def test_running_usage_keeps_counting_from_the_first_token():
    body = request(stream_options={"include_usage": True, "continuous_usage_stats": True})
    out, _ = carry(body, [9, 9])
    usages = [json.loads(event[6:])["usage"] for event in out.split(b"\n\n")[:-2]]
    assert {usage["prompt_tokens"] for usage in usages} == {2}
    assert usages[-2]["completion_tokens"] == usages[-1]["completion_tokens"] == 40


@pytest.mark.parametrize("chat", [False, True])
def test_an_uncut_stream_is_byte_for_byte_what_the_client_asked_for(chat):
    body = request(chat)
    plain = b"".join(toy_model.events(body))
    out, _ = carry(body, [])
    assert out.replace(read(out).ids.pop().encode(), read(plain).ids.pop().encode()) == plain


def test_generated_text_that_looks_like_token_ids_or_an_error_is_left_alone():
    text = '"token_ids":[1,2] {"error":1} "finish_reason":"abort"'
    chunk = {"id": "x", "object": "text_completion", "choices": [{"text": text, "finish_reason": None}]}
    stream = stream_for(request())
    assert read(stream.feed(toy_model.event(chunk))).text == text
    assert stream.sign is None


@given(st.lists(st.integers(1, 400), min_size=1))
def test_how_the_bytes_arrive_makes_no_difference(lengths):
    data = b"".join(toy_model.events(request(return_token_ids=True)))
    stream, out, start = stream_for(request(return_token_ids=True)), [], 0
    for length in itertools.cycle(lengths):
        if start >= len(data):
            break
        out.append(stream.feed(data[start : start + length]))
        start += length
    assert b"".join(out) == data
    assert all(part.endswith(b"\n\n") for part in out if part)


@pytest.mark.parametrize("chat", [False, True])
def test_without_token_ids_a_greedy_stream_is_run_again_and_compared(chat):
    body = request(chat)
    assert read(carry(body, [10, 5, 20], traits=ServerTraits(token_ids=False))[0]) == uncut(body)


def test_without_detokenize_it_is_run_again_and_compared():
    body = request(stop="never")
    assert read(carry(body, [15], lookup=lambda path, fields: None)[0]) == uncut(body)


def test_a_second_run_that_differs_is_an_error():
    with pytest.raises(ShieldError, match="differs"):
        carry(request(), [10], traits=ServerTraits(token_ids=False), salts=(0, 1))


def cut_short(body, traits=ServerTraits(), extra=b""):  # noqa: B008
    stream = stream_for(body, traits)
    stream.feed(b"".join(itertools.islice(toy_model.events(body), 10)) + extra)
    stream.cut()
    return stream


def test_without_token_ids_a_sampled_stream_is_not_continued():
    assert "temperature 0" in cut_short(request(temperature=1), ServerTraits(token_ids=False)).obstacle()


@pytest.mark.parametrize("delta", [{"reasoning": "hm"}, {"tool_calls": [{"index": 0}]}])
def test_output_that_turns_out_not_to_be_plain_is_not_continued(delta):
    stream = cut_short(request(True), extra=toy_model.event({"choices": [{"delta": delta}]}))
    assert "reasoning or a tool call" in stream.obstacle()


@pytest.mark.parametrize("choices", [None, 3, [1], [{}], [{"text": 1}], [{"text": "a", "token_ids": [-1]}], [{}, {}]])
def test_an_unknown_format_passes_but_is_not_continued(choices):
    stream = stream_for(request(return_token_ids=True))
    event = toy_model.event({"choices": choices})
    assert stream.feed(event) == event
    assert stream.obstacle() == ("its format is not known" if choices else None)


def test_an_error_event_is_held_back_until_the_engine_is_known_to_live():
    first = next(toy_model.events(request()))
    rest = toy_model.event({"error": {"message": "bad", "code": 400}}) + b"data: [DONE]\n\n"
    stream = stream_for(request())
    assert stream.feed(first + rest) == first
    assert (stream.sign, stream.done) == (DeathSign.LIKELY, False)
    assert stream.release() == rest
    assert stream.done


def test_a_comment_is_nothing_seen():
    stream = stream_for(request())
    assert stream.feed(b": keep-alive\n\n") == b": keep-alive\n\n"
    assert not stream.seen
