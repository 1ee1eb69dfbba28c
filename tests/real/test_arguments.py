"""Our reading and editing of command lines, against the parser of each release of vLLM.

Where the flag table was written from a release's own parser, every value must agree, and every rejection be foreseen.
On older ones, the values that vguard acts on must agree. On all, what vguard is certain of must be rejected.
"""

import json
import re
import subprocess
from collections import Counter
from random import Random

import pytest

from tests.launch import command_lines
from tests.support import ROOT
from tests.support.real import RELEASES, on_releases
from vguard.core.launch import Change
from vguard.core.version import parse_version
from vguard.launch.edit import arguments, can_change
from vguard.launch.install import inspect_install
from vguard.launch.read import read_command
from vguard.releases.features import FLAG_SHAPES_ARE_RECORDED
from vguard.releases.table import find_flag, spellings

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("arguments")]  # they share one vLLM of each release
on_each_release = on_releases(in_ci=RELEASES[-1:])
on_the_newest = on_releases(RELEASES[-1])

PROGRAMS = {True: ["vllm", "serve"], False: ["python", "-m", "vllm.entrypoints.openai.api_server"]}
SAMPLES = {
    "int": "8",
    "size": "2K",
    "length": "2k",
    "float": "0.25",
    "text": "word",
    "json": '{"a": 1}',
    "truth": "False",
}
ACTED_ON = {flag for path in (ROOT / "vguard").rglob("*.py") for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}


class Parser:
    """The parser of one release, in a process of its own."""

    def __init__(self, child, version):
        self.child, self.version = child, parse_version(version)
        self.is_recorded = FLAG_SHAPES_ARE_RECORDED.holds_for(self.version)
        self.defaults = {True: self.parse(["m"])["values"], False: self.parse([], serve=False)["values"]}
        self.defaults[True]["model"] = self.defaults[False]["model"]

    def ask(self, **request):
        print(json.dumps(request), file=self.child.stdin, flush=True)
        return json.loads(self.child.stdout.readline())

    def parse(self, words, serve=True):
        return self.ask(serve=serve, words=words)

    def read(self, words, serve=True):
        """vguard's reading for this release."""
        return read_command([*PROGRAMS[serve], *words], {}, self.version)

    def differences(self, options, values, serve=True):
        """Where vLLM's `values` are not its defaults overlaid with our `options`."""
        found = {}
        for name, default in self.defaults[serve].items():
            flag = "--" + name.replace("_", "-")
            if name in ("model_tag", "subparser", "config") or not (self.is_recorded or flag in ACTED_ON):
                continue
            expected, value = options.get(flag, default), values[name]
            if name == "compilation_config" and flag in options and isinstance(value, dict) and expected:
                # vLLM makes an object of it. Old ones also derive some keys from others.
                value = value if self.is_recorded else {key: value.get(key) for key in expected}
                expected = default | expected if self.is_recorded else expected
            if value != expected:
                found[name] = {"vguard": expected, "vLLM": value}
        return found


