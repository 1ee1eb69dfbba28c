"""The short form of `python -m scripts.shield_soak`."""

import pytest

from tests.support.shield_soak import SHORT, compare

pytestmark = pytest.mark.lengthy


def test_with_few_descriptors_the_shield_fails_nothing_that_a_direct_connection_serves(tmp_path):
    direct, shielded, complaints = compare(tmp_path, 1, SHORT, limited=True, crashes=False)
    assert complaints == []
    assert len(direct.failed) < len(direct.first_tries) // 2
    assert shielded.starts == 1


def test_a_lack_of_memory_takes_as_many_starts_as_without_the_shield_and_nobody_is_blamed(tmp_path):
    direct, shielded, complaints = compare(tmp_path, 2, SHORT, limited=False, crashes=True)
    assert complaints == []
    assert (direct.starts, shielded.starts) == (3, 3)
    assert len(shielded.failed) < len(direct.failed)
