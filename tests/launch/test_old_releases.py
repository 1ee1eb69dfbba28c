"""Where the parsers of old releases differ from today's. tests/real/test_arguments.py asks them all."""

import pytest

from vguard.launch.edit import can_change
from vguard.launch.read import read_command
from vguard.releases.known import release

SERVE, MODULE = "vllm serve m", "python -m vllm.entrypoints.openai.api_server"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("port: 2\nenable_chunked_prefill: false\ngpu-memory-utilization: 0.5\n")
    return lambda version, command: read_command(command.split(), {}, release(version))


@pytest.mark.parametrize(
    ("version", "command", "flag", "value"),
    [
        ("0.9.0", f"{SERVE} --hf-overrides.a_b 1", "--hf-overrides", {"a-b": "1"}),
        ("0.9.1", f"{SERVE} --hf-overrides.a_b+ 1", "--hf-overrides", {"a_b+": "1"}),
        ("0.9.2", f"{SERVE} --hf-overrides.a_b 1", "--hf-overrides", {"a_b": 1}),
        ("0.10.1", f"{MODULE} --port=1 --config c.yaml", "--port", 2),
        ("0.10.2", f"{MODULE} --port=1 --config c.yaml", "--port", 1),
        ("0.8.1", f"{SERVE} --config c.yaml", "--enable-chunked-prefill", None),
        ("0.8.1", f"{MODULE} --port=1 --config c.yaml", "--enable-chunked-prefill", False),
        ("0.8.1", f"{SERVE} --served-model-name None", "--served-model-name", ["None"]),
        ("0.8.1", f"{SERVE} --tokenizer None", "--tokenizer", None),
        ("0.9.0", f"{SERVE} --no-enable-auto-tool-choice", "--enable-auto-tool-choice", None),
        ("0.10.0", f"{SERVE} --no-enable-auto-tool-choice", "--enable-auto-tool-choice", False),
    ],
)
def test_a_value_is_read_as_that_release_reads_it(read, version, command, flag, value):
    assert read(version, command).get(flag) == value


def test_a_config_file_that_parts_the_first_flag_from_its_value_is_named(read):
    command = f"{MODULE} --model m --config c.yaml"
    assert any("between --model and its value" in remark.message for remark in read("0.9.0", command).remarks)
    assert "config-file" not in [remark.kind for remark in read("0.10.2", command).remarks]


@pytest.mark.parametrize(("version", "can"), [("0.10.2", False), ("0.36.0", True)])
def test_a_number_of_the_file_is_unset_only_where_vllm_takes_none_for_it(read, version, can):
    assert can_change(read(version, f"{SERVE} --config c.yaml"), "--gpu-memory-utilization", None) == can
