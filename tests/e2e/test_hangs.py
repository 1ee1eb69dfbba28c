"""Hangs, through `vguard serve`. `test_no_hangs.py` has the servers that must be left alone."""

import contextlib
import json
import os
import signal
import time

import httpx
import pytest
import trustme

from tests.nvml import GIB
from tests.support import ROOT, free_port
from tests.support.real import load

QUICK = ("--hang-timeout", "1")
ROOMY = ("--hang-timeout", "2")  # where the server must then be seen to work


def incident(running):
    running.wait_until(lambda: json.loads(running.guard.run("status", "--json").stdout)["last_incident"], "an incident")
    return running.guard.run("incidents", "--json").stdout


def test_the_silent_hang_incident(guard, standin, tmp_path):
    cases = map(json.loads, (ROOT / "tests/fixtures/incidents.jsonl").read_text().splitlines())
    case = next(case for case in cases if case["id"] == "silent-hang")
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(case["config"]))
    (model / "model.safetensors").touch()
    standin.install(case["vllm"])
    spins = {"plugin": "hangs", "spins_after": 2, "spins_while": "int(arg('--max-num-batched-tokens')) < 4096"}
    standin.script({"start_log": case["start_log"] + case["log"], **spins})
    running = guard.serve(*case["argv"][1:], model=model, options=ROOMY)
    running.client.headers["Authorization"] = "Bearer example-key"

    running.wait_for_line("cause: hang")
    running.wait_until_serving(2)
    assert running.said("batched-tokens")
    assert standin.starts[1]["argv"][-1] == "--max-num-batched-tokens=4096"
    assert running.complete().status_code == 200
    assert "example-key" not in incident(running) + "".join(running.lines)


def test_a_frozen_engine_leaves_evidence_and_comes_back(guard, standin, nvml):
    nvml.add()
    running = guard.serve(options=ROOMY, env=nvml.env)
    running.wait_until_serving()
    nvml.set(0, used=GIB)
    running.wait_until(lambda: any(gpu["used"] for gpu in running.status()["gpus"]), "a sample of the GPUs")
    engine = standin.starts[0]["children"][0]
    with load(running.url) as flowing:
        running.wait_until(flowing.is_set, "tokens")
        os.kill(engine, signal.SIGSTOP)
        running.wait_for_line("cause: hang")
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    record = incident(running)
    assert f"(pid {engine}): stopped, CPU time" in record
    assert "GPU 0: 0% busy, 1.0 GiB of 80.0 GiB used" in record


@pytest.mark.parametrize("who", ["engine", "server"])
def test_a_stopped_process_is_a_hang_even_without_metrics(guard, standin, who):
    running = guard.serve("--disable-log-stats", options=QUICK)
    running.wait_until_serving()
    start = standin.starts[0]
    os.kill(start["pid"] if who == "server" else start["children"][0], signal.SIGSTOP)
    running.wait_for_line("cause: hang")


@pytest.mark.lengthy
def test_the_stack_of_a_stopped_process_is_read_while_its_timeout_runs(guard, standin, tmp_path):
    py_spy = standin.executable.with_name("py-spy")
    py_spy.write_text(
        f"#!/bin/sh\nprintf 'heading\\nThread 1 (idle)\\n    wait_for_a_peer\\n'\ntouch {tmp_path}/read\n"
    )
    py_spy.chmod(0o755)
    running = guard.serve()
    running.wait_until_serving()
    os.kill(standin.starts[0]["children"][0], signal.SIGSTOP)
    running.wait_until((tmp_path / "read").exists, "py-spy")
    scrapes = running.stdout.count("GET /metrics")
    running.wait_for_line("cause: hang")
    assert running.stdout.count("GET /metrics") > scrapes, "vguard went on watching after that"
    assert "wait_for_a_peer" in incident(running)


