"""What vguard reads from a config.json, against what vLLM reads, for every family that transformers knows."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.preflight import launch
from tests.support.real import START_TIMEOUT
from vguard.checkpoint.files import read_model

pytestmark = pytest.mark.real


def test_whatever_is_held_certain_is_what_vllm_reads(real, tmp_path):
    script, output = Path(__file__).with_name("model_configs.py"), tmp_path / "records.jsonl"
    subprocess.run([real.python, script, tmp_path, output], check=True, timeout=2 * START_TIMEOUT)
    records = [json.loads(line) for line in output.read_text().splitlines()]
    wrong, compared = [], 0
    for record in records:
        model = read_model(launch(model=record["folder"])).model
        pairs = {}
        if model.shape_certain and model.heads:
            pairs["heads"] = model.heads
        if model.shape_certain and model.shape and not model.has_experts:
            pairs["experts"] = 0
        if model.length_certain and model.max_len:
            pairs |= {"length": model.max_len, "takes_longer": model.longest > model.max_len}
        if model.shape and model.shape.attention == "full":
            pairs |= {"kv_heads": model.shape.kv_heads, "head_size": model.shape.head_size}
        compared += "heads" in pairs and "length" in pairs
        wrong += [(model.model_type, key, ours, record[key]) for key, ours in pairs.items() if ours != record[key]]
    print(f"{len(records)} families; heads and length both certain for {compared}")
    assert compared >= 80
    assert not wrong
