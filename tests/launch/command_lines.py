"""Generated command lines for vLLM, in all the ways that people spell them, right and wrong."""

import json

from vguard.releases.known import NEWEST
from vguard.releases.table import entries, has_flag

GOOD = {
    "--port": ["8001", " 9000", "1_024"],
    "--host": ["127.0.0.1", "::1", "my_host.local"],
    "--uds": ["/tmp/a_b.sock", "None", ""],
    "--tensor-parallel-size": ["1", "2", "8"],
    "--pipeline-parallel-size": ["2"],
    "--data-parallel-size": ["4"],
    "--nnodes": ["2"],
    "--quantization": ["awq", "None"],
    "--dtype": ["half", "bfloat16"],
    "--max-model-len": ["4096", "32k", "32K", "1.5k", "25.6k", "1M", "auto", "AUTO", "-1"],
    "--max-num-batched-tokens": ["512", "8k", "8K"],
    "--max-num-seqs": ["16", "+8"],
    "--gpu-memory-utilization": ["0.85", ".5", "1", "9e-1"],
    "--device-memory-utilization": ["0.7"],
    "--kv-cache-memory-bytes": ["256M", "1.5g", "1T", "None"],
    "--mm-processor-cache-gb": ["0", "1.5"],
    "--chat-template": ["a b.jinja", "{{ x }}=1"],
    "--middleware": ["a.b", "c_d.e"],
    "--hf-token": ["hf_abc"],
    "--optimization-level": ["1", "3"],
}
LISTS = {"--served-model-name": ["a", "b_c", "x/y.1"], "--api-key": ["k1", "k=2"], "--cudagraph-capture-sizes": "124"}
TREES = {
    "--limit-mm-per-prompt": {"image": 3, "video": 0},
    "--hf-overrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "architectures": ["A", "B"]},
    "--speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
    "--compilation-config": {"cudagraph_capture_sizes": [1, 2], "cache_dir": "/c_d"},
    "--additional-config": {"a": {"b": True, "c": None}, "d": "x y"},
}
SWITCHES = [
    *("--enforce-eager", "--enable-chunked-prefill", "--enable-prefix-caching", "--async-scheduling", "--headless"),
    *("--disable-custom-all-reduce", "--enable-expert-parallel", "--enable-log-requests", "--disable-log-stats"),
]
BAD_VALUES = ["x", "", "1.5K", "0,9", "4096.0", "-0.5", "{a: 1}", "image=4", "true", "-x", "None", "8 k"]
SLIPS = ["--bogus", "extra", "-tp2", "--port 80", " ", "--max-num", "--swap-space", "-O3", "-O", "-O=2", "-n2", "-t"]

CHANGES = {
    "--gpu-memory-utilization": [0.8, 0.55, None],
    "--max-num-seqs": [8, 64, None],
    "--max-num-batched-tokens": [1024, None],
    "--max-model-len": [2048, -1],
    "--kv-cache-memory-bytes": [10**9, None],
    "--enforce-eager": [True, False, None],
    "--async-scheduling": [True, False, None],
    "--enable-chunked-prefill": [True, False],
    "--disable-custom-all-reduce": [True, False],
    "--disable-log-stats": [True, False],
    "--mm-processor-cache-gb": [0, 0.5],
    "--distributed-executor-backend": ["mp"],
    "--uds": ["/tmp/a b.sock", None],
    "--host": ["127.0.0.1", None],
    "--cudagraph-capture-sizes": [[1, 2, 4], None],
    "--middleware": [["only.this"]],
    "--speculative-config": [None],
    "--limit-mm-per-prompt": [{"image": 1}, {"image": 2, "video": 0}],
    "--compilation-config": [{"cudagraph_capture_sizes": [8], "cache_dir": "/new"}],
    "--hf-overrides": [{"a": [True, None]}],
}


