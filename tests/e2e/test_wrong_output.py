"""Servers that are alive but wrong, each beside a healthy one that looks like it."""

import json
import os
import signal

import pytest

from tests.standin.wrong import become

OFTEN = ("--canary", "0.2")
QUICK = ("--hang-timeout", "2")  # /metrics is read every 0.4 s
PREFILLS = {"prompt_tokens_total": 900, "generation_tokens_total": 3, "time_to_first_token_seconds_count": 3}
FINISHES = {**PREFILLS, "request_success_total": 3}


def serve(guard, standin, *args, options=OFTEN, env=None, **state):
    standin.script({"plugin": "wrong", "state": state}, {"plugin": "wrong"})
    running = guard.serve(*args, options=options, env=env or {})
    running.wait_until_serving()
    return running


def canaries(running, standin, more):
    wanted = len(standin.records("canaries.jsonl")) + more
    running.wait_until(lambda: len(standin.records("canaries.jsonl")) >= wanted, "canaries")


def scrapes(running, more):
    wanted = running.stdout.count("GET /metrics") + more
    running.wait_until(lambda: running.stdout.count("GET /metrics") >= wanted, "readings of /metrics")


def is_left_alone(running, standin):
    return len(standin.starts) == 1 and not running.said("cause:")


def test_corrupt_output_is_restarted_and_a_repeat_turns_off_a_suspect(guard, standin):
    running = serve(guard, standin)
    for start, how in enumerate(("nan", "nan in decoding"), 1):
        canaries(running, standin, 2)
        become(standin.home, canary=how)
        running.wait_for_line("cause: corrupt_output", start)
        running.wait_until_serving(start + 1)
    assert standin.starts[1]["argv"] == standin.starts[0]["argv"]
    assert "--no-enable-prefix-caching" in standin.starts[2]["argv"]
    assert " 5!!!!!!!" in guard.run("incidents", "--json").stdout


def test_an_embedding_that_turns_to_nan(guard, standin):
    running = serve(guard, standin, embeds=[0.6, 0.8])
    canaries(running, standin, 2)
    become(standin.home, embeds=[0.6, None])
    assert "not finite" in running.wait_for_line("cause: corrupt_output")


def test_a_weight_update_only_warns(guard, standin):
    running = serve(guard, standin, options=(*OFTEN, "--hang-timeout", "0"))
    canaries(running, standin, 2)
    become(standin.home, canary="other")
    running.wait_for_line("warning: changed_output")
    assert is_left_alone(running, standin)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("call", "outcome"), [("/wake_up", "warning"), ("/collective_rpc", "warning"), ("/reset_prefix_cache", "cause")]
)
def test_flaws_only_warn_after_a_call_between_two_canaries_that_may_change_the_weights(guard, standin, call, outcome):
    options = ("--canary", "1h", "--hang-timeout", "5", "--log-level", "debug")
    running = serve(guard, standin, options=options, env={"VLLM_SERVER_DEV_MODE": "1"})
    running.wait_for_line("canary: served")
    running.client.post(call)
    running.wait_until(lambda: f"POST {call}" in running.stdout, "its line in the log")
    become(standin.home, canary="nan", gauges={"corrupted_requests_total": 1})
    running.wait_until(lambda: running.said(": corrupt_output"), "a verdict")
    assert running.said(f"{outcome}: corrupt_output")


def test_a_model_that_is_broken_from_its_first_answer_only_warns(guard, standin):
    running = serve(guard, standin, canary="nan")
    running.wait_for_line("warning: corrupt_output")
    canaries(running, standin, 4)
    assert [warning["kind"] for warning in running.status()["warnings"]] == ["corrupt_output"]
    assert is_left_alone(running, standin)


