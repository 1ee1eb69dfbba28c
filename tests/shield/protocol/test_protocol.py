import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.releases.routes import CHAT, COMPLETIONS
from vguard.shield.config import CorsConfig, ProxyConfig, ServerTraits
from vguard.shield.protocol import errors
from vguard.shield.protocol.errors import DeathSign
from vguard.shield.protocol.requests import ClientRequest, RequestKind, kind_of
from vguard.shield.proxy import access
from vguard.shield.proxy.access import cors_headers
from vguard.shield.streams.eligibility import ResumePlan, plan_resume, with_token_ids


def raw(fields):
    return json.dumps(fields).encode()


@pytest.mark.parametrize(
    ("header", "accepted"),
    [
        ("Bearer one", True),
        ("bearer two", True),
        ("Bearer  one", False),
        ("Bearer on", False),
        ("Basic one", False),
        ("one", False),
        ("Bearer ", False),
        ("Bearer \udcff", False),
        (None, False),
    ],
)
def test_keys_are_compared_as_vllm_does(header, accepted):
    assert access.ApiKeys(ProxyConfig(api_keys=("one", "two"))).accept(header) is accepted
    assert access.ApiKeys(ProxyConfig()).accept(header)


@pytest.mark.parametrize(
    ("method", "path", "demanded"),
    [
        ("POST", "/v1/completions", True),
        ("GET", "/v1", True),
        ("POST", "/%761/completions", True),
        ("POST", "/llm/v1/completions", True),
        ("POST", "/inference/v1/generate", True),
        ("POST", "/llmx/v1/completions", False),
        ("OPTIONS", "/v1/completions", False),
        ("GET", "/health", False),
        ("POST", "/tokenize", False),
    ],
)
def test_the_key_is_demanded_where_vllm_demands_it(method, path, demanded):
    assert access.ApiKeys(ProxyConfig()).demanded(method, access.route_of(path, "/llm")) is demanded


def test_headers_of_one_connection_stay_behind():
    headers = [("Connection", "close, X-Hop"), ("X-Hop", "1"), ("TE", "x"), ("A", "1"), ("a", "2")]
    assert access.end_to_end(headers) == [("A", "1"), ("a", "2")]


@pytest.mark.parametrize(
    ("peer", "claim", "trusted", "chain", "scheme"),
    [
        ("10.0.0.5", None, "127.0.0.1", "10.0.0.5", "http"),
        ("10.0.0.5", "192.0.2.1", "127.0.0.1", "10.0.0.5", "http"),
        ("10.0.0.5", "192.0.2.1", "10.0.0.0/8", "192.0.2.1, 10.0.0.5", "https"),
        ("10.0.0.5", "192.0.2.9, 192.0.2.1, 10.1.1.1", "10.0.0.0/8", "192.0.2.1, 10.1.1.1, 10.0.0.5", "https"),
        ("10.0.0.5", "192.0.2.9, 192.0.2.1", "*", "192.0.2.9, 192.0.2.1, 10.0.0.5", "https"),
        (None, "192.0.2.1", "127.0.0.1", None, "http"),
    ],
)
def test_vllm_sees_the_address_that_it_would_have_believed(peer, claim, trusted, chain, scheme):
    given_headers = [("x-forwarded-proto", "https"), *([("x-forwarded-for", claim)] if claim else [])]
    headers = dict(access.forwarded(given_headers, peer, "http", trusted))
    assert (headers.get("X-Forwarded-For"), headers["X-Forwarded-Proto"]) == (chain, scheme)
    assert not claim or claim in (chain or "") or headers["X-Original-Forwarded-For"] == claim


@pytest.mark.parametrize(
    ("method", "route", "body", "replayable"),
    [
        ("POST", CHAT, {"tools": [{"type": "function"}]}, True),
        ("POST", "/v1/embeddings", {}, True),
        ("POST", "/v1/systemone", {}, True),
        ("POST", "/tokenize", {}, True),
        ("GET", "/v1/models", {}, True),
        ("POST", "/v1/responses", {"tools": [{"type": "function"}], "background": False}, True),
        ("POST", "/v1/responses", {"tools": [{"type": "mcp"}]}, False),
        ("POST", "/v1/responses", {"background": True}, False),
        ("POST", "/v1/responses/x/cancel", {}, False),
        ("POST", COMPLETIONS, {"kv_transfer_params": {"do_remote_prefill": True}}, False),
        ("POST", "/invocations", {"requestType": "NEW_SESSION"}, False),
        ("POST", "/v1/load_lora_adapter", {}, False),
        ("POST", "/sleep", {}, False),
        ("POST", "/a/route/of/next/year", {}, False),
        ("DELETE", "/adapters/x", {}, False),
    ],
)
def test_only_what_changes_nothing_is_replayed(method, route, body, replayable):
    assert ClientRequest(kind_of(method, route), route, raw(body)).replayable is replayable


def test_a_retry_has_the_same_digest():
    def digest(body, route=COMPLETIONS, content_type=""):
        return ClientRequest(RequestKind.INFERENCE, route, body, content_type).digest

    first = digest(b'{"prompt": "a", "max_tokens": 3}')
    assert first == digest(b'{"max_tokens":3,"prompt":"a","request_id":"2","stream":true}')
    assert first != digest(b'{"prompt": "b", "max_tokens": 3}')
    assert first != digest(b'{"prompt": "a", "max_tokens": 3}', CHAT)
    uploads = {digest(f"--{x}\r\nsound\r\n--{x}--".encode(), CHAT, f"multipart/form-data; boundary={x}") for x in "pq"}
    assert len(uploads) == 1