def _spelt(random, flag):
    way = random.random()
    if way < 0.2:
        return "--" + flag[2:].replace("-", "_")
    if way < 0.3:
        return flag[: random.randint(len(flag) * 3 // 4, len(flag))]
    if way < 0.6 and (short := entries().get(flag, {}).get("short")):
        return random.choice(list(short))
    return flag


def _joined(random, name, value):
    return [f"{name}={value}"] if random.random() < 0.4 else [name, value]


def _dotted(random, name, tree):
    words = []
    for key, value in tree.items():
        if isinstance(value, dict):
            words += _dotted(random, f"{name}.{key}", value)
        elif isinstance(value, list) and isinstance(value[0], str):
            words += [word for item in value for word in _joined(random, f"{name}.{key}+", item)]
        else:
            words += _joined(random, f"{name}.{key}", value if isinstance(value, str) else json.dumps(value))
    return words


def _some(random, tree):
    return {key: tree[key] for key in random.sample(list(tree), random.randint(1, len(tree)))}


def _pick(random, version, *flags):
    return random.choice([flag for flag in flags if has_flag(version, flag)])


def _option(random, slips, version):
    kind = random.random()
    if random.random() < slips:
        if kind < 0.4:
            return [random.choice(SLIPS)]
        name = _spelt(random, _pick(random, version, *GOOD, *TREES, *SWITCHES))
        return [name] if kind < 0.5 else _joined(random, name, random.choice(BAD_VALUES))
    if kind < 0.5:
        flag = _pick(random, version, *GOOD)
        return _joined(random, _spelt(random, flag), random.choice(GOOD[flag]))
    if kind < 0.6:
        flag = _pick(random, version, *LISTS)
        return [_spelt(random, flag), *random.sample(LISTS[flag], random.randint(1, 2))]
    if kind < 0.8:
        flag = _pick(random, version, *TREES)
        tree, name = _some(random, TREES[flag]), _spelt(random, flag)
        return _dotted(random, name, tree) if random.random() < 0.5 else _joined(random, name, json.dumps(tree))
    flag = _pick(random, version, *SWITCHES)
    if entries()[flag]["takes"] == "toggle":
        flag = random.choice([flag, flag, f"--no-{flag[2:]}", flag.replace("--enable-", "--disable-")])
    return [_spelt(random, flag)]


def _config_text(random, slips, version):
    lines = ["model: from/file"] if random.random() < 0.5 else []
    for _ in range(random.randint(1, 4)):
        flag = _pick(random, version, *GOOD, *LISTS, *TREES, *SWITCHES, *SWITCHES)
        if random.random() < slips:
            value = random.choice(["", "[]", "[1, 2]", "'true'", "0,9", "010", "1e3", "yes"])
        elif flag in GOOD:
            value = random.choice([json.dumps, str])(random.choice(GOOD[flag]))
        elif flag in LISTS:
            value = json.dumps(list(LISTS[flag]))
        elif flag in TREES:
            value = json.dumps(_some(random, TREES[flag]))
            value = random.choice([value, f"'{value}'"])
        else:
            value = random.choice(["true", "false", "False", "on"])
        lines.append(f"{random.choice([flag[2:], flag[2:].replace('-', '_')])}: {value}")
    return random.choice(["", "\ufeff"]) + random.choice(["\n", "\r\n"]).join(lines)


def command_line(random, config_path, *, serve, slips, version=NEWEST):
    """vLLM's words. Writes `config_path` if they name it. `slips` is the share of options with a mistake."""
    groups = [_option(random, slips, version) for _ in range(random.randint(0, 6))]
    if random.random() < 0.3:
        config_path.write_bytes(_config_text(random, slips, version).encode())
        groups.insert(random.randint(0, len(groups)), ["--config", str(config_path)])
    way = random.random()
    if not serve or way < 0.15:
        groups.insert(random.randint(0, len(groups)), _joined(random, "--model", "org/model_1.5"))
    elif way < 0.95:
        groups.insert(0 if way < 0.8 else random.randint(0, len(groups)), ["org/model_1.5"])
    return [word for group in groups for word in group]


def changes(random):
    return {flag: random.choice(CHANGES[flag]) for flag in random.sample(list(CHANGES), random.randint(1, 4))}
