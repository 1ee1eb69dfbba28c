import json
import re
import shlex
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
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
        ("{'api_key': ['cut sho", "{'api_key': ['***"),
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
        "env -u OLD NCCL_P2P_DISABLE=1 vllm serve m --api-key '***' '***' --chat-template $'x y\\x1b' -tp 2 "
        "--max-num-seqs=8"
    )


@given(st.text(max_size=6), st.text(max_size=6))
def test_a_secret_is_masked_however_it_is_quoted(before, after):
    secret = f"{before}{SECRET}{after}"
    scrub = Scrubber(read([f"--api-key={secret}"]))
    for show in (str, repr, ascii, json.dumps, shlex.quote, lambda text: json.dumps(repr(text))):
        assert SECRET not in scrub(f"value {show(secret)} end")


@pytest.mark.parametrize(
    "piece",
    [
        *("token=[", "token='\\", 'token=[\\"', "pwd=", "--api-key ", "watermark_config={"),
        *("://", "://a:@", "a", "a.", "?a-", "..."),
    ],
)
def test_a_long_repetitive_line_is_scrubbed_to_its_end(piece):
    assert Scrubber(None)(piece * 5000 + "\nHF_TOKEN=abc").endswith("HF_TOKEN=***")


def json_flag(value):
    return ["--kv-transfer-config", json.dumps({"kv_connector": "Redis", "kv_connector_extra_config": value})]


# None looks like a secret, so that only its place can give it away.
PLAIN = "correcthorsebattery"


@pytest.mark.parametrize(
    "words",
    [
        json_flag({"pwd": PLAIN}),
        json_flag({"dbPassword2": PLAIN}),
        json_flag({"credentials": {"primary": {"value": PLAIN}}}),
        json_flag({"auth": ["ops", PLAIN]}),
        json_flag({"headers": {"X-Team": PLAIN}}),
        json_flag({"headers": {"Cookie": f"lang=en; session={PLAIN}"}}),
        json_flag({"env": [{"name": "REDIS_PASS", "value": PLAIN}]}),
        json_flag({"inner": json.dumps({"pw": PLAIN})}),
        json_flag({"store": f"Server=db;Uid=ops;Pwd={PLAIN};"}),
        json_flag({"store": f"ops:{PLAIN}@tcp(db:3306)/kv"}),
        json_flag({"url": f"https://store/kv?region=1&access_token_v2={PLAIN}"}),
        json_flag({"url": f"https://{PLAIN}@store/kv"}),
        ["--kv-transfer-config.kv_connector_extra_config.pwd", PLAIN],
        [f"--additional-config.secret.of.redis={PLAIN}"],
        ["--plugin-api-key-2", PLAIN],
    ],
    ids=str,
)
def test_the_place_gives_a_secret_away(words, tmp_path):
    launches = [read(words)]
    if words[0] == "--kv-transfer-config":
        (tmp_path / "c.yaml").write_text(f"kv-transfer-config: {words[1]}\n")
        launches.append(read(["--config", str(tmp_path / "c.yaml")]))
    for launch in launches:
        scrub = Scrubber(launch)
        assert scrub(f"refused {PLAIN}.") == "refused ***."
        assert PLAIN not in masked_command(launch) + json.dumps(scrub.value(dict(launch.options)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, PLAIN) for name in ("HF_TOKEN_READ", "OPENAI_API_KEY_2", "PGPASSWORD", "MYSQL_PWD", "GITHUB_PAT")),
        *((name, PLAIN) for name in ("SECRET_FOR_REDIS", "REDISCLI_AUTH", "WANDB_APIKEY_PROD", "NGC_KEY_OLD")),
        *((name, PLAIN) for name in ("VAULT_SECRET_ID", "HF_TOKEN_USER", "MYAPIKEY")),
        *((name, PLAIN) for name in ("CACHE_PASS", "KV_CACHE_AUTH", "CACHE_TOKEN", "IMAGE_PW", "DBPASS", "DBPWD")),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer%20{PLAIN},x-set=kv"),
        ("API_KEYS", f"first,{PLAIN}"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"x-team={PLAIN},x-set=kv"),
        ("HTTPS_PROXY", f"ops:{PLAIN}@proxy:3128"),
    ],
)
def test_a_telling_word_counts_anywhere_in_a_name(name, value):
    assert Scrubber(read([], {name: value}))(f"refused {PLAIN}.") == "refused ***."


