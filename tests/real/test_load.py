"""The load figures and the warning of an overload, from real vLLM's metrics."""

import pytest

from tests.support.real import RELEASES, START_TIMEOUT, load, on_releases

pytestmark = pytest.mark.real


@on_releases(RELEASES[0], RELEASES[-1], in_ci=())
def test_a_cache_that_is_too_small_for_the_traffic_is_a_warning_and_no_restart(real, real_guard):
    cache = ("--block-size", "32", "--num-gpu-blocks-override", "40")
    running = real_guard.serve(*real.ARGS, *cache, model=real.gpt2, env=real.QUICK)
    running.wait_until_serving(timeout=START_TIMEOUT)
    with load(running.url, clients=48, max_tokens=150):
        line = running.wait_for_line("warning: overloaded", timeout=START_TIMEOUT)
        status = running.status()
    assert "raise --num-gpu-blocks-override from 40" in line
    assert all(status["load"][name] for name in ("running", "kv_cache_used", "preemptions", "tokens_per_second"))
    assert (status["restarts"], [warning["kind"] for warning in status["warnings"]]) == (0, ["overloaded"])
