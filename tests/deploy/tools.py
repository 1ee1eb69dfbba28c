"""The outside programs that `.ci/tools` installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def tool(name):
    """Its path. Without it the test skips, but not in CI, where that would hide a check that never ran."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}: run .ci/tools")
    return path


def succeed(*command, **run):
    """The output of a command that must end with status 0."""
    run = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **run}
    result = subprocess.run(list(map(str, command)), **run)
    assert result.returncode == 0, f"{command} gave {result.returncode}:\n{result.stdout}"
    return result.stdout
