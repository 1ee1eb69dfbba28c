import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import shared_file
from vguard.core.version import Version, parse_version
from vguard.launch.edit import command_line
from vguard.launch.endpoint import endpoint, instance_name
from vguard.launch.read import read_command, read_serve, wants_help
from vguard.launch.secrets import masked_command
from vguard.releases.hints import nearest_flag, successor
from vguard.releases.known import NEWEST, OLDEST, at_least
from vguard.releases.table import entries, has_flag

MODULE = "vllm.entrypoints.openai.api_server"


def read(words, version="0.35.0"):
    words = words.split() if isinstance(words, str) else words
    return read_serve("vllm", words, {}, version and parse_version(version))


@pytest.mark.parametrize(
    ("words", "flag", "value"),
    [
        ("--max_model_len 4096", "--max-model-len", 4096),
        ("--max_model=32k", "--max-model-len", 32000),
        ("--max-model-len 32K", "--max-model-len", 32768),
        ("--max-model-len 1.5k", "--max-model-len", 1500),
        ("--max-model-len auto", "--max-model-len", -1),
        ("--max-model-len -1", "--max-model-len", -1),
        ("-tp=2", "--tensor-parallel-size", 2),
        ("-tp 2 --tensor-parallel-size 4", "--tensor-parallel-size", 4),
        ("-n2", "--nnodes", 2),
        ("--gpu-mem .5", "--gpu-memory-utilization", 0.5),
        ("--gpu-mem 0.9 --device-memory-utilization=0.5", "--gpu-memory-utilization", 0.5),
        ("--kv-cache-memory 1G", "--kv-cache-memory-bytes", 2**30),
        ("--kv-cache-memory 1G --kv-cache-memory None", "--kv-cache-memory-bytes", None),
        ("--enable-prefix-caching --no-enable_prefix_caching", "--enable-prefix-caching", False),
        ("--disable-chunked-prefill", "--enable-chunked-prefill", False),
        ("--enable-custom-all-reduce", "--disable-custom-all-reduce", False),
        ("--served-model-name a_b c", "--served-model-name", ["a_b", "c"]),
        ("--middleware a.b --middleware c.d", "--middleware", ["a.b", "c.d"]),
        ("--hf-token", "--hf-token", True),
        ("-O3", "--optimization-level", "3"),
        ("--limit_mm_per_prompt.image 2 --limit-mm-per-prompt.a_b=1", "--limit-mm-per-prompt", {"image": 2, "a_b": 1}),
        ('--hf-overrides.a.b 1k --hf-overrides {"c":1}', "--hf-overrides", {"a": {"b": 1000}}),
        ("-cc.custom_ops+ a,b -cc.custom_ops+=c", "--compilation-config", {"custom_ops": ["a", "b", "c"]}),
        ('--kv-transfer-config {"a":80m,"b":"80m"}', "--kv-transfer-config", {"a": 80_000_000, "b": "80m"}),
    ],
)
def test_spellings(words, flag, value):
    launch = read(f"m {words}")
    assert (launch.options, launch.remarks) == ({"--model": "m", flag: value}, ())


@pytest.mark.parametrize(
    ("version", "words", "flag", "value"),
    [
        ("0.8.1", "--limit-mm-per-prompt Image=4,video=1", "--limit-mm-per-prompt", {"image": 4, "video": 1}),
        ("0.9.2", "--limit-mm-per-prompt image=4", "--limit-mm-per-prompt", {"image": 4}),
        ("0.9.2", '--limit-mm-per-prompt {"image":4}', "--limit-mm-per-prompt", {"image": 4}),
        ("0.8.4", "--enable-chunked-prefill False", "--enable-chunked-prefill", False),
        ("0.8.4", "--enable-chunked-prefill", "--enable-chunked-prefill", True),
        ("0.8.1", "-O3", "--compilation-config", {"level": 3}),
        ("0.8.1", "-O {'a':True}", "--compilation-config", {"a": True}),
        ("0.10.2", "-O 3 -O.a=1", "--compilation-config", {"level": 3, "a": 1}),
        ("0.9.2", "--api-key k", "--api-key", "k"),
        ("0.9.2", "--max-num-seqs None", "--max-num-seqs", None),
        ("0.11.2", "--guided-decoding-backend auto", "--guided-decoding-backend", "auto"),
        ("0.16.0", "--swap-space 8", "--swap-space", 8.0),
        ("0.17.1", "--swap-space 8", "--swap-space", 8.0),  # a patch release has the flags of the one before it
        ("0.33.0", "--disable-log-requests", "--enable-log-requests", False),
        ("0.1.dev7", "--max-model-len auto", "--max-model-len", -1),  # built from a checkout without tags
    ],
)
def test_spellings_of_other_releases(version, words, flag, value):
    launch = read(f"m {words}", version)
    assert (launch.options, launch.remarks) == ({"--model": "m", flag: value}, ())


