import asyncio

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.engine.probes.metrics import parse_metrics, scrape

TWO_ENGINES = """\
# HELP vllm:generation_tokens_total Number of generation tokens processed.
# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{engine="0",model_name="a b, engine=\\"7\\" {c} 5"} 1.5e+06
vllm:generation_tokens_total{engine="1",model_name="m"} 4.0 1700000000
vllm:generation_tokens_created{engine="1",model_name="m"} 1.7e+09
vllm:num_requests_running{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting{engine="0",model_name="m"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 3.0
vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="awake"} 1.0
vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="1",model_name="m",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",model_name="m",sleep_state="discard_all"} 1.0
"""


def test_the_signs_of_wrong_output_and_of_a_decode_stall():
    values = {
        "time_to_first_token_seconds_count{": 1,
        'request_success_total{finished_reason="stop",': 2,
        'request_success_total{finished_reason="length",': 3,
        'request_success_total{finished_reason="abort",': 40,
        "corrupted_requests_total{": 6,
        "spec_decode_num_draft_tokens_total{": 8,
        "spec_decode_num_accepted_tokens_total{": 7,
        'spec_decode_num_accepted_tokens_per_pos_total{position="0",': 50,
    }
    engines = parse_metrics(TWO_ENGINES + "".join(f'vllm:{name}engine="0"}} {n}\n' for name, n in values.items()))
    one = engines["0"]
    assert (one.first_tokens, one.finished, one.corrupted, one.accepted, one.drafted) == (1, 5, 6, 7, 8)
    assert engines["1"].first_tokens is None


def test_each_engine_apart():
    found = {name: (one.generated, one.requests, one.asleep) for name, one in parse_metrics(TWO_ENGINES).items()}
    assert found == {"0": (1_500_000, 5, False), "1": (4, 0, True)}


@pytest.mark.parametrize(
    ("name", "moves"),
    [
        ("vllm:generation_tokens_total", True),
        ("vllm:prompt_tokens_total", True),
        ("vllm:iteration_tokens_total_count", True),
        ("vllm:kv_cache_usage_perc", True),
        ("vllm:gpu_cache_usage_perc", True),
        ("vllm:num_requests_waiting", False),
        ("http_requests_total", False),
    ],
)
def test_what_is_progress(name, moves):
    before, after = (parse_metrics(f'vllm:prompt_tokens_total 0\n{name}{{model_name="m"}} {n}\n') for n in (1, 2))
    assert (before[""].progress != after[""].progress) == moves


@pytest.mark.parametrize("caches", [["gpu"], ["gpu", "kv"], ["kv"]])
def test_the_load_under_each_name_of_the_cache(caches):
    text = TWO_ENGINES + 'vllm:num_preemptions_total{engine="0"} 7\nvllm:prompt_tokens_total{engine="0"} 90\n'
    text += 'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 1\n'
    text += "".join(f'vllm:{name}_cache_usage_perc{{engine="0"}} 0.75\n' for name in caches)
    busy, other = parse_metrics(text).values()
    assert (busy.waiting, busy.deferred, busy.cache_used, busy.preemptions, busy.prompt) == (3, 1, 0.75, 7, 90)
    assert other.cache_used is None


def test_no_engine_metrics():
    assert parse_metrics('process_cpu_seconds_total 3.0\nhttp_requests_total{handler="/v1/completions"} 9.0\n') == {}


@given(st.lists(st.sampled_from([*TWO_ENGINES.split(" "), "NaN", "+Inf", "x", "\n", '"', "}"])).map(" ".join))
def test_any_text_compares_equal_to_itself(text):
    """A NaN would differ from itself, and so look like progress for ever."""
    assert parse_metrics(text) == parse_metrics(text)


def client_of(serve):
    return httpx.AsyncClient(base_url="http://vllm", transport=httpx.MockTransport(serve))


def test_slow_metrics_are_waited_for_while_health_shows_that_the_server_answers():
    health_answers = []

    async def serve(request):
        while request.url.path == "/metrics" and len(health_answers) < 3:
            await asyncio.sleep(0.001)
        return httpx.Response(200, text=TWO_ENGINES)

    assert len(asyncio.run(scrape(client_of(serve), 0.01, lambda: health_answers.append(1)))) == 2


@pytest.mark.parametrize(
    ("replies", "engines"),
    [
        ({"/metrics": 200}, 2),
        ({"/metrics": 307, "/metrics/": 200}, 2),
        ({"/metrics": 404}, 0),
        ({"/metrics": 500}, None),
        ({"/metrics": httpx.ConnectError("")}, None),
        ({"/metrics": httpx.ReadError("")}, None),
    ],
)
def test_scrape(replies, engines):
    def serve(request):
        reply = replies.pop(request.url.path)
        if isinstance(reply, Exception):
            raise reply
        return httpx.Response(reply, text=TWO_ENGINES, headers={"Location": "http://elsewhere.invalid/"})

    found = asyncio.run(scrape(client_of(serve), 60, pytest.fail))
    assert (None if found is None else len(found)) == engines
    assert not replies