OLD_TEXT = "EngineCore encountered an issue. See stack trace (above) for the root cause."
NEW_TEXT = "The server had an error while processing your request."


@pytest.mark.parametrize(
    ("status", "body", "sign"),
    [
        (500, b"", DeathSign.STRONG),
        (500, raw({"error": {"message": NEW_TEXT, "code": 500}}), DeathSign.STRONG),
        (200, raw({"error": {"message": OLD_TEXT, "code": 500}}), DeathSign.STRONG),
        (400, raw({"object": "error", "message": OLD_TEXT}), DeathSign.STRONG),
        (500, raw({"error": {"message": "KV load failed"}}), DeathSign.LIKELY),
        (200, raw({"choices": [{"text": "half", "finish_reason": "abort"}]}), DeathSign.LIKELY),
        (503, b"scaling", DeathSign.FAINT),
        (400, raw({"error": {"message": "too long"}}), None),
        (200, raw({"choices": [{"text": OLD_TEXT + ' "finish_reason":"abort"'}]}), None),
        (200, raw({"error": None, "output": []}), None),
    ],
)
def test_signs_of_death_in_an_answer(status, body, sign):
    assert errors.sign_in_answer(status, body) is sign


@pytest.mark.parametrize(
    ("event", "sign"),
    [
        (b"data: " + raw({"error": {"message": OLD_TEXT, "code": 400}}), DeathSign.STRONG),
        (b"data: " + raw({"error": {"message": NEW_TEXT, "code": 500}}), DeathSign.STRONG),
        (b"data: " + raw({"object": "error", "message": "x"}), DeathSign.LIKELY),
        (b"event: error\ndata: " + raw({"type": "error", "error": {}}), DeathSign.LIKELY),
        (b"event: response.failed\ndata: " + raw({"type": "response.failed"}), DeathSign.LIKELY),
        (b"data: " + raw({"choices": [{"finish_reason": "abort"}]}), DeathSign.LIKELY),
        (b"data: " + raw({"choices": [{"text": "error"}]}), None),
        (b"data: " + raw({"type": "response.created", "response": {"error": None}}), None),
    ],
)
def test_signs_of_death_in_a_stream(event, sign):
    assert errors.sign_in_event(event + b"\n\n") is sign


ASK = {"stream": True, "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"seed": 0},
        {"seed": 7},
        {"frequency_penalty": 0.5},
        {"presence_penalty": -1},
        {"repetition_penalty": 1.1},
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a"}},
        {"guided_choice": ["a"]},
        {"logprobs": True},
        {"prompt_logprobs": 0},
        {"echo": True},
        {"bad_words": ["a b"]},
        {"include_reasoning": False},
        {"a_field_of_next_year": 1},
    ],
)
def test_what_a_continuation_would_change_is_named(fields):
    assert plan_resume(CHAT, raw({**ASK, **fields}), ServerTraits()) == f"it uses `{next(iter(fields))}`"


@pytest.mark.parametrize(
    ("route", "fields", "traits", "reason"),
    [
        (CHAT, ASK, ServerTraits(reasoning_parser=True), "reasoning parser"),
        (CHAT, ASK, ServerTraits(penalties=True), "default penalty"),
        (CHAT, {**ASK, "messages": [{"content": [{"type": "image_url"}]}]}, ServerTraits(), "not all text"),
        (COMPLETIONS, {"stream": True, "prompt": ["a", "b"]}, ServerTraits(), "several prompts"),
        (COMPLETIONS, {"stream": True, "prompt": "a", "logprobs": 0}, ServerTraits(), "logprobs"),
        (COMPLETIONS, {"stream": True, "prompt": "a", "max_tokens": "5"}, ServerTraits(), "not understood"),
        ("/v1/responses", ASK, ServerTraits(), "only completions"),
    ],
)
def test_other_streams_that_are_not_continued(route, fields, traits, reason):
    assert reason in plan_resume(route, raw(fields), traits)


def test_values_that_do_nothing_are_no_obstacle():
    idle = {"n": 1, "seed": None, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "tools": [], "logprobs": False}
    assert isinstance(
        plan_resume(CHAT, raw({**ASK, **idle, "response_format": {"type": "text"}}), ServerTraits()), ResumePlan
    )


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "content"]), inner),
    max_leaves=4,
)
NAMES = ["prompt", "messages", "stop", "max_tokens", "min_tokens", "stream_options", "return_token_ids", "tools", "n"]


@given(st.sampled_from([CHAT, COMPLETIONS, "/v1/responses"]), st.dictionaries(st.sampled_from(NAMES), JSON))
def test_any_request_gets_a_judgement_and_keeps_its_meaning(route, fields):
    fields = {"stream": True, "messages": [], **fields}
    request = ClientRequest(RequestKind.INFERENCE, route, raw(fields) + b"\n")
    assert len(request.digest) == 64
    assert request.replayable or route == "/v1/responses"
    if isinstance(plan_resume(route, request.body, ServerTraits()), ResumePlan):
        assert json.loads(with_token_ids(request.body)) == {**fields, "return_token_ids": True}


@pytest.mark.parametrize(
    ("cors", "origin", "expected"),
    [
        (CorsConfig(("*",)), None, {}),
        (CorsConfig(), "https://a", {}),
        (CorsConfig(("*",)), "https://a", {"Origin": "*"}),
        (CorsConfig(("*",), credentials=True), "https://a", {"Origin": "https://a", "Credentials": "true"}),
    ],
)
def test_cors_headers_are_those_of_vllms_middleware(cors, origin, expected):
    headers = cors_headers(cors, origin)
    assert {name.removeprefix("Access-Control-Allow-"): headers[name] for name in headers if name != "Vary"} == expected
