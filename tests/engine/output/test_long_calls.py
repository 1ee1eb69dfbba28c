import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.engine.output.long_calls import LongCalls
from vguard.launch.read import read_command
from vguard.releases.known import NEWEST
from vguard.releases.long_work import has_weight_routes, logged_calls

BEGINS = b"INFO 06-03 09:15:41 [api_router.py:31] Stopping profiler...\n"
ENDS = b"INFO 06-03 09:25:41 [api_router.py:33] Profiler stopped.\n"
FAILS = b'INFO:     127.0.0.1:50000 - "POST /stop_profile HTTP/1.1" 500 Internal Server Error\n'
OTHER = b'INFO:     127.0.0.1:50000 - "GET /metrics HTTP/1.1" 200 OK\n'


def follower(**env):
    launch = read_command(["vllm", "serve", "m"], env, NEWEST)
    return LongCalls(logged_calls(launch), has_weight_routes(launch))


@given(st.lists(st.sampled_from([BEGINS, ENDS, FAILS, OTHER]), max_size=6), st.integers(1, 200))
def test_the_last_marker_decides_however_the_output_is_cut(lines, size):
    calls, text = follower(VLLM_TORCH_PROFILER_DIR="/traces"), b"".join(lines)
    for start in range(0, len(text), size):
        calls.read(text[start : start + size], 0)
    assert (calls.under_way is not None) == ([line for line in lines if line != OTHER][-1:] == [BEGINS])


def test_a_launch_without_the_route_cannot_be_in_the_call():
    calls = follower()
    calls.read(BEGINS, 0)
    assert calls.under_way is None


@pytest.mark.parametrize(("status", "is_under_way"), [(b"200 OK", True), (b"500 Internal Server Error", False)])
def test_a_weight_update_begins_only_if_vllm_accepts_it(status, is_under_way):
    calls = follower(VLLM_SERVER_DEV_MODE="1")
    calls.read(b'INFO:     127.0.0.1:50000 - "POST /start_weight_update HTTP/1.1" %s\n' % status, 0)
    assert (calls.under_way is not None) == is_under_way


def test_weights_may_change_unseen_only_with_their_routes_and_no_access_log():
    plain, developing = follower(), follower(VLLM_SERVER_DEV_MODE="1")
    for calls in (plain, developing):
        calls.read(b'HTTP Request: GET http://hub/config.json "HTTP/1.1 200 OK"\n', 1)
    assert (plain.hides_weight_calls, developing.hides_weight_calls) == (False, True)
    for calls in (plain, developing):
        for chunk in (b'INFO: 127.0.0.1:4 - "POST /wak', b'e_up?tags=weights HTTP/1.1" 200 OK\n', b"more\n"):
            calls.read(chunk, 1)
    assert (plain.weight_calls, developing.weight_calls, developing.hides_weight_calls) == (0, 1, False)
