import pytest

from tests.support.real import START_TIMEOUT, titled

pytestmark = pytest.mark.real


def test_real_vllm_restarts_from_the_standby(real, real_guard):
    running = real_guard.serve(*real.ARGS, model=real.gpt2, options=["--standby"])
    running.wait_until_serving(timeout=START_TIMEOUT)
    text = running.complete(temperature=0).json()["choices"][0]["text"]
    running.wait_for_line("standby ready", timeout=START_TIMEOUT)
    before = {process.pid for process in running.tree()}
    titled(running, "EngineCore")[0].kill()
    running.wait_until_serving(2, START_TIMEOUT)
    assert running.status()["vllm_pid"] in before
    assert running.complete(temperature=0).json()["choices"][0]["text"] == text
    assert running.stop() == 0
