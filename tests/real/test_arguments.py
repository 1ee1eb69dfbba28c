"""Our reading and editing of command lines, against the parser of real vLLM."""

import json
import subprocess
from collections import Counter
from random import Random

import pytest

from tests.launch import command_lines
from tests.support import ROOT
from vguard.core.launch import Change
from vguard.core.version import parse_version
from vguard.launch.edit import arguments, can_change
from vguard.launch.install import inspect_install
from vguard.launch.read import read_command
from vguard.releases.known import NEWEST
from vguard.releases.table import spellings

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("arguments")]  # they share one vLLM

PROGRAMS = {True: ["vllm", "serve"], False: ["python", "-m", "vllm.entrypoints.openai.api_server"]}
SAMPLES = {"int": "8", "size": "2K", "length": "2k", "float": "0.25", "text": "word", "json": '{"a": 1}'}


@pytest.fixture(scope="module")
def vllm(real):
    script = ROOT / "tests/launch/vllm_parser.py"
    with subprocess.Popen([real.python, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def ask(**request):
            print(json.dumps(request), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        ask.defaults = ask(serve=True, words=[])["values"]
        yield ask


def read(words, serve=True):
    return read_command([*PROGRAMS[serve], *words], {}, NEWEST)


def differences(options, values, defaults):
    """Where vLLM's `values` are not its defaults overlaid with our `options`."""
    ours = {flag[2:].replace("-", "_"): value for flag, value in options.items() if flag != "--config"}
    found = {}
    for name, default in defaults.items():
        if name in ("model_tag", "subparser", "config"):
            continue
        expected = ours.get(name, default)
        if name == "compilation_config" and name in ours:
            expected = default | expected
        if values[name] != expected:
            found[name] = {"vguard": expected, "vLLM": values[name]}
    return found


def test_the_version_is_found_without_running_vllm(real):
    install = inspect_install([str(real.executable), "serve"], {})
    assert parse_version(install.version_text) == NEWEST
    assert (install.has_package("ray"), install.has_package("no-such-package")) == (True, False)


def test_the_flag_table_is_what_a_refresh_would_write(vllm):
    text = (ROOT / "vguard/releases/flags.json").read_text()
    assert vllm(table=json.loads(text), release=str(NEWEST)) == {"table": text}


def test_every_spelling_of_every_flag_is_read_as_vllm_reads_it(vllm):
    # vLLM turns these into objects of its own.
    converted = ("--help", "--config", "--model", "--lora-modules", "--mamba-backend", "--mamba-prefill-backend")
    tried = 0
    for word, (flag, _) in spellings(NEWEST).items():
        if flag.name in converted or flag.type not in SAMPLES:
            continue
        words = ["m", word] if flag.is_switch else ["m", word, str((flag.choices or [SAMPLES[flag.type]])[0])]
        answer = vllm(serve=True, words=words)
        assert "values" in answer, (words, answer)
        assert differences(read(words).options, answer["values"], vllm.defaults) == {}, words
        tried += 1
    assert tried > 450


def test_vllm_rejects_every_value_that_we_are_certain_of(vllm):
    certain = 0
    for flag in dict.fromkeys(spelling.flag for spelling in spellings(NEWEST).values()):
        for value in ("auto", "", "None", "1k", "1.5", "true"):
            if any(remark.certain for remark in read(["m", flag.name, value]).remarks) and flag.name != "--help":
                assert "error" in vllm(serve=True, words=["m", flag.name, value]), (flag.name, value)
                certain += 1
    assert certain > 1000


@pytest.mark.parametrize("serve", [True, False], ids=["serve", "module"])
def test_generated_command_lines_are_read_as_vllm_reads_them(vllm, tmp_path, serve):
    seen = Counter()
    for seed in range(1500):
        words = command_lines.command_line(Random(seed), tmp_path / f"{seed}.yaml", serve=serve, slips=0.12)
        launch, answer = read(words, serve), vllm(serve=serve, words=words)
        case = (seed, words, launch.remarks, answer.get("error"))
        if "error" in answer:
            assert any(remark.kind != "config-ignored" for remark in launch.remarks), case
            seen["certain" if any(remark.certain for remark in launch.remarks) else "warned"] += 1
        else:
            assert not any(remark.certain for remark in launch.remarks), case
            assert differences(launch.options, answer["values"], vllm.defaults) == {}, case
            seen["accepted"] += 1
    print(dict(seen))
    assert seen["accepted"] > 700 and seen["certain"] > 150 and seen["warned"] > 50


@pytest.mark.parametrize("serve", [True, False], ids=["serve", "module"])
def test_each_edit_parses_to_the_value_meant_and_moves_nothing_else(vllm, tmp_path, serve):
    made = refused = 0
    for seed in range(1000):
        random = Random(seed)
        words = command_lines.command_line(random, tmp_path / f"{seed}.yaml", serve=serve, slips=0)
        if "error" in vllm(serve=serve, words=words):
            continue
        launch = read(words, serve)
        meant = dict(launch.options)
        for flag, value in command_lines.changes(random).items():
            if not can_change(launch, flag, value):
                assert "--config" in words, (seed, words, flag, value)  # only an entry of the file can be out of reach
                refused += 1
                continue
            launch = launch.with_changes([Change(flag, launch.get(flag), value, "test")])
            meant[flag] = value
            made += 1
        answer = vllm(serve=serve, words=arguments(launch))
        case = (seed, words, arguments(launch), answer.get("error"))
        assert "values" in answer, case
        meant = {flag: value for flag, value in meant.items() if value is not None}
        assert differences(meant, answer["values"], vllm.defaults) == {}, case
    print({"made": made, "refused": refused})
    assert made > 1500 and refused < made / 50


def test_false_in_a_config_file_is_dropped_by_vllm_serve_but_not_by_the_module(vllm, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("model: m\nenable-prefix-caching: false\n")
    words = ["--config", str(config)]
    assert vllm(serve=True, words=words)["values"]["enable_prefix_caching"] is None
    assert vllm(serve=False, words=words)["values"]["enable_prefix_caching"] is False
    assert [remark.remedy for remark in read(words).remarks] == ["Write `no-enable-prefix-caching: true`."]
    config.write_text("model: m\nno-enable-prefix-caching: true\n")
    assert vllm(serve=True, words=words)["values"]["enable_prefix_caching"] is False


@pytest.mark.parametrize(
    "content",
    [b"", b"port: [1\n", b"- a\n", b"\tport: 1\n", "port: 1\n".encode("utf-16"), b"a: 1\n---\nb: 2\n", b"port: \0\n"],
)
def test_vllm_fails_on_the_config_files_that_we_call_broken(vllm, tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    words = ["m", "--config", str(tmp_path / "c.yaml")]
    assert [remark.kind for remark in read(words).remarks] == ["config-file"]
    assert "error" in vllm(serve=True, words=words)