@pytest.mark.parametrize(
    "value", ["q7Rt2Vx9LmZ4cW8yKb3N", "/Jk2r8XwPq1+Tz5vB7nMd4LsY9cHe3GaU6oWf0Ri", "3f9a1c7e5b2d48609a7c1e3f5b8d2046"]
)
def test_a_generated_value_is_a_secret_under_any_name(value):
    for launch in (read([], {"UPSTREAM": value}), read(json_flag({"upstream": value}))):
        assert Scrubber(launch)(f"refused {value}.") == "refused ***."


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("redis://default:aB3/xY9+q@host", "redis://***@host"),
        ("redis://:a#b?c@d/e@cache:6379/0 failed", "redis://***@cache:6379/0 failed"),
        ("amqp://ops:12/34@mq.internal, https://x/y", "amqp://***@mq.internal, https://x/y"),
        ("{'pwd': 'a b', 'db': 1}", "{'pwd': '***', 'db': 1}"),
        ("HF_TOKEN_READ=abcdefgh OPENAI_API_KEY_2=abc", "HF_TOKEN_READ=*** OPENAI_API_KEY_2=***"),
        ("GET /m?sv=1&sig=a%2Fb%3D&code=q7Rt2Vx9LmZ4cW8y x", "GET /m?sv=1&sig=***&code=*** x"),
        ("{'credentials': {'a': 'b'}, 'db': 1}", "{'credentials': {***}, 'db': 1}"),
        (json.dumps(json.dumps('{"pwd": "abc"}')), json.dumps(json.dumps('{"pwd": "***"}'))),
        ("Cookie: lang=en; id=abc was sent", "Cookie: *** was sent"),
        ("GET /to/redis%3A%2F%2Fops%3Aabc%40cache", "GET /to/redis%3A%2F%2F***%40cache"),
        ("password = 'abc'", "password = '***'"),
        ("X-Api-Key: abc", "X-Api-Key: ***"),
        ("{'authorization': b'Basic b3Bz'}", "{'authorization': b'***'}"),
        ("--additional-config.redis.pwd abc --port 1", "--additional-config.redis.pwd *** --port 1"),
        ("expired eyJhbGciOiJub25lIn0.eyJzdWIiOiJvcHMifQ.c2ln", "expired ***"),
        ("Incorrect key provided: q7Rt2Vx9LmZ4cW8yKb3N.", "Incorrect key provided: ***."),
    ],
)
def test_shapes_in_a_log_of_an_unknown_launch(text, masked):
    test_shapes(text, masked)


@pytest.mark.parametrize("words", [["--watermark-config", '{"key": 48151}'], json_flag({"pass": 48151})])
def test_a_secret_may_be_a_number(words):
    launch = read(words)
    scrub = Scrubber(launch)
    assert "48151" not in scrub("refused 48151") + masked_command(launch) + str(scrub.value(dict(launch.options)))


def test_a_secret_that_was_shortened():
    scrub = Scrubber(read(["--api-key", PLAIN]))
    assert scrub("input_value=['correcthor...rsebattery'], more...") == "input_value=['***...***'], more..."


