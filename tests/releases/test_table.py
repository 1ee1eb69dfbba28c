"""A new release in the table takes nothing from the one before it."""

import argparse
import json

import pytest

from scripts.refresh_flags import dumps, refreshed
from tests.support import ROOT
from tests.support.real import RELEASES
from vguard.core.version import Version
from vguard.launch.read import read_serve
from vguard.releases import hints, known, table
from vguard.releases.known import NEWEST, next_minor

TABLE = json.loads((ROOT / "vguard/releases/flags.json").read_text())
NEXT = next_minor(NEWEST)


def test_the_table_and_the_real_tests_are_of_the_newest_release():
    assert TABLE["release"] == RELEASES[-1] == str(NEWEST)


def test_a_refresh_adds_renames_and_retires_flags():
    one_int = {"since": "0.8.1", "takes": "one", "type": "int"}
    old = {
        "--kept": one_int | {"short": {"-k": "0.9.0"}},
        "--gone": one_int,
        "--long-gone": one_int | {"removed": "0.9.0"},
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("--alias", "--kept", "-k", "-a", type=float)
    parser.add_argument("--new", action=argparse.BooleanOptionalAction, default=None)
    new = json.loads(dumps(refreshed({"release": "0.35.0", "flags": old}, parser, "0.36.0")))
    assert new["flags"] == {
        "--alias": {"since": "0.36.0", "takes": "one", "type": "float", "same_as": "--kept"},
        "--gone": one_int | {"removed": "0.36.0"},
        "--kept": one_int
        | {"type": "float", "short": {"-k": "0.9.0", "-a": "0.36.0"}, "earlier": {"0.36.0": old["--kept"]}},
        "--long-gone": old["--long-gone"],
        "--new": {"since": "0.36.0", "takes": "toggle", "may_be_on": True},
    }
    assert refreshed(new, parser, "0.36.0") == new


@pytest.fixture
def learn_next_release(monkeypatch):
    """It changes a type and choices, drops a short flag, brings a removed flag back, and removes all others."""

    def learn():
        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=str)
        parser.add_argument("--dtype", choices=["fp6"])
        parser.add_argument("--tensor-parallel-size", type=int)
        parser.add_argument("--swap-space", action="store_true")
        entries = refreshed(TABLE, parser, str(NEXT))["flags"]
        for module in (table, hints):
            monkeypatch.setattr(module, "entries", lambda: entries)
        monkeypatch.setattr(known, "NEWEST", NEXT)
        known.treated_as.cache_clear()
        table.spellings.cache_clear()

    yield learn
    known.treated_as.cache_clear()
    table.spellings.cache_clear()


def test_earlier_releases_keep_every_spelling_type_choice_and_certainty(learn_next_release):
    def knowledge():
        releases = map(known.release, RELEASES)
        return [(table.spellings(each), hints.about_unknown(each, "--swap-space")[0]) for each in releases]

    before = knowledge()
    learn_next_release()
    assert knowledge() == before
    after = table.spellings(NEXT)
    assert (after["--seed"].flag.type, after["--dtype"].flag.choices) == ("text", ("fp6",))
    assert "--swap-space" in after and "-tp" not in after


def test_a_choice_that_a_release_dropped_still_holds_for_the_one_before():
    def remarks(minor, *words):
        return read_serve("vllm", ["m", *words], {}, Version(0, minor, 0)).remarks

    assert not remarks(35, "--linear-backend", "exllama") and remarks(36, "--linear-backend", "exllama")
    assert remarks(35, "--mamba-ssm-cache-dtype", "fp8") and not remarks(36, "--mamba-ssm-cache-dtype", "fp8")
    assert [remark.certain for minor in (35, 36) for remark in remarks(minor, "--seed", "x")] == [True, True]
