"""A mistyped command is caught, and vLLM's own commands are not."""

import pytest

from vguard.cli.main import COMMANDS
from vguard.cli.typos import catch_typo
from vguard.core.exits import Refusal
from vguard.releases.commands import VLLM_COMMANDS
from vguard.settings import Settings


@pytest.mark.parametrize(
    ("word", "meant"),
    [("statsu", "status"), ("Status", "status"), ("incident", "incidents"), ("chekc", "check"), ("server", "serve")],
)
def test_a_slip_is_refused_with_the_command_that_was_meant(standin, word, meant):
    for vllm in (standin.executable, "/nowhere"):
        with pytest.raises(Refusal, match=f"Did you mean `vguard {meant}`"):
            catch_typo(Settings(vllm=str(vllm)), word, COMMANDS)


def test_vllms_commands_and_unlike_words_pass_in_silence(standin, said):
    for word in {*VLLM_COMMANDS, "preloda", "quantize", "", "x" * 10000} - {"serve"}:
        catch_typo(Settings(vllm=str(standin.executable)), word, [*COMMANDS, "reload"])
    catch_typo(Settings(vllm=str(standin.executable), mode="off"), "statsu", COMMANDS)
    assert said == []


def test_only_a_release_that_vguard_does_not_know_gets_a_near_word(guard, standin):
    refused = guard.run("stats")
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    standin.install("9.0.0")
    passed = guard.run("stats", "--all")
    assert (passed.returncode, '["stats", "--all"]' in passed.stdout) == (0, True)
    assert "Did you mean `vguard status`?" in passed.stderr
