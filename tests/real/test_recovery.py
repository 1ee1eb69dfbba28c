"""Remedies on real vLLM: it must start, and answer, with what vguard chose."""

import os

import pytest

from tests.recovery.support import Story
from tests.support import free_port
from tests.support.real import START_TIMEOUT
from vguard.core.failure import Hint
from vguard.core.version import parse_version
from vguard.launch.install import inspect_install
from vguard.launch.read import read_serve
from vguard.recovery import names
from vguard.store.instance import InstanceStore

pytestmark = pytest.mark.real

SPECULATION = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}')


def test_vllm_takes_a_long_prompt_with_its_ladders_at_their_ends(real, real_guard, said):
    port, program = free_port(), str(real.executable)
    words = [str(real.smol), "--host", "127.0.0.1", "--port", str(port), *real.ARGS, *SPECULATION]
    story = Story()
    story.base = read_serve(program, words, os.environ, parse_version(inspect_install([program], {}).version_text))
    story.resume()
    for cause in ("gpu_oom", "host_oom", "cuda_fault", "nccl_error", "compile_error"):
        for _ in range(9):
            story.crash(cause, Hint.MULTICAST, Hint.MULTIMODAL_CACHE)
    assert {names.KV_BYTES, names.BATCH, names.ASYNC, names.MM_CACHE, SPECULATION[0]} < set(story.degraded)
    store = InstanceStore.open(real_guard.state_dir, "one", {})
    store.save_history(story.history)
    store.close()
    assert said == []

    running = real_guard.start("--name", "one", "serve", *words, env=real.QUICK, port=port)
    running.wait_until_serving(timeout=START_TIMEOUT)
    answer = running.client.post("/v1/completions", json={"prompt": [100] * 600, "max_tokens": 2}, timeout=300)
    assert answer.json()["usage"]["prompt_tokens"] > story.degraded[names.BATCH]
    status = running.status()
    assert ({name: change["to"] for name, change in status["degraded"].items()}, status["restarts"]) == (
        story.degraded,
        0,
    )
