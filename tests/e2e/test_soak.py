"""The short form of scripts/soak.py."""

import pytest

from tests.support.soak import SHIELD, SPARE, STANDBY, Soak

pytestmark = pytest.mark.lengthy


def test_random_faults_break_no_promise(guard, standin):
    Soak(guard, standin, seed=1).run(12)
    assert len(standin.starts) >= 4


@pytest.mark.parametrize("extras", [(STANDBY, SHIELD), (SPARE,)], ids=["standby", "spare"])
def test_nor_do_they_with_a_prepared_start(guard, standin, extras):
    soak = Soak(guard, standin, seed=1, extras=extras)
    soak.run(6, first=("prepared engine", "twice in a row", "shield", "reload"))
    assert soak.met["a shield to kill"]
    assert len(standin.starts) >= 6


def test_the_rarer_faults_break_none_either(guard, standin):
    soak = Soak(guard, standin, seed=1)
    soak.launch()
    soak.settle()
    soak.harmless("chatter")
    soak.stop("give up")
    soak.settle()
    soak.stop("refusal", again=False)
    assert [running.process.returncode for running in guard.running] == [0, 75, 0, 78]
