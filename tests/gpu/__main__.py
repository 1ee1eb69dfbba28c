"""Runs the tests that need a GPU, and fails if all were skipped. Arguments go to pytest."""

import sys

import pytest

from tests.support import ROOT


class Passes:
    count = 0

    def pytest_runtest_logreport(self, report):
        self.count += report.when == "call" and report.passed


def main(arguments):
    passes = Passes()
    status = pytest.main([str(ROOT / "tests/gpu"), "-m", "gpu", "-v", "--durations", "10", *arguments], [passes])
    if status == pytest.ExitCode.OK and not passes.count:
        return "Nothing was tested on a GPU: every test was skipped, for the reason given above."
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
