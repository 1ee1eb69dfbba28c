"""What `python -m scripts.new_release` finds between the sources of two real releases."""

import os

import pytest

from scripts.new_release.command import source_in
from scripts.new_release.review import review
from tests.support.real import RealVllm, on_releases

pytestmark = pytest.mark.real


@on_releases("0.10.2", in_ci=())
def test_known_differences_from_the_newest_release_are_found(real):
    newest = RealVllm(os.environ["VGUARD_TEST_VLLM"])
    found = review(source_in(real.home, real.version), source_in(newest.home, newest.version), newest.version)
    text = "\n".join(line for lines in found.values() for line in lines)
    for expected in (
        "changed CacheConfig.gpu_memory_utilization: 0.9 -> ",
        "removed VLLM_USE_V1\n",
        "added POST /v1/messages\n",
        "removed vllm:gpu_cache_usage_perc: vguard reads it",
        "HEALTH_SEES_A_DEAD_ENGINE: `check_health` has changed in v1/engine/async_llm.py",
        "markers.DEATH: `Engine process failed to start`",
    ):
        assert expected in text, text