def test_without_metrics_idle_gpus_turn_a_warning_into_a_restart(guard, standin, nvml):
    nvml.add(used=GIB, utilization=100)
    standin.script({"plugin": "hangs", "spins_after": 0})
    running = guard.serve("--disable-log-stats", options=QUICK, env=nvml.env)
    running.wait_for_line("a full queue looks like a hang")
    nvml.set(0, utilization=0)
    running.wait_for_line("cause: hang")
    assert running.said("the GPUs are idle")


@pytest.mark.parametrize("step", [{"metrics": "slow"}, {"metrics": "fails"}, {"tokenizer": "/tokenize"}], ids=str)
def test_streams_that_open_and_an_api_server_in_trouble_do_not_hide_a_frozen_engine(guard, standin, step):
    standin.script({"plugin": "hangs", **step}, {})
    running = guard.serve(options=ROOMY)
    running.wait_until_serving()
    running.client.post("/freeze").raise_for_status()
    with contextlib.ExitStack() as streams, contextlib.suppress(httpx.TransportError):

        def open_a_stream():
            body = {"prompt": "Hello", "stream": True}
            streams.enter_context(running.client.stream("POST", "/v1/completions", json=body))
            time.sleep(0.5)  # the pace of the clients
            return running.said("cause: hang")

        running.wait_until(open_a_stream, "a verdict", timeout=40)
    running.wait_for_line("cause: hang")


def test_each_rank_with_a_port_of_its_own_is_waited_for_and_watched(guard, standin):
    standin.script({"plugin": "hangs", "second_port": True}, {})
    port, _ = free_port(), free_port()
    ranks = ("-dp", 2, "--data-parallel-size-local", 2, "--data-parallel-multi-port-external-lb")
    running = guard.serve(*ranks, port=port, options=QUICK)
    running.wait_until(lambda: "GET /health" in running.stdout, "the first rank's answer")
    assert running.status()["state"] == "starting"
    standin.release()
    running.wait_for_line(f"at port {port + 1}, the engine made no progress")


def test_one_data_parallel_engine_of_three(guard, standin):
    standin.script({"plugin": "hangs", "dp": 3}, {})
    running = guard.serve(options=QUICK)
    running.wait_for_line("cause: hang")
    assert running.said("engine 2 made no progress")


def test_the_request_uses_the_launchs_socket_tls_key_and_name(guard, standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    trustme.CA().issue_cert("public.example").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    tls = ("--ssl-certfile", folder / "pem", "--ssl-keyfile", folder / "pem")
    names = ("--served-model-name", "public", "--uds", folder / "s")
    running = guard.serve(*tls, *names, options=QUICK, env={"VLLM_API_KEY": "sesame"})
    body = running.wait_until(lambda: standin.requests, "the request")[0]["body"]
    assert (body["model"], body["max_tokens"]) == ("public", 1)


def test_observe_mode_says_it_and_kills_nothing(guard, standin):
    running = guard.serve(options=(*QUICK, "--mode", "observe"))
    running.wait_until_serving()
    engine = standin.starts[0]["children"][0]
    os.kill(engine, signal.SIGSTOP)
    running.wait_for_line("cause: hang")
    os.kill(engine, signal.SIGCONT)
    assert running.complete().status_code == 200
    assert len(standin.starts) == 1


def test_a_launch_that_cannot_be_asked_says_so(guard):
    running = guard.serve("--grpc", options=QUICK)
    running.wait_for_line("has no start timeout")
    running.wait_for_line("hangs cannot be seen")
    assert "gRPC" in running.wait_until(lambda: running.status()["hangs_unseen"], "the status")


def test_a_start_that_only_logs_is_tried_twice(guard, standin):
    loading = "INFO 06-03 09:15:41 [gpu_model_runner.py:1] Starting to load model some/model..."
    standin.script({"plugin": "hangs", "start": "logs", "start_log": [loading]})
    running = guard.serve(options=("--start-timeout", "1"))
    assert running.wait() == 75
    assert len(running.said("cause: hang")) == 2
    assert running.status()["last_incident"]["phase"] == "startup"
