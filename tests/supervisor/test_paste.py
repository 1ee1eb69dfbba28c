"""The command at the end of an incident, as a real shell reads it."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.preflight import severity
from vguard.core.launch import Change
from vguard.launch.read import read_command, read_serve
from vguard.launch.secrets import Scrubber, shell_word
from vguard.releases.known import NEWEST
from vguard.supervisor.paste import command_to_paste

SERVE = ("vguard", "--shield", "--name", "blue", "serve")
HOOK = "https://hooks.example/T0/sesame-5678"


def pasted(launch, invocation=SERVE):
    scrub = Scrubber(launch, [HOOK])
    return scrub(command_to_paste(launch, invocation, scrub))


def test_it_has_vguards_options_and_the_variables_that_matter():
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "VGUARD_DEGRADE": "all", "HF_HOME": "/my models", "MAX_JOBS": "8"}
    env |= {"VLLM_PORT": "tcp://10.0.0.1:80", "VLLM_SERVICE_HOST": "10.0.0.1", "CUDA_VERSION": "12.8", "TERM": "xterm"}
    changes = [Change("MAX_JOBS", "8", "4", ""), Change("VLLM_PORT", "", None, ""), Change("--max-num-seqs", 9, 4, "")]
    assert pasted(read_serve("/opt/bin/vllm", ["m"], env, NEWEST).with_changes(changes)) == (
        "CUDA_VISIBLE_DEVICES=2,3 HF_HOME='/my models' VGUARD_DEGRADE=all env -u VLLM_PORT MAX_JOBS=4 "
        "vguard --shield --name blue serve m --max-num-seqs=4"
    )


@pytest.mark.parametrize("command", ["/opt/bin/vllm serve m", "python -m vllm.entrypoints.openai.api_server --model m"])
def test_another_command_stays_behind_vguard_run(command):
    assert pasted(read_command(command.split(), {}, NEWEST), ("vguard", "run", "--")) == f"vguard run -- {command}"


def test_no_secret_is_in_it_and_none_is_silently_lost():
    env = {"VLLM_API_KEY": "sesame-1234", "HF_ENDPOINT": "https://me:sesame-9@hub.example", "VGUARD_WEBHOOK": HOOK}
    command = pasted(
        read_serve("vllm", ["m", "--hf-token", "sesame"], env, NEWEST), ("vguard", "--webhook", HOOK, "serve")
    )
    assert "sesame" not in command
    script = command.partition(" vguard ")[0] + " printenv VLLM_API_KEY"
    assert subprocess.run(["sh", "-c", script], env=env, capture_output=True).stdout == b"sesame-1234\n"
    lacking = subprocess.run(["sh", "-c", script], env={**env, "VLLM_API_KEY": ""}, capture_output=True)
    assert (lacking.returncode != 0, lacking.stdout, b"VLLM_API_KEY" in lacking.stderr) == (True, b"", True)
    assert {severity("masked-secret", f"{flag} ***") for flag in ("--api-key", "--hf-token")} == {"warning"}
    assert severity("masked-secret", "--api-key sesame") is None


@settings(max_examples=15)
@given(st.lists(st.text("a '\"\\$`!\n\t\x1b\u202e\udcffé7", max_size=8), min_size=1, max_size=20))
def test_each_word_reaches_the_program_unchanged(words):
    line = " ".join(map(shell_word, words))
    assert line.isprintable()
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, words))
