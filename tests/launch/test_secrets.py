import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.core.launch import Change
from vguard.launch.read import read_command, read_serve
from vguard.launch.secret_names import is_secret_flag
from vguard.launch.secrets import Scrubber, masked_command
from vguard.releases.known import NEWEST, OLDEST
from vguard.releases.table import entries

SECRET = "Zq8xw3Lm9Tr"


def read(words, env=None, version=NEWEST):
    return read_serve("vllm", ["m", *words], env or {}, version)


@pytest.mark.parametrize("version", [OLDEST, NEWEST], ids=str)
@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", SECRET],
        ["--api_key=" + SECRET],
        ["--api-k", "first", SECRET],
        ["--api-key", SECRET, "--api-key", "last-one"],
        [f"--api-key {SECRET}"],
        ["--api-key", "-" + SECRET],
        ["--hf-tok", SECRET],
        ["--api-kye=" + SECRET],
        ["--apikey-s", SECRET],
        ["--hf-tokn", SECRET],
        ["-api-key", SECRET],
        ["--api-key=", SECRET],
        ["--hf-token", "=", SECRET],
        ["--plugin-password", SECRET],
        ["--watermark-config", json.dumps({"key": SECRET})],
        ["--watermark-config.key", SECRET],
        ["--model-loader-extra-config", json.dumps({"s3": {"s3_secret_access_key": SECRET}})],
        ["--model-loader-extra-config.s3_access_key_id=" + SECRET],
        [f'--kv-transfer-config={{"password": "{SECRET}", broken'],
        ["--kv-transfer-config", json.dumps({"url": f"redis://:{SECRET}@cache:6379"})],
        ["--additional-config", json.dumps({"headers": {"Authorization": f"Bearer {SECRET}"}})],
        ["--otlp-traces-endpoint", f"https://user:{SECRET}@collector/v1"],
        ["--tokenizer", f"https://bucket/t?X-Amz-Signature={SECRET}&x=1"],
    ],
)
def test_secrets_in_arguments(words, version):
    launch = read(words, version=version)
    assert SECRET not in Scrubber(launch)(f"failed with -{SECRET}.")
    assert SECRET not in masked_command(launch)
    assert SECRET not in Scrubber(launch)(repr(launch))


