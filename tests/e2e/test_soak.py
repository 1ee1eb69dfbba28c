"""The short form of scripts/soak.py."""

from tests.support.soak import Soak


def test_random_faults_break_no_promise(guard, standin):
    soak = Soak(guard, standin, seed=1)
    soak.run(20)
    assert len(standin.starts) >= 8