@pytest.fixture(scope="module")
def vllm(real):
    script = ROOT / "tests/launch/vllm_parser.py"
    with subprocess.Popen([real.python, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        yield Parser(child, real.version)


def assert_none(faults):
    """Shows them all, the shortest first, since a run takes a while."""
    assert not faults, "\n".join([f"{len(faults)} faults", *sorted(map(str, faults), key=len)[:40]])


@on_each_release
def test_the_version_is_found_without_running_vllm(real):
    install = inspect_install([str(real.executable), "serve"], {})
    assert install.version_text == real.version
    assert (install.has_package("ray"), install.has_package("no-such-package")) == (True, False)


@on_the_newest
def test_the_flag_table_is_what_a_refresh_would_write(vllm):
    text = (ROOT / "vguard/releases/flags.json").read_text()
    assert vllm.ask(table=json.loads(text), release=str(vllm.version)) == {"table": text}


@on_each_release
def test_we_know_the_very_flags_that_vllm_has(vllm):
    theirs = set(vllm.ask(spellings=True)["spellings"])
    ours = spellings(vllm.version)
    assert theirs - set(ours) == set()
    assert {word for word in ours if word not in theirs and not word.startswith(("--enable-", "--disable-"))} == set()


@on_each_release
def test_every_spelling_of_every_flag_is_read_as_vllm_reads_it(vllm):
    # vLLM turns these into objects of its own.
    converted = ("--help", "--config", "--model", "--lora-modules", "--mamba-backend", "--mamba-prefill-backend")
    choices = vllm.ask(spellings=True)["spellings"]
    faults, tried = [], 0
    for word, (flag, _) in spellings(vllm.version).items():
        if flag.name in converted or flag.type not in SAMPLES:
            continue
        words = ["m", word] if flag.is_switch else ["m", word, str((choices.get(word) or [SAMPLES[flag.type]])[0])]
        launch, answer = vllm.read(words), vllm.parse(words)
        if "values" in answer:
            tried += 1
            if found := vllm.differences(launch.options, answer["values"]):
                faults.append((words, found))
        elif flag.sure and not launch.remarks:
            faults.append((words, answer))
    assert_none(faults)
    assert tried > (450 if vllm.is_recorded else 130)


@on_each_release
def test_vllm_rejects_every_value_that_we_are_certain_of(vllm):
    values = ("auto", "", "None", "1k", "1.5", "true", "a=1", '{"a": 1}', " {}", "[]")
    names = {spelling.flag.name for spelling in spellings(vllm.version).values()} - {"--help"}
    lines = [["m", name, *rest] for name in sorted(names) for rest in ([], *([value] for value in values))]
    certain = [words for words in lines if any(remark.certain for remark in vllm.read(words).remarks)]
    assert_none([words for words in certain if "error" not in vllm.parse(words)])
    assert len(certain) > (1000 if vllm.is_recorded else 300)


@on_each_release
@pytest.mark.parametrize("serve", [True, False], ids=["serve", "module"])
def test_generated_command_lines_are_read_as_vllm_reads_them(vllm, tmp_path, serve):
    seen, faults = Counter(), []
    for seed in range(1500):
        path = tmp_path / f"{seed}.yaml"
        words = command_lines.command_line(Random(seed), path, serve=serve, slips=0.12, version=vllm.version)
        launch, answer = vllm.read(words, serve), vllm.parse(words, serve)
        case = (words, path.read_text() if path.exists() else None)
        certain = [remark.message for remark in launch.remarks if remark.certain]
        if "error" in answer:
            foreseen = any(remark.kind != "config-ignored" for remark in launch.remarks)
            seen["certain" if certain else "warned" if foreseen else "unforeseen"] += 1
            if vllm.is_recorded and not foreseen:
                faults.append((case, answer))
        else:
            seen["accepted"] += 1
            # An old release takes some values that vguard only warns of, such as -0.5 for a text.
            odd = {remark.flag[2:].replace("-", "_") for remark in launch.remarks if remark.kind == "bad-value"}
            differences = vllm.differences(launch.options, answer["values"], serve)
            if found := certain or {
                name: each for name, each in differences.items() if vllm.is_recorded or name not in odd
            }:
                faults.append((case, found))
    print(dict(seen))
    assert_none(faults)
    assert seen["accepted"] > (700 if vllm.is_recorded else 400) and seen["certain"] > 150 and seen["warned"] > 50


@on_each_release
@pytest.mark.parametrize("serve", [True, False], ids=["serve", "module"])
def test_each_edit_parses_to_the_value_meant_and_moves_nothing_else(vllm, tmp_path, serve):
    made, refused, faults = 0, 0, []
    for seed in range(1000):
        random, path = Random(seed), tmp_path / f"{seed}.yaml"
        words = command_lines.command_line(random, path, serve=serve, slips=0, version=vllm.version)
        if "error" in vllm.parse(words, serve):
            continue
        launch = vllm.read(words, serve)
        meant = dict(launch.options)
        for flag, value in command_lines.changes(random).items():
            if not find_flag(vllm.version, flag):
                assert not can_change(launch, flag, value)
            elif can_change(launch, flag, value):
                launch = launch.with_changes([Change(flag, launch.get(flag), value, "test")])
                meant[flag] = value
                made += 1
            else:
                assert "--config" in words or not vllm.is_recorded, (words, flag, value)  # an entry of the file stays
                refused += 1
        answer = vllm.parse(arguments(launch), serve)
        meant = {flag: value for flag, value in meant.items() if value is not None}
        if found := answer.get("error") or vllm.differences(meant, answer["values"], serve):
            faults.append((words, path.read_text() if path.exists() else None, arguments(launch), found))
    print({"made": made, "refused": refused})
    assert_none(faults)
    assert made > (1500 if vllm.is_recorded else 500) and refused < made / 50


@on_releases(*RELEASES[-2:], in_ci=RELEASES[-1:])
def test_false_in_a_config_file_is_dropped_by_vllm_serve_but_not_by_the_module(vllm, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("model: m\nenable-prefix-caching: false\n")
    words = ["--config", str(config)]
    assert vllm.parse(words)["values"]["enable_prefix_caching"] is None
    assert vllm.parse(words, serve=False)["values"]["enable_prefix_caching"] is False
    assert [remark.remedy for remark in vllm.read(words).remarks] == ["Write `no-enable-prefix-caching: true`."]
    config.write_text("model: m\nno-enable-prefix-caching: true\n")
    assert vllm.parse(words)["values"]["enable_prefix_caching"] is False


@on_each_release
@pytest.mark.parametrize(
    "content",
    [b"", b"port: [1\n", b"- a\n", b"\tport: 1\n", "port: 1\n".encode("utf-16"), b"a: 1\n---\nb: 2\n", b"port: \0\n"],
)
def test_vllm_fails_on_the_config_files_that_we_call_broken(vllm, tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    words = ["m", "--config", str(tmp_path / "c.yaml")]
    assert [remark.kind for remark in vllm.read(words).remarks] == ["config-file"]
    assert "error" in vllm.parse(words)