@pytest.mark.parametrize(
    "name",
    ["VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "S3_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"],
)
def test_secrets_in_variables(name):
    assert Scrubber(read([], {name: SECRET + "\n"}))(f"got {SECRET}!") == "got ***!"


def test_secrets_elsewhere(tmp_path):
    (tmp_path / "c.yaml").write_text(f"api_key: [{SECRET}]\n")
    launches = [
        read(["--config", str(tmp_path / "c.yaml"), "--api-key", "overrides-it"]),
        read([], {"HTTPS_PROXY": f"http://me:{SECRET}@proxy:3128"}),
        read([], {"OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer {SECRET}"}),
        read_command(["bash", "-c", f"vllm serve $M --api-key '{SECRET}'"], {}, NEWEST),
        read_command(["bash", "-c", f"HF_TOKEN={SECRET} ./start"], {}, NEWEST),
        read_command(["docker", "run", "-e", f"HF_TOKEN={SECRET}", "image"], {}, NEWEST),
    ]
    for launch in launches:
        assert Scrubber(launch)(f"<{SECRET}>") == "<***>"
        assert SECRET not in masked_command(launch)
    assert Scrubber(None, [f"https://chat/hooks/{SECRET}"])(f"POST https://chat/hooks/{SECRET}") == "POST ***"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("args: Namespace(api_key='abc', port=1)", "args: Namespace(api_key='***', port=1)"),
        ("non-default args: {'api_key': ['a]b', 'c'], 'port': 1}", "non-default args: {'api_key': ['***'], 'port': 1}"),
        ("{'hf_token': \"it's\"}", "{'hf_token': \"***\"}"),
        ('{"msg": "{\\"api_key\\": [\\"abc\\"]}"}', '{"msg": "{\\"api_key\\": [\\"***\\"]}"}'),
        ("{'api_key': ['cut sho", "{'api_key': ['***'"),
        ("{'watermark_config': {'key': 12345}}", "{'watermark_config': {'key': ***}}"),
        ("+ vllm serve m --api-key abc key-2 --port 1", "+ vllm serve m --api-key *** --port 1"),
        ("['vllm', '--api-key', 'abc']", "['vllm', '--api-key', '***']"),
        ("export HF_TOKEN=abc", "export HF_TOKEN=***"),
        ("Authorization: Bearer abc", "Authorization: ***"),
        ("sent Bearer abcdefgh123", "sent Bearer ***"),
        ("Invalid token hf_" + "a" * 34, "Invalid token ***"),
        ("GET https://me:p@ss@host/a@b", "GET https://***@host/a@b"),
    ],
)
def test_shapes(text, masked):
    assert Scrubber(None)(text) == masked
    assert Scrubber(None)(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Namespace(api_key=None, hf_token=True, max_num_batched_tokens=2048, tokenizer='a/b', allow_credentials=False)",
        "eos_token='</s>', SyntaxError: unexpected token: x; KeyError: 'key'; hf_overrides={}",
        "task-specific-weights-are-loaded",
        "Set --api-key to protect it, or pass --hf-token with a token that has access.",
        "CUDA out of memory. Tried to allocate 1 GiB; see https://pytorch.org/docs/notes/cuda.html#env. true 1 /run/t",
    ],
)
def test_ordinary_text_is_left_alone(text):
    env = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "TOKENIZERS_PARALLELISM": "true", "HF_TOKEN_PATH": "/run/t"}
    assert Scrubber(read(["--api-key", "1"], env))(text) == text


def test_the_flags_after_a_key_stay_readable():
    words = ["--api-key", "k", "-cc.mode=none", "--hf-overrides", "{}", "--api-serv", "2", "--watermark", "0.25"]
    assert shlex.split(masked_command(read(words)))[3:] == ["--api-key", "***", *words[2:]]


def test_a_short_secret_is_masked_as_a_word():
    assert Scrubber(read(["--api-key", "test"]))("test, latest") == "***, latest"


def test_of_vllms_flags_only_these_are_secret():
    assert [flag for flag in entries() if is_secret_flag(flag)] == ["--api-key", "--hf-token", "--watermark-config"]


def test_masked_command():
    launch = read(["--api-key", "a", "b", "--chat-template", "x y\x1b", "-tp", "2"], {"OLD": "1"})
    changes = [("--max-num-seqs", 8), ("NCCL_P2P_DISABLE", "1"), ("OLD", None)]
    launch = launch.with_changes(Change(name, None, value, "test") for name, value in changes)
    assert masked_command(launch) == (
        "env -u OLD NCCL_P2P_DISABLE=1 vllm serve m --api-key '***' '***' --chat-template 'x y\\x1b' -tp 2 "
        "--max-num-seqs=8"
    )


@given(st.text(max_size=6), st.text(max_size=6))
def test_a_secret_is_masked_however_it_is_quoted(before, after):
    secret = f"{before}{SECRET}{after}"
    scrub = Scrubber(read([f"--api-key={secret}"]))
    for show in (str, repr, ascii, json.dumps, shlex.quote, lambda text: json.dumps(repr(text))):
        assert SECRET not in scrub(f"value {show(secret)} end")


@pytest.mark.parametrize(
    "piece", ["token=[", "token='\\", 'token=[\\"', "://", "a", "?a-", "--api-key ", "watermark_config={"]
)
def test_a_long_repetitive_line_is_scrubbed_to_its_end(piece):
    assert Scrubber(None)(piece * 5000 + "\nHF_TOKEN=abc").endswith("HF_TOKEN=***")