def test_evidence_stays_readable():
    revision, gpu = "3f9a1c7e5b2d48609a7c1e3f5b8d20463f9a1c7e", "GPU-0a5e0000-1111-2222-3333-444444444444"
    env = {
        "TOKENIZERS_PARALLELISM": "false",
        "PWD": "/srv/vllm",
        "MODEL_PIN": revision,
        "CUDA_VISIBLE_DEVICES": gpu,
        "CHECKPOINT": "Qwen/Qwen2.5-VL-72B-Instruct-GPTQ-Int4",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/reader.json",
        "SSH_AUTH_SOCK": "/run/agent/socket",
        "IMAGE": "vllm:v0.10.2@sha256:3f9a",
        "RAY_AUTH_MODE": "disabled",
        "VLLM_MOE_MAX_TOKEN": "16384",
        "VLLM_TOKEN_BUCKET": "8192",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    overrides = {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "num_key_value_heads": 1024,
        "eos_token": "<|e|>",
    }
    words = ["--revision", revision, "--max-num-batched-tokens", "8192", "--hf-overrides", json.dumps(overrides)]
    words += ["-cc.pass_config.enable_fusion=true", "--ssl-keyfile", "/etc/tls/server.key"]
    words += ["--speculative-config", json.dumps({"model": "org/EAGLE3-LLaMA3.1-8B", "num_speculative_tokens": 1000})]
    launch = read(words, env)
    scrub = Scrubber(launch)
    assert shlex.split(masked_command(launch))[3:] == words
    assert scrub.value(dict(launch.options)) == launch.options
    for line in (
        *(f"{name}={value}" for name, value in env.items()),
        "Missing key: model.layers.0.mlp.weight; {'key': 'lm_head.weight'}; prompt_token_ids=[1, 2]; token_budget=2048",
        "undefined symbol: _ZN3c104cuda9SetDeviceEabPKcS2_iRKSs in /root/.triton/cache/q7Rt2Vx9LmZ4cW8yKb3N/k.so",
        "request chatcmpl-3f9a1c7e5b2d48609a7c1e3f5b8d2046 to http://127.0.0.1:8000/v1/files?owner=ops@example.com",
        "Invalid credentials: the hub said no; ERROR_INVALID_KEY: missing; token = next(tokens)",
        "ghcr.io/org/vllm:v1@sha256:3f9a, https://huggingface.co/org/model@main, tcp://[::1]:29500",
    ):
        assert scrub(line) == line


QUOTINGS = [
    *(str, repr, ascii, json.dumps, shlex.quote, quote, quote_plus),
    lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
    lambda text: repr(text.encode()),
    lambda text: re.sub("%..", lambda escape: escape[0].lower(), quote(text, safe="")),
]
PLACES = [
    lambda secret: read([f"--api-key={secret}"]),
    lambda secret: read([], {"HF_TOKEN_READ": secret}),
    lambda secret: read(json_flag({"nodes": [{"pwd": secret}]})),
    lambda secret: read(json_flag({"url": f"redis://default:{secret}@cache"})),
    lambda secret: read([], {"STORE": f"postgres://ops:{secret}@db:5432/kv"}),
]
odd_text = st.text(st.sampled_from(" /\\'\"@:#?&=+%<é€😀\n") | st.characters(codec="utf-8"), min_size=1, max_size=4)


@settings(max_examples=200)
@given(odd_text, st.sampled_from(PLACES), st.lists(st.sampled_from(QUOTINGS), max_size=2))
def test_no_part_of_a_secret_survives_in_any_place_under_any_quoting(odd, place, quotings):
    echo = secret = f"horse{odd}staple"
    for quoting in quotings:
        echo = quoting(echo)
    launch = place(secret)
    scrub = Scrubber(launch)
    line = scrub(f"cannot load org/model: {echo} was refused")
    assert line.startswith("cannot load org/model: ")
    assert line.endswith(" was refused")
    for written in (line, masked_command(launch), json.dumps(scrub.value(dict(launch.options)))):
        assert "horse" not in written
        assert "staple" not in written


@pytest.mark.parametrize(
    "name", ["MiniMaxM2ForCausalLM", "MiMoV2FlashForCausalLM", "ModelOptNvFp4FusedMoE", "XPUW8A8Fp8LinearKernel"]
)
def test_the_name_of_an_architecture_or_a_kernel_is_no_key(name):
    text = f"ValueError: ['{name}'] are not supported"
    assert Scrubber(read([], {"ARCHITECTURE": name}))(text) == text


def test_the_port_of_a_kubernetes_service_for_secrets_is_no_secret():
    env = {"SEALED_SECRETS_SERVICE_PORT": "8080", "EXTERNAL_SECRETS_PORT_8080_TCP_PORT": "8080"}
    assert "--port 8080" in masked_command(read(["--port", "8080"], env))
