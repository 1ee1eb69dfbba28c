"""The pure packages do no I/O themselves. `lint-imports` also follows what they import."""

import ast

import pytest

from tests.support import ROOT

PURE = ("core", "policy", "preflight", "diagnosis", "recovery")
# A module that is not listed fails the test. Add one only if it has no clock, file, socket, process or randomness.
HARMLESS = {
    *("collections", "contextlib", "dataclasses", "enum", "functools", "itertools", "operator", "typing"),
    *("bisect", "difflib", "hashlib", "heapq", "json", "math", "re", "shlex", "string", "textwrap", "zlib"),
    "statistics",
    "signal",  # for the numbers
}
# Of vguard's other modules, those that only compute. `releases` reads nothing but its own table of flags.
OURS = (*PURE, "releases", "settings", "launch.edit", "launch.secrets")


def is_harmless(module):
    return module.partition(".")[0] in HARMLESS or f"{module}.".startswith(tuple(f"vguard.{name}." for name in OURS))


def impurities(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names if not is_harmless(alias.name))
            case ast.ImportFrom("signal", names):
                yield from (alias.name for alias in names if alias.name.islower())
            case ast.ImportFrom(module, names):
                yield from (name for name in (f"{module}.{alias.name}" for alias in names) if not is_harmless(name))
            case ast.Attribute(ast.Name("signal"), name) if name.islower():
                yield f"signal.{name}"
            case ast.Call(ast.Name("open" | "print" | "input" | "__import__" as name)):
                yield name


@pytest.mark.parametrize("package", PURE)
def test_a_pure_package_does_no_io(package):
    found = {path.name: list(impurities(path.read_text())) for path in (ROOT / "vguard" / package).rglob("*.py")}
    assert found
    assert {name: each for name, each in found.items() if each} == {}


@pytest.mark.parametrize(
    "source",
    [
        *("import os.path", "from pathlib import Path", "def f():\n import time", "x = open('f').read()"),
        *(
            "from vguard import logfile",
            "from vguard.checkpoint.files import read_model",
            "import vguard.launch.install",
        ),
        *("signal.raise_signal(9)", "from signal import alarm"),
    ],
)
def test_io_is_found(source):
    assert list(impurities(source))
