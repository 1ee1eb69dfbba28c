"""Who drains: the shield, or vLLM itself."""

import pytest

from tests.policy.machine_run import launch_of
from vguard.core.facts import Facts
from vguard.settings import Settings
from vguard.supervisor.launch_check import check_launch


@pytest.mark.parametrize(
    ("options", "words", "seconds"),
    [
        ({}, [], [15]),
        ({"drain_timeout": 0}, [], []),
        ({}, ["--shutdown-timeout", "3"], []),
        ({"shield": True}, [], []),
        ({"shield": True}, ["--port", "0"], [15]),  # which the shield cannot stand in front of
    ],
)
def test_vllm_is_told_to_drain_where_no_shield_does(options, words, seconds):
    asked = check_launch(Settings(**options), launch_of("m", *words), Facts())
    assert [change.new for change in asked.draining] == seconds
