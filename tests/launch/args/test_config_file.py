import os

import pytest

from vguard.core.version import Version
from vguard.launch.endpoint import endpoint
from vguard.launch.read import read_command, read_serve
from vguard.releases.known import NEWEST

CLEAN = "model: a/m\nport: 9000\nmax-model-len: 32K\ngpu-memory-utilization: 0.8\nenforce-eager: true\n"
OPTIONS = {
    "--model": "a/m",
    "--port": 9000,
    "--max-model-len": 32768,
    "--gpu-memory-utilization": 0.8,
    "--enforce-eager": True,
    "--config": "c.yaml",
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, words="m --config c.yaml", version=NEWEST):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_serve("vllm", words.split(), {}, version)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("-", "_"),
        CLEAN.replace("9000", '"9000"').replace("0.8", "'0.8'"),
        "# caf\u00e9\n---\n" + CLEAN.replace("\n", "  # note\n\n") + "...\n",
        "port: 1\n" + CLEAN,
        "<<: {port: 1, max-model-len: 32K}\n" + CLEAN.replace("max-model-len: 32K\n", ""),
    ],
)
def test_files_as_people_save_them(read, text):
    launch = read(text, "--config c.yaml")
    assert (launch.options, launch.remarks) == (OPTIONS, ())


def test_the_command_line_wins_wherever_config_stands(read):
    launch = read(CLEAN, "b/m --port 1 --config c.yaml --no-enforce-eager")
    assert launch.options == OPTIONS | {"--model": "b/m", "--port": 1, "--enforce-eager": False}


def test_the_joined_form_is_not_read(read):
    assert read(CLEAN, "m --config=c.yaml").options == {"--model": "m"}


def test_lists_and_mappings_by_release(read):
    text = "served-model-name: [a, b]\nlimit-mm-per-prompt:\n  image: 2\n"
    assert read(text).get("--served-model-name") == ["a", "b"]
    assert read(text).get("--limit-mm-per-prompt") == {"image": 2}
    old = read(text, version=Version(0, 10, 1))
    assert old.get("--served-model-name") == ["['a', 'b']"]
    assert [remark.message[:11] for remark in old.remarks] == ["c.yaml:2: -"]


def test_false_is_dropped_and_that_is_said_where_it_matters(read):
    launch = read("enforce-eager: false\nenable-chunked-prefill: false\n")
    assert launch.get("--enable-chunked-prefill") is None
    (remark,) = launch.remarks
    assert (remark.kind, remark.message[:9], remark.certain) == ("config-ignored", "c.yaml:2:", False)
    module = ["python", "-m", "vllm.entrypoints.openai.api_server", "--config", "c.yaml"]
    assert read_command(module, {}, NEWEST).get("--enable-chunked-prefill") is False
    assert read_command(module, {}, Version(0, 27)).get("--enable-chunked-prefill") is None


@pytest.mark.parametrize(
    ("line", "remedy", "certain"),
    [
        ("tensor_paralel_size: 2", "--tensor-parallel-size", False),
        ("enforce-eagre: false", "--enforce-eager", False),
        ("dtype: bfloat", "bfloat16", False),
        ("max-num-seqs: 64.0", "64", True),
        ("gpu-memory-utilization: 0,9", "0.9", True),
        ("enforce-eager: 'true'", "`enforce-eager: true`", True),
        ("max-num-seqs:", "Give it a value", True),
        ("limit-mm-per-prompt:", "Give it a value", True),
    ],
)
def test_a_wrong_key_or_value_gets_its_line_and_the_nearest_valid_one(read, line, remedy, certain):
    (remark,) = read(f"# first\nport: 1\n{line}\n").remarks
    assert remark.message.startswith("c.yaml:3: ")
    assert remedy in remark.remedy
    assert remark.certain == certain


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\napi-key: 'hunter2\nhost: x\n", "c.yaml:2: not valid YAML"),
        ("port: 1\napi-key: *hunter2\n", "c.yaml:2: not valid YAML"),
        ("port: 1\n\thost: x\n", "c.yaml:2: not valid YAML: it has a tab"),
        ("port: 1\nrevision: 2024-13-45\n", "c.yaml:2: YAML cannot read"),
        ("port: !!python/object/apply:os.getcwd []\n", "c.yaml:1: not valid YAML"),
        ("port:\u00a01\nhost: x\n", "c.yaml:1: not valid YAML: it has a no-break space"),
        ("port=1\n", "c.yaml:1: expected `key: value`"),
        (b"port: 1\n\x00\x01\xff", "c.yaml:2: not valid YAML"),
        (CLEAN.encode("utf-16"), "saved as UTF-16"),
    ],
)
def test_files_that_vllm_cannot_read(read, content, message):
    (remark,) = read(content).remarks
    assert (remark.kind, remark.certain) == ("config-file", True)
    assert message in remark.message
    assert "hunter2" not in repr(remark)


@pytest.mark.parametrize("words", ["m --config no.yaml", "m --config c.json", "m --config", "m --config a --config b"])
def test_config_flags_that_vllm_rejects(read, words):
    assert [(remark.kind, remark.certain) for remark in read(CLEAN, words).remarks] == [("config-file", True)]


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# nothing\n", "---\n"])
def test_an_empty_file_gives_no_options_and_a_warning(read, text):
    launch = read(text, "m --config c.yaml --port 1")
    assert launch.options == {"--model": "m", "--config": "c.yaml", "--port": 1}
    assert [(remark.kind, remark.certain) for remark in launch.remarks] == [("config-file", False)]


@pytest.mark.parametrize(
    "text",
    [BOMB, MERGE_BOMB, "a: &a [*a]\n", "a: " + "{a: " * 2000, "#" * 10**6, "a:\n" + "- 1\n" * 6000],
    ids=["aliases", "merges", "loop", "deep", "huge", "many"],
)
def test_a_file_beyond_our_limits_leaves_the_launch_unseen_and_unrefused(read, text):
    launch = read(text)
    assert [(remark.kind, remark.certain) for remark in launch.remarks] == [("config-file", False)]
    assert launch.opaque and endpoint(launch).unprobeable


def test_without_a_version_a_corrupt_file_is_certain_and_a_missing_one_is_not(read):
    assert [remark.certain for remark in read("port: [1", version=None).remarks] == [True]
    assert [remark.certain for remark in read("", "m --config no.yaml", None).remarks] == [False]


def test_a_pipe_is_left_for_vllm(tmp_path):
    os.mkfifo(tmp_path / "c.yaml")
    assert read_serve("vllm", ["m", "--config", str(tmp_path / "c.yaml")], {}, NEWEST).opaque


def test_behind_a_wrapper_a_file_that_we_cannot_find_may_be_there_for_vllm():
    launch = read_command(["./in-its-folder.sh", "vllm", "serve", "m", "--config", "no.yaml"], {}, NEWEST)
    assert launch.opaque and not any(remark.certain for remark in launch.remarks)
