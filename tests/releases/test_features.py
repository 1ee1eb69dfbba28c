import re

import pytest

from vguard.core.version import Version, parse_version
from vguard.releases import api_defaults, features
from vguard.releases.features import Feature
from vguard.releases.known import NEWEST, OLDEST, at_least, installed_release, is_known, next_minor, treated_as
from vguard.releases.table import has_flag, is_safe_to_add

FACTS = {name: fact for name, fact in (vars(features) | vars(api_defaults)).items() if isinstance(fact, Feature)}
LATER_PATCH = Version(NEWEST.major, NEWEST.minor, NEWEST.patch + 1)


@pytest.mark.parametrize(
    ("version", "expected", "known"),
    [
        (OLDEST, OLDEST, True),
        (Version(0, 11, 1), Version(0, 11, 1), True),
        (LATER_PATCH, LATER_PATCH, True),
        (next_minor(NEWEST), NEWEST, False),
        (Version(9, 0), NEWEST, False),
        (None, NEWEST, False),
        (Version(0, 1), NEWEST, False),
        (Version(0, 8, 0), OLDEST, False),
    ],
    ids=str,
)
def test_an_unknown_release_is_treated_as_the_nearest_known_one(version, expected, known):
    assert (treated_as(version), is_known(version)) == (expected, known)


def test_a_build_without_tags_names_no_release():
    assert installed_release("0.1.dev123+gabc") is None
    assert installed_release("0.10.2rc1") == Version(0, 10, 2)


def test_a_fact_holds_from_its_first_release_and_not_in_the_one_that_ends_it():
    fact = Feature("", since="0.9.1", until="0.11")
    releases = ("0.9.0", "0.9.1", "0.10.2", "0.11.0")
    assert [fact.holds_for(parse_version(each)) for each in releases] == [False, True, True, False]


def test_every_fact_has_a_source_and_changes_between_known_releases():
    assert "V0_ENGINE" in FACTS
    for name, fact in FACTS.items():
        assert re.fullmatch(r"\d+\.\d+\.\d+ \S+: \S.*", fact.source), name
        bounds = [parse_version(each) for each in (fact.since, fact.until) if each]
        assert bounds and all(is_known(each) and each != OLDEST for each in bounds), name
        assert len(bounds) == 1 or not at_least(*bounds), name


@pytest.mark.parametrize(
    ("fact", "flag"),
    [
        (features.UDS_FLAG, "--uds"),
        (features.NNODES_FLAG, "--nnodes"),
        (features.DATA_PARALLEL_ON_RAY, "--data-parallel-backend"),
    ],
)
def test_a_fact_about_a_flag_agrees_with_the_flag_table(fact, flag):
    releases = [Version(0, minor, patch) for minor in range(8, 13) for patch in range(3)]
    assert [fact.holds_for(each) for each in releases] == [has_flag(each, flag) for each in releases]


def test_a_late_flag_is_not_added_where_vllm_may_be_too_old_for_it():
    assert is_safe_to_add(next_minor(NEWEST), "--async-scheduling")
    assert not is_safe_to_add(None, "--async-scheduling")
    assert is_safe_to_add(None, "--max-num-seqs")
