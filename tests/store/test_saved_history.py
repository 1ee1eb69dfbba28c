import json
from dataclasses import replace

import pytest

from tests.store.support import HISTORY
from vguard.core.launch import Change
from vguard.core.version import Version
from vguard.launch.read import read_serve
from vguard.launch.secrets import Scrubber
from vguard.recovery.history_updates import fingerprint
from vguard.store.first_fingerprint import first_fingerprint
from vguard.store.saved_history import masked_history, restored_history

FLAG = "--compilation-config"


def read(words, env=None):
    return read_serve("vllm", ["m", *words], env or {}, Version(0, 35, 0))


def history_with(launch, change):
    step = replace(HISTORY.steps[0], changes=(change,))
    return replace(HISTORY, fingerprint=fingerprint(launch), steps=(step,), barred=(change,))


@pytest.mark.parametrize(
    "secret",
    [
        {"pwd": 481516},
        {"auth": ["ops", "481516"]},
        {"users": {"sk-481516abcdefghijklmn": 1}},
        {"url": "a://b:481516@c"},
    ],
    ids=str,
)
@pytest.mark.parametrize("removed", [False, True])
def test_what_was_masked_comes_back(secret, removed):
    launch = read([FLAG, json.dumps({"mode": 3, **secret})])
    history = history_with(launch, Change(FLAG, launch.given(FLAG), None if removed else {"mode": 0, **secret}, "why"))
    stored = masked_history(history, Scrubber(launch))
    assert "481516" not in repr(stored)
    assert restored_history(stored, launch, Scrubber(launch)) == history


def test_a_mask_never_reaches_vllm(said):
    launch = read([FLAG, '{"mode": 3}'])
    stored = history_with(launch, Change(FLAG, None, {"pwd": "***"}, "why"))
    assert restored_history(stored, launch, Scrubber(launch)).degraded == ()
    assert said == [f"saved settings are dropped: this command lacks a secret of {FLAG}"]


def test_a_value_of_vguards_own_is_kept_though_it_equals_a_key():
    launch = read(["--api-key", "1200"])
    history = history_with(launch, Change("RAY_CGRAPH_get_timeout", None, "1200", "why"))
    assert masked_history(history, Scrubber(launch)) == history


# The first release computed these.
@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        (["--api-key", "test", "--served-model-name", "test"], {"MAX_JOBS": "3"}, "18d71bb841e0788c"),
        (["--additional-config", '{"pwd": "hunter22", "password": "a\\"bcd"}'], {}, "a5068766e520cba7"),
        (["--additional-config.pwd", "hunter22", "--additional-config.key", "12345"], {}, "74ea7e0729078552"),
        (["--tokenizer", "https://u:pass1@h/x?sig=abcd&code=zz"], {}, "18d4fc591abec5a5"),
        (
            ["--max-model-len", "4096", "--seed", "7777"],
            {"HF_TOKEN": "4096", "HF_TOKEN_READ": "7777"},
            "27f953057cd97951",
        ),
    ],
)
def test_the_first_fingerprint(words, env, expected):
    assert first_fingerprint(read(words, env)) == expected
