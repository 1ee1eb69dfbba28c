"""The load figures and the warning of an overload, from real vLLM's metrics."""

from tests.support.real import RELEASES, START_TIMEOUT, load, on_releases


@on_releases(RELEASES[0], RELEASES[-1], in_ci=())
def test_a_cache_that_is_too_small_for_the_traffic_is_a_warning_and_no_restart(real, real_guard):
    running = real_guard.serve(*real.ARGS, "--num-gpu-blocks-override", "80", model=real.gpt2, env=real.QUICK)
    running.wait_until_serving(timeout=START_TIMEOUT)
    with load(running.url, clients=24, max_tokens=150):
        line = running.wait_for_line("warning: overloaded", timeout=START_TIMEOUT)
        status = running.status()
        print(real_guard.run("status").stdout)
    assert "were preempted" in line
    assert "raise --num-gpu-blocks-override from 80" in line
    assert [name for name, figure in status["load"].items() if not figure and name != "waiting"] == []
    assert (status["restarts"], [warning["kind"] for warning in status["warnings"]]) == (0, ["overloaded"])
