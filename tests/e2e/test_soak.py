"""The short form of scripts/soak.py."""

import pytest

from tests.support.soak import HELPERS, Soak


@pytest.mark.parametrize(("extras", "faults"), [((), 20), (tuple(HELPERS), 10)], ids=["plain", "standby and shield"])
def test_random_faults_break_no_promise(guard, standin, extras, faults):
    soak = Soak(guard, standin, seed=1, extras=extras)
    soak.run(faults)
    assert len(standin.starts) >= faults * 0.4
