import array
import asyncio
import base64
import json
import math

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.nvml.launches import launch_with
from vguard.core.launch import Endpoint
from vguard.core.samples import ModelOutput, ProbeOutcome
from vguard.engine.probes.canary import CanaryProbe


def ask(route, reply, options=None, logprobs=False):
    """The answer, and the bodies that were posted to `route`."""
    bodies = []

    def serve(request):
        if request.url.path != route:
            return httpx.Response(404)
        bodies.append(json.loads(request.content))
        return reply(bodies[-1]) if callable(reply) else reply

    client = httpx.AsyncClient(base_url="http://vllm", transport=httpx.MockTransport(serve))
    return asyncio.run(CanaryProbe(client, launch_with(options), Endpoint(), logprobs=logprobs).ask()), bodies


def stream(*choices, last="[DONE]"):
    events = [*(json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices), last]
    return httpx.Response(200, text="".join(f"data: {event}\n\n" for event in events))


def test_the_routine_canary_is_greedy_decodes_and_asks_for_no_logprobs():
    answer, (body,) = ask("/v1/completions", stream({"text": " 5\u2028"}, {"text": ",", "logprobs": None}))
    assert answer.output == ModelOutput(" 5\u2028,")
    assert (body["temperature"], body["max_tokens"], "logprobs" in body) == (0, 8, False)


def test_a_null_logprob_is_nan():
    reply = stream({"text": "!", "logprobs": {"token_logprobs": [-0.5, None]}})
    first, second = ask("/v1/completions", reply, logprobs=True)[0].output.values
    assert first == -0.5
    assert math.isnan(second)


def test_a_server_that_allows_no_logprobs_is_asked_without():
    def reply(body):
        return httpx.Response(400) if "logprobs" in body else stream({"text": "!"})

    assert ask("/v1/completions", reply, logprobs=True)[0].output == ModelOutput("!")


@pytest.mark.parametrize(
    "reply", [stream({"text": "", "finish_reason": "abort"}), stream({"text": ""}, last='{"error": {"code": 500}}')]
)
def test_an_answer_that_was_cut_short_is_not_an_empty_one(reply):
    answer, _ = ask("/v1/completions", reply)
    assert (answer.outcome, answer.output) == (ProbeOutcome.FAILED, None)


def test_without_a_tokenizer_the_text_says_nothing():
    answer, _ = ask("/v1/completions", stream({"text": ""}), {"--skip-tokenizer-init": True})
    assert (answer.outcome, answer.output) == (ProbeOutcome.SERVED, None)


@pytest.mark.parametrize(
    ("route", "item", "values"),
    [
        ("/v1/embeddings", {"embedding": base64.b64encode(array.array("f", [0.5, -2])).decode()}, (0.5, -2)),
        ("/v1/embeddings", {"embedding": [0.5, -2]}, (0.5, -2)),
        ("/score", {"index": 0, "score": 0.25}, (0.25,)),
        ("/classify", {"label": "a", "probs": [0.25, 0.75], "num_classes": 2}, (0.25, 0.75)),
        ("/pooling", {"data": [[1, 2], [3, 4]]}, (1, 2, 3, 4)),
    ],
)
def test_the_numbers_of_each_kind_of_pooling_model(route, item, values):
    assert ask(route, httpx.Response(200, json={"data": [item]}))[0].output == ModelOutput(None, values)


def test_nan_that_vllm_fails_to_write_as_json():
    reply = httpx.Response(400, json={"error": {"message": "Out of range float values are not JSON compliant"}})
    (value,) = ask("/score", reply)[0].output.values
    assert math.isnan(value)


KEYS = st.sampled_from(["choices", "text", "logprobs", "token_logprobs", "finish_reason", "data", "embedding"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2))


@given(st.sampled_from(["/v1/completions", "/v1/embeddings"]), st.dictionaries(KEYS, JSON, max_size=3))
def test_any_answer_can_be_read(route, item):
    answer, _ = ask(route, httpx.Response(200, text=json.dumps({"choices": [item], "data": [item]})))
    assert answer.outcome is ProbeOutcome.SERVED