@pytest.mark.parametrize(
    "words",
    ["a/m --port 1", "--port 1 a/m", "--enforce-eager a/m", "--port 1 --model a/m", "--model=a/m", "--plugin a/m"],
)
def test_the_model_is_found(words):
    launch = read(words)
    assert launch.get("--model") == "a/m"
    assert not any(remark.certain for remark in launch.remarks)


@pytest.mark.parametrize(
    ("version", "words", "kind", "remedy"),
    [
        ("0.35.0", "m --max-num-seqs 1k", "bad-value", "Write --max-num-seqs 1000."),
        ("0.35.0", "m --max-model-len 1.5K", "bad-value", "Write --max-model-len 1536."),
        ("0.35.0", "m --max-model-len 32,768", "bad-value", "Write --max-model-len 32768."),
        ("0.35.0", "m --gpu-memory-utilization 90%", "bad-value", "Write --gpu-memory-utilization 0.9."),
        ("0.35.0", "m --port x --port 1", "bad-value", "Correct the value."),
        ("0.35.0", "m --port", "bad-value", "Give it one"),
        ("0.35.0", "m --enforce-eager=false", "bad-value", "Write --no-enforce-eager."),
        ("0.35.0", "m --trust-remote-code True", "stray-word", "Write --trust-remote-code alone."),
        ("0.35.0", "m --hf-overrides {a:1}", "bad-value", "double quotes"),
        ("0.35.0", ["m", "--port 80"], "stray-word", "two words"),
        ("0.35.0", ["m", " "], "stray-word", "backslash"),
        ("0.35.0", "m \u2013enforce-eager", "stray-word", "Write --enforce-eager."),
        ("0.35.0", "--served-model-name a --port 1 m", "model", "model first"),
        ("0.10.0", "m --limit-mm-per-prompt image=4", "bad-value", """'{"image": 4}'"""),
        ("0.8.1", 'm --limit-mm-per-prompt {"image":4}', "bad-value", "image=4"),
        ("0.8.3", "m --max-model-len 32k", "bad-value", "Write --max-model-len 32000."),
        ("0.9.0", "m --max-num-batched-tokens 8K", "bad-value", "8192"),
        ("0.13.0", "m --max-model-len auto", "bad-value", "Correct"),
        ("0.11.0", "--model m", "model", "model first"),
    ],
)
def test_certain_faults(version, words, kind, remedy):
    (remark,) = read(words, version).remarks
    assert (remark.kind, remark.certain) == (kind, True)
    assert remedy in remark.remedy
    for unsure in (None, "0.99.0", "0.6.0"):
        assert not any(remark.certain for remark in read(words, unsure).remarks)


