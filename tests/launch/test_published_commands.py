"""Command lines from public documentation. They are not ours to copy, so VGUARD_TEST_COMMANDS names their file.

Each of its JSON lines has `argv` and `env`, and under `expect` what vLLM 0.35.0's parser reads from them.
"""

import json
import os
from pathlib import Path

import pytest

from tests.support import ROOT
from vguard.core.facts import Facts
from vguard.launch.read import read_serve
from vguard.preflight.run import run_rules
from vguard.releases.known import NEWEST, release

COMMANDS = Path(os.environ.get("VGUARD_TEST_COMMANDS", ROOT.parent / "shared/cases/published-commands.jsonl"))


@pytest.mark.skipif(not COMMANDS.is_file(), reason="needs the file of commands in VGUARD_TEST_COMMANDS")
@pytest.mark.parametrize("version", [release("0.35.0"), NEWEST], ids=str)
def test_each_is_read_as_vllm_reads_it_and_none_is_refused(version):
    cases = [json.loads(line) for line in COMMANDS.read_text().splitlines()]
    assert cases
    for case in cases:
        launch = read_serve("vllm", case["argv"], case["env"], version)
        assert {key: launch.get("--" + key.replace("_", "-")) for key in case["expect"]} == case["expect"], case
        assert [finding for finding in run_rules(launch, Facts()) if finding.severity == "error"] == [], case
