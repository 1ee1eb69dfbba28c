from random import Random

import pytest

from tests.launch import command_lines
from vguard.core.launch import Change
from vguard.core.version import Version, parse_version
from vguard.launch.edit import arguments, can_change, command_line, environment
from vguard.launch.read import read_command, read_serve
from vguard.releases.known import NEWEST, OLDEST


def read(words, version="0.35.0"):
    return read_serve("vllm", words.split(), {}, version and parse_version(version))


def changed(launch, name, value):
    return launch.with_changes([Change(name, launch.get(name), value, "test")])


@pytest.mark.parametrize(
    ("version", "words", "flag", "value", "result"),
    [
        ("0.35.0", "m --gpu_mem 0.9", "--gpu-memory-utilization", 0.8, "m --gpu_mem 0.9 --gpu-memory-utilization=0.8"),
        ("0.35.0", "m --api-key a b", "--max-num-seqs", 8, "m --api-key a b --max-num-seqs=8"),
        ("0.35.0", "m --max-num-seqs 8", "--max-num-seqs", 8, "m --max-num-seqs 8"),
        ("0.35.0", "m", "--enforce-eager", True, "m --enforce-eager"),
        ("0.35.0", "m", "--async-scheduling", False, "m --no-async-scheduling"),
        ("0.35.0", "m --disable-log-stats", "--disable-log-stats", False, "m"),
        ("0.8.1", "m --enforce-eager", "--enforce-eager", False, "m"),
        ("0.8.1", "m", "--enable-chunked-prefill", False, "m --enable-chunked-prefill=False"),
        ("0.8.1", "m", "--enable-prefix-caching", False, "m --no-enable-prefix-caching"),
        ("0.8.1", "m", "--limit-mm-per-prompt", {"image": 3, "video": 1}, "m --limit-mm-per-prompt=image=3,video=1"),
        ("0.10.0", "m", "--limit-mm-per-prompt", {"image": 3}, 'm --limit-mm-per-prompt={"image":3}'),
        ("0.35.0", "m -cc.a 1 -tp 2 -cc.b=2", "--compilation-config", {"a": 5}, 'm -tp 2 --compilation-config={"a":5}'),
        ("0.9.2", "m -O3", "--compilation-config", {"level": 0}, 'm --compilation-config={"level":0}'),
        ("0.35.0", "m -sc {} --speculative_config.a 1 -tp 2", "--speculative-config", None, "m -tp 2"),
        ("0.35.0", "--api-key k --uds /s m", "--uds", None, "m --api-key k"),
        ("0.35.0", "m", "--cudagraph-capture-sizes", [1, 2], "m --cudagraph-capture-sizes 1 2"),
        ("0.35.0", "-tp 2 -- m", "--max-num-seqs", 8, "-tp 2 --max-num-seqs=8 -- m"),
    ],
)
def test_edits(version, words, flag, value, result):
    launch = read(words, version)
    assert can_change(launch, flag, value)
    assert command_line(changed(launch, flag, value)) == ["vllm", "serve", *result.split()]


def test_the_last_change_wins_and_an_undone_one_leaves_no_trace():
    launch = changed(changed(read("m"), "--max-num-seqs", 64), "--max-num-seqs", 32)
    assert arguments(launch) == ["m", "--max-num-seqs=32"]
    assert arguments(changed(launch, "--max-num-seqs", None)) == ["m"]


def test_entries_of_a_config_file_are_overridden_and_never_copied_to_the_command_line(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(
        "api-key: hunter2\nspeculative-config: {method: ngram}\nuds: /s\nenforce-eager: true\n"
        "max-num-seqs: 9\ndisable-log-stats: true\nhf-overrides.a: 1\n"
    )
    launch = read(f"m --config {config}")
    config.unlink()
    for flag, value in {"--speculative-config": None, "--uds": None, "--enforce-eager": False}.items():
        assert can_change(launch, flag, value)
        launch = changed(launch, flag, value)
    assert arguments(launch)[3:] == ["--speculative-config=null", "--uds=None", "--no-enforce-eager"]
    assert not can_change(launch, "--max-num-seqs", None)
    assert not can_change(launch, "--disable-log-stats", False)
    assert not can_change(launch, "--hf-overrides", {"a": 2})


def test_what_cannot_be_changed():
    assert not can_change(read("m", "0.18.0"), "--swap-space", 1)
    assert not can_change(read("m", "0.9.2"), "--uds", "/s")
    assert not can_change(read("m"), "--max-num-seqs", 1.5)
    assert not can_change(read("m", "0.8.1"), "--limit-mm-per-prompt", {"image": {"count": 1}})
    opaque = read_command(["bash", "-c", "vllm serve m"], {}, NEWEST)
    assert not can_change(opaque, "--max-num-seqs", 8)
    assert can_change(opaque, "NCCL_P2P_DISABLE", "1")


def test_without_a_version_only_flags_of_every_release_or_the_users_own_are_changed():
    assert can_change(read("m", None), "--max-num-seqs", 8)
    assert not can_change(read("m", None), "--mm-processor-cache-gb", 0)
    assert can_change(read("m --mm-processor-cache-gb 4", None), "--mm-processor-cache-gb", 0)


def test_variables():
    launch = read_command(["env", "A=1", "B=2", "vllm", "serve", "m"], {"C": "3", "D": "4"}, NEWEST)
    launch = changed(changed(changed(launch, "A", 300), "C", None), "E", True)
    assert environment(launch) == {"A": "300", "B": "2", "D": "4", "E": "1"}
    assert command_line(launch) == ["env", "B=2", "vllm", "serve", "m"]


@pytest.mark.parametrize("version", [OLDEST, Version(0, 9, 2), Version(0, 11, 2), NEWEST], ids=str)
def test_an_edit_moves_nothing_else(version, tmp_path):
    made = 0
    for seed in range(150):
        random = Random(seed)
        words = command_lines.command_line(random, tmp_path / "c.yaml", serve=True, slips=0)
        launch = read_serve("vllm", words, {}, version)
        flag, value = command_lines.changes(random).popitem()
        if launch.remarks or not can_change(launch, flag, value):
            continue
        after = read_serve("vllm", arguments(changed(launch, flag, value)), {}, version)
        assert ({**after.options, flag: 0}, after.remarks) == ({**launch.options, flag: 0}, ()), (words, flag, value)
        made += 1
    assert made > 10