@pytest.mark.lengthy
def test_vllms_count_of_corrupted_requests_warns_and_brings_the_canary_forward(guard, standin):
    running = serve(guard, standin, options=("--canary", "1h", "--hang-timeout", "5"))
    running.wait_until(lambda: 'POST /v1/completions HTTP/1.1" 200' in running.stdout, "the first canary")
    become(standin.home, gauges={"corrupted_requests_total": 1})
    running.wait_for_line("warning: corrupted_requests")
    running.wait_until(lambda: len(standin.records("canaries.jsonl")) == 2, "a second canary")
    scrapes(running, 2)
    assert is_left_alone(running, standin)
    become(standin.home, canary="nan", gauges={"corrupted_requests_total": 9})
    running.wait_for_line("cause: corrupt_output")


@pytest.mark.lengthy
def test_acceptance_that_collapses_warns_and_one_that_another_workload_lowers_does_not(guard, standin):
    def accepting(tokens):
        return {"spec_decode_num_draft_tokens_total": 1000, "spec_decode_num_accepted_tokens_total": tokens}

    running = serve(guard, standin, options=("--canary", "1h", *QUICK), rates=accepting(700))
    scrapes(running, 8)
    become(standin.home, rates=accepting(200))
    scrapes(running, 8)
    assert not running.said("low_acceptance")
    become(standin.home, rates=accepting(0))
    running.wait_for_line("warning: low_acceptance")
    running.wait_until(lambda: len(standin.records("canaries.jsonl")) == 2, "a second canary")
    assert is_left_alone(running, standin)


@pytest.mark.lengthy
@pytest.mark.parametrize("canary", ["30s", "0"])
def test_a_decode_stall_is_a_hang(guard, standin, canary):
    running = serve(guard, standin, options=("--canary", canary, *QUICK))
    become(standin.home, canary="stalls", rates=PREFILLS, gauges={"num_requests_running": 9})
    assert "decoded nothing" in running.wait_for_line("cause: hang")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "state",
    [{}, {"embeds": [0.6, 0.8]}, {"canary": "waits", "gauges": {"num_requests_waiting": 900}}],
    ids=["one token each", "embeddings", "a full queue"],
)
def test_a_server_that_only_prefills_is_left_alone(guard, standin, state):
    running = serve(guard, standin, options=QUICK, rates=FINISHES, **state)
    scrapes(running, 16)
    assert len(standin.records("canaries.jsonl")) > 1, "vguard has asked whether it decodes"
    assert is_left_alone(running, standin)


@pytest.mark.lengthy
def test_the_canary_takes_the_place_of_the_idle_probe_and_is_no_clients_request(guard, standin):
    running = serve(guard, standin, options=(*OFTEN, "--shield", "--hang-timeout", "10"))
    scrapes(running, 5)
    assert standin.requests == []
    standin.crash({"ends": "SIGKILL"})
    running.wait_until_serving(2)
    assert not any(running.status()["shield"].values())


@pytest.mark.parametrize("shown_by", ["metric", "route", "health_generate"])
def test_a_sleeping_engine_gets_no_canary(guard, standin, shown_by):
    standin.script({"plugin": "hangs", "sleeps": shown_by})
    running = guard.serve("--enable-sleep-mode", options=(*OFTEN, "--log-level", "debug"))
    running.wait_for_line("canary: asleep", 3)
    assert is_left_alone(running, standin)


def test_the_incident_of_a_hang_holds_the_stacks_that_vllms_watchdog_dumped(guard, standin, tmp_path):
    running = serve(guard, standin, "--watchdog-config", json.dumps({"dump_dir": str(tmp_path)}), options=QUICK)
    dump = "\n>>> Call stack dump #1 at Tue Jun  3 09:15:41 2025 due to feed timeout\n\n--- (Main)thread 7 ---\n"
    engine = standin.starts[0]["children"][0]
    name = f"VLLM_STACK_DUMP_for_engine_0_{engine}.log"
    (tmp_path / name).write_text(f'{dump}  File "core.py", line 1, in wait_for_a_peer\n')
    os.kill(engine, signal.SIGSTOP)
    running.wait_until_serving(2)
    assert "in wait_for_a_peer" in guard.run("incidents", "--json").stdout
