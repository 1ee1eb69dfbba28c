import argparse
import json
import runpy

from tests.support import ROOT
from vguard.releases.known import NEWEST


def test_a_refresh_adds_renames_and_retires_flags():
    script = runpy.run_path(str(ROOT / "scripts/refresh_flags.py"))
    one_int = {"since": "0.8.1", "takes": "one", "type": "int"}
    old = {
        "--kept": one_int | {"short": {"-k": "0.9.0"}},
        "--gone": one_int,
        "--long-gone": one_int | {"removed": "0.9.0"},
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("--alias", "--kept", "-k", "-a", type=float)
    parser.add_argument("--new", action=argparse.BooleanOptionalAction, default=None)
    table = json.loads(script["dumps"](script["refreshed"]({"release": "0.35.0", "flags": old}, parser, "0.36.0")))
    assert table["flags"] == {
        "--alias": {"since": "0.36.0", "takes": "one", "type": "float", "same_as": "--kept"},
        "--gone": one_int | {"removed": "0.36.0"},
        "--kept": one_int | {"type": "float", "short": {"-k": "0.9.0", "-a": "0.36.0"}},
        "--long-gone": old["--long-gone"],
        "--new": {"since": "0.36.0", "takes": "toggle", "may_be_on": True},
    }


def test_the_table_is_of_the_newest_release():
    assert json.loads((ROOT / "vguard/releases/flags.json").read_text())["release"] == str(NEWEST)
