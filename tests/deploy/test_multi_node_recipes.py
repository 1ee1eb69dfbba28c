"""The recipes for several nodes: checked by their tools, and read as vguard will read them."""

import json
import re
import shlex
import sys

import pytest
import yaml

from tests.deploy.tools import succeed, tool
from tests.support import ROOT
from vguard.cluster.ray_cluster import find_target, gpus_needed
from vguard.launch.read import read_serve
from vguard.policy.ranks import find_rendezvous
from vguard.releases.known import NEWEST

CONFIGS = ROOT / "configs"


def variables(path):
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


def assert_one_launch(ranks):
    launches = [read_serve("vllm", words, {}, NEWEST) for words in ranks]
    assert [launch.remarks for launch in launches] == [(), ()]
    assert [find_rendezvous(launch).leads for launch in launches] == [True, False]
    assert {**launches[0].options, "--node-rank": 1, "--headless": True} == launches[1].options
    assert launches[0].get("--master-addr") == "first"


@pytest.mark.parametrize("name", ["ray-head.service", "ray-worker.service"])
def test_systemd_has_nothing_to_say_about_the_units(name, tmp_path):
    text = (CONFIGS / "ray" / name).read_text()
    (tmp_path / name).write_text(text.replace("/opt/vllm/bin/ray", sys.executable))
    assert succeed(tool("systemd-analyze"), "verify", "--man=no", "--recursive-errors=no", tmp_path / name) == ""
    assert set(re.findall(r"\$\{(\w+)}", text)) <= set(variables(CONFIGS / "ray/ray-node.conf"))


def test_the_server_on_ray_joins_the_head_of_the_units():
    env, node = variables(CONFIGS / "ray/example.env"), variables(CONFIGS / "ray/ray-node.conf")
    launch = read_serve("vllm", shlex.split(env["SERVE_ARGS"]), env, NEWEST)
    assert (launch.remarks, gpus_needed(launch)) == ((), 16)
    assert find_target(launch).address == f"{node.pop('HEAD_IP')}:6379"
    assert node.items() <= env.items()


def test_the_pods_of_the_set_are_valid_and_form_one_launch(tmp_path):
    group, service = yaml.safe_load_all((CONFIGS / "kubernetes/leaderworkerset.yaml").read_text())
    templates = [group["spec"]["leaderWorkerTemplate"][f"{role}Template"] for role in ("leader", "worker")]
    pods = [{"apiVersion": "v1", "kind": "Pod", **template} for template in templates]
    selected = [service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for pod in pods]
    assert selected == [True, False]

    ranks = []
    for index, pod in enumerate(pods):
        pod["metadata"]["name"] = f"llm-{index}"
        given = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "first"}
        text = " ".join(pod["spec"]["containers"][0]["args"])
        ranks.append(re.sub(r"\$\((\w+)\)", r"{\1}", text).format(**given).split())
    assert_one_launch(ranks)

    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all([*pods, service]))
    output = succeed(tool("kubernetes-validate"), "--strict", tmp_path / "pods.yaml")
    assert [line.split()[0] for line in output.splitlines()] == ["INFO"] * 3, output


def test_the_slurm_job_gives_every_node_the_same_words(tmp_path):
    programs = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; for n in 0 1; do SLURM_NODEID=$n "$@"; done',
        "vguard": f'exec {shlex.quote(sys.executable)} -c "import json, sys; print(json.dumps(sys.argv[1:]))" "$@"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    words = ["my model", "-tp", "16", "--override-generation-config", '{"stop": "$(date) *"}']
    output = succeed("bash", CONFIGS / "slurm/vguard.sbatch", *words, env={**env, "SLURM_JOB_NODELIST": "n[1-2]"})

    commands = [json.loads(line) for line in output.splitlines()]
    assert [command[:8] for command in commands] == [["--name", f"job7-rank{n}", "serve", *words] for n in (0, 1)]
    assert_one_launch([command[3:] for command in commands])