@pytest.mark.parametrize(
    ("version", "words", "kind", "said"),
    [
        ("0.35.0", "m --plugin-flag a b", "unknown-flag", "unless a plugin adds it"),
        ("0.35.0", "m --max-model-length 1", "unknown-flag", "Did you mean --max-model-len?"),
        ("0.35.0", "m -tp2", "unknown-flag", "Write -tp 2."),
        ("0.35.0", "m --tp 2", "unknown-flag", "Did you mean -tp?"),
        ("0.35.0", "m --task embed", "unknown-flag", "removed in vLLM 0.13.0 Use --runner and --convert."),
        ("0.24.0", "m --device cuda", "unknown-flag", "now reads as --device-ids"),
        ("0.9.2", "m --uds /s", "unknown-flag", "came with vLLM 0.10.1"),
        ("0.35.0", "m --max-num 4", "ambiguous-flag", "--max-num-seqs"),
        ("0.35.0", "m --dtype bf16", "bad-value", "Did you mean bfloat16?"),
        ("0.35.0", "m --max-model x", "bad-value", "not 'x'"),  # a plugin could own that spelling
        ("0.16.0", "m --block-size auto", "bad-value", "whole number"),  # its type is known only for the newest
        ("0.35.0", "m --config=c.yaml", "config-ignored", "never reads the file"),
        ("0.35.0", "m --omni --port x", "bad-value", "whole number"),
        ("0.35.0", "--port 1", "model", "no model"),
    ],
)
def test_doubts_are_never_certain(version, words, kind, said):
    (remark,) = read(words, version).remarks
    assert (remark.kind, remark.certain) == (kind, False)
    assert said in f"{remark.message} {remark.remedy}"


@pytest.mark.parametrize(
    ("version", "length", "status"),
    [("0.13.0", "auto", 78), ("0.13.0rc2.dev9", "auto", 0), ("0.13.0rc2.dev9", "x", 78)],
)
def test_a_nightly_is_not_refused_what_the_next_release_takes(guard, standin, version, length, status):
    standin.install(version)
    assert guard.run("check", "a/m", "--max-model-len", length).returncode == status


def test_remarks_do_not_quote_secrets():
    launch = read('m --api-key one hunter2 --kv-transfer-config {"secret":hunter2} --bogus=hunter2', "0.9.2")
    assert len(launch.remarks) == 3
    assert "hunter2" not in repr(launch)


def test_help():
    assert all(wants_help(["m", word]) for word in ("-h", "--help", "--help=all"))
    assert not any(wants_help(["m", *words]) for words in (["--headless"], ["--chat-template=--help"], ["--", "-h"]))


def test_flags_by_release():
    assert [has_flag(Version(0, minor), "--swap-space") for minor in (9, 17, 18)] == [True, True, False]
    assert [has_flag(Version(0, 10, patch), "--uds") for patch in (0, 1)] == [False, True]
    assert has_flag(None, "--uds") and has_flag(Version(1, 0), "--uds")
    assert (successor("--rope-scaling"), successor("--speculative-config")) == ("--hf-overrides", None)
    assert nearest_flag(NEWEST, "--eager") == "--enforce-eager"
    assert nearest_flag(NEWEST, "--zzzz") is None


def test_each_successor_is_a_flag_of_the_newest_release():
    named = {word.split(".")[0] for flag in entries() for word in (successor(flag) or "").split() if "--" in word}
    assert len(named) > 8
    assert [flag for flag in named if not has_flag(NEWEST, flag)] == []


def test_the_table_agrees_with_the_outside_ranges():
    ranges = json.loads(shared_file("reference/vllm-flag-ranges.json").read_text())
    spans = {flag: [parse_version(end) for end in span.split("..")] for flag, span in ranges.items()}
    for flag, span in spans.items():
        if flag.startswith("--guided-decoding-"):  # the ranges end these at 0.10.2, but vLLM's source has them longer
            span[-1] = Version(0, 11, 2)
    for version in {end for span in spans.values() for end in span}:
        expected = {flag for flag, span in spans.items() if at_least(version, span[0]) and at_least(span[-1], version)}
        assert {flag for flag in entries() if has_flag(version, flag)} == expected, version


def test_published_commands():
    cases = [json.loads(line) for line in shared_file("cases/published-commands.jsonl").read_text().splitlines()]
    assert cases
    for case in cases:
        launch = read_serve("vllm", case["argv"], case["env"], Version(0, 35, 0))
        assert {key: launch.get("--" + key.replace("_", "-")) for key in case["expect"]} == case["expect"], case
        assert not any(remark.certain for remark in launch.remarks), case


