"""Launches, hosts and models for the tests of preflight."""

import json
import shlex
from dataclasses import replace

from vguard.checkpoint.config import describe
from vguard.core.facts import Facts, Weights
from vguard.core.gpu import Gpu
from vguard.core.version import parse_version
from vguard.launch.read import read_serve
from vguard.preflight.run import RULES, run_rules

MIB, GIB = 2**20, 2**30

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
VISION = {"architectures": ["InternVLChatModel"], "llm_config": LLAMA_8B, "vision_config": {"num_attention_heads": 3}}


def launch(args="", version="0.35.0", env=None, model="m"):
    return read_serve("vllm", [str(model), *shlex.split(args)], env or {}, parse_version(version or ""))


def gpus(count=1, gib=80, **values):
    """The fields of `Facts` for idle GPUs, all of which the launch uses."""
    idle = {"total": int(gib * GIB), "used": 0, "free": int(gib * GIB), "capability": (9, 0), **values}
    cards = tuple(Gpu(index, f"GPU-{index}", "Test GPU", **idle) for index in range(count))
    return {"gpus": cards, "used_gpus": cards}


def facts_for(subject, config=None, weights_gib=None, **facts):
    model = describe(subject, config) if config else None
    if weights_gib:
        model = replace(model, weights=Weights(int(weights_gib * GIB), int(weights_gib * GIB * 0.9)))
    return Facts(**{"model": model, **facts})


def checked(subject, facts):
    """All findings, each held to what its rule declares."""
    findings = run_rules(subject, facts)
    declared = {rule.id: rule.when for rule in RULES}
    for finding in findings:
        assert "failed to run" not in finding.message
        assert finding.severity in declared[finding.rule] or finding.severity == "warning", finding
        assert finding.remedy or finding.severity == "note"
    return findings


def found(rule, args="", version="0.35.0", env=None, **facts):
    subject = launch(args, version, env)
    return [finding for finding in checked(subject, facts_for(subject, **facts)) if finding.rule == rule]


def severity(rule, args="", version="0.35.0", env=None, **facts):
    """The gravest severity that the rule gives, or None."""
    return next((finding.severity for finding in found(rule, args, version, env, **facts)), None)


def write_model(folder, config=LLAMA_8B, files=None, dtype="BF16"):
    """A model's folder. `files` are sparse safetensors files, by name and size."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name, size in (files or {}).items():
        header = json.dumps({"__metadata__": {}, "w": {"dtype": dtype, "data_offsets": [0, size]}}).encode()
        with open(folder / name, "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(size)
    return folder
