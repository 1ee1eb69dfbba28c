"""The short form of scripts/soak.py."""

import pytest

from tests.support.soak import HELPERS, Soak

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize(("extras", "faults"), [((), 20), (tuple(HELPERS), 10)], ids=["plain", "standby and shield"])
def test_random_faults_break_no_promise(guard, standin, extras, faults):
    soak = Soak(guard, standin, seed=1, extras=extras)
    soak.run(faults)
    assert len(standin.starts) >= faults * 0.4
    assert bool(soak.helpers_killed) == bool(extras)


def test_the_rarer_faults_break_none_either(guard, standin):
    soak = Soak(guard, standin, seed=1)
    soak.launch()
    soak.settle()
    soak.harmless("chatter")
    soak.stop("give up")
    soak.settle()
    soak.stop("refusal", again=False)
    assert [running.process.returncode for running in guard.running] == [0, 75, 0, 78]