@pytest.mark.parametrize(
    "program",
    [
        "vllm serve",
        "/opt/bin/vllm serve",
        "uv run --frozen vllm serve",
        "numactl -N 0 nice vllm serve",
        f"python3.12 -u -m {MODULE}",
        f"python -m{MODULE}",
        "python -m vllm.entrypoints.cli.main serve",
        "python -m vllm.entrypoints.launchers.api_server.entry",
        "python /src/vllm/entrypoints/openai/api_server.py",
    ],
)
def test_commands_whose_arguments_can_be_seen(program):
    launch = read_command([*program.split(), "--model", "m", "--port=1"], {}, NEWEST)
    assert (launch.program, launch.opaque) == (tuple(program.split()), False)
    assert (launch.options, launch.remarks) == ({"--model": "m", "--port": 1}, ())


def test_the_module_takes_model_as_a_flag_in_every_release_and_ignores_a_positional():
    assert read_command(["python", "-m", MODULE, "--model", "m"], {}, OLDEST).remarks == ()
    launch = read_command(["python", "-m", MODULE, "m"], {}, NEWEST)
    assert (launch.get("--model"), [remark.kind for remark in launch.remarks]) == (None, ["model"])


def test_variables_that_env_sets_are_part_of_the_launch():
    launch = read_command(["env", "A=1", "PATH=/x", "vllm", "serve", "m"], {"A": "0", "PATH": "/bin"}, NEWEST)
    assert launch.env == {"A": "1", "PATH": "/bin"}


@pytest.mark.parametrize(
    ("command", "port"),
    [
        (["bash", "-c", "vllm serve m --port 9 -tp 2"], 9),
        (["sh", "-ec", "cd /x && exec vllm serve m \\\n --port=9 >log 2>&1\necho done"], 9),
        (["bash", "-c", "vllm serve m"], 8000),
        (["sudo", "-u", "ml", "vllm", "serve", "m", "--port", "9"], 9),
        (["env", "-i", "vllm", "serve", "m", "--port", "9"], 9),
        (["bash", "-c", "vllm serve m --port $PORT"], None),
        (["bash", "-c", "vllm serve m $EXTRA"], None),
        (["bash", "-c", "vllm serve m --config c.yaml"], None),
        (["bash", "-c", "vllm serve a & vllm serve b --port 9"], None),
        (["bash", "-c", "vllm serve 'm"], None),
        (["docker", "run", "image", "vllm", "serve", "m", "--port", "9"], None),
        (["srun", "vllm", "serve", "m"], None),
        (["./start.sh", "--port", "9"], None),
    ],
)
def test_opaque_commands_give_up_their_port_only_if_it_is_sure(command, port):
    launch = read_command(command, {}, NEWEST)
    assert (launch.opaque, command_line(launch), launch.remarks) == (True, command, ())
    assert launch.options == ({"--port": port} if port else {})
    assert (endpoint(launch).unprobeable is None) == (port is not None)


PIECES = st.sampled_from(
    [
        *("--port", "--model", "--config", "--api-key", "--hf-overrides", "--limit-mm-per-prompt", "--max-model-len"),
        *("-O", "-cc", "-tp", "--", "-", "=", ".", "+", "_", " ", "a", "1", "k", "{", "}", '"', "[", "\udcff", "\0"),
        *("9" * 5000, "[" * 3000, ".a" * 3000, "1e999", "c.yaml", "--uds", "--compilation-config"),
    ]
)


@settings(max_examples=200)
@given(
    st.lists(st.lists(PIECES, max_size=4).map("".join), max_size=6),
    st.sampled_from([None, OLDEST, Version(0, 9, 2), Version(0, 11, 1), NEWEST]),
)
def test_any_words_are_read_without_raising_and_passed_on_untouched(words, version):
    launch = read_serve("vllm", words, {}, version)
    assert command_line(launch) == ["vllm", "serve", *words]
    assert masked_command(launch).isprintable()
    assert "/" not in instance_name(launch)
