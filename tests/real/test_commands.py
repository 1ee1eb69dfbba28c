"""A command of vLLM's that vguard does not know could be refused as a misspelling of one of its own."""

import re

import pytest

from tests.support.real import on_releases
from vguard.releases.commands import VLLM_COMMANDS

pytestmark = pytest.mark.real


@on_releases()
def test_every_command_of_vllm_is_known(real):
    (cli,) = real.home.glob("lib/python*/site-packages/vllm/entrypoints/cli")
    sources = [path.read_text() for path in (*cli.glob("*.py"), cli / "benchmark/main.py")]
    names = {name for source in sources for name in re.findall(r'^ +(?:self\.)?name = "([\w-]+)"', source, re.M)}
    assert {"serve", "chat", "bench"} <= names <= {*VLLM_COMMANDS, "render"}  # that one follows `launch`
