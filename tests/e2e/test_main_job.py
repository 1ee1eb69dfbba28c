"""A launch is checked, a death is named, and the server comes back."""

import json
import os
import signal
import socket

import pytest

from tests.deploy.listeners import NotifySocket, Receiver
from tests.standin.endings import ENGINE_BUG, GPU_OOM, RAY_TIMEOUT
from tests.support import free_port, wait_for

NO_CHUNKS = ["--no-enable-chunked-prefill", "--max-num-batched-tokens", "512", "--max-model-len", "1024"]
RAY = ["--distributed-executor-backend", "ray", "-tp", "2"]
NO_CLUSTER = ["--skip-check", "ray-cluster"]


def test_a_healthy_launch_gets_its_words_and_environment_untouched(guard, standin):
    words = ["--max_model_len=32K", "--some-plugin-flag", "two words", "--", "é"]
    env = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None, "ODD": "a=b\n"}
    running = guard.serve(*words, env=env, options=["--drain-timeout", "0"])
    running.wait_until_serving()
    [start] = standin.starts
    assert start["argv"] == ["some/model", "--host", "127.0.0.1", "--port", str(running.port), *words]
    assert not running.said("change")
    assert start["env"] == guard.environment(env)
    assert running.complete().status_code == 200
    assert running.stop() == 0


def test_out_of_memory_is_met_with_lower_settings_until_the_server_is_stable(guard, standin):
    standin.script({"when": "float(arg('--gpu-memory-utilization')) > 0.87", "crash": {**GPU_OOM, "after_health": 1}})
    running = guard.serve("--gpu-memory-utilization", "0.95", "--max-num-seqs", "256")

    def in_force():
        words = standin.starts[-1]["argv"] if standin.starts else []
        return [float(word.split("=")[1]) for word in words if word.startswith("--gpu-memory-utilization=")]

    running.wait_until(lambda: in_force() and in_force()[-1] <= 0.87, "a start that fits")
    status = running.wait_until(lambda: (found := running.status())["state"] == "serving" and found, "serving")
    assert running.complete().status_code == 200
    assert status["restarts"] == len(standin.starts) - 1 >= 1
    assert status["last_incident"]["cause"] == "gpu_oom"
    utilization = status["degraded"]["--gpu-memory-utilization"]
    assert (utilization["from"], utilization["to"]) == (0.95, in_force()[-1])
    assert running.said("change --gpu-memory-utilization: 0.95 -> ")
    assert running.said("change --max-num-seqs: 256 -> ")
    assert " serve some/model " in json.loads(guard.run("incidents", "--json", "last").stdout)["command"]


def test_a_server_that_always_dies_ends_with_75_after_the_budget(guard, standin):
    standin.script({"crash": {**ENGINE_BUG, "after_health": 1}})
    running = guard.serve(options=["--max-restarts", "2"])
    assert running.wait() == 75
    assert len(standin.starts) == 3
    assert standin.living() == []
    assert running.said("cause: engine_bug")
    assert running.said("KeyError: 'cmpl-7'")
    status = running.status()
    assert (status["state"], status["restarts"]) == ("failed", 2)


def test_an_unknown_flag_gets_one_start_and_78(guard, standin):
    running = guard.serve("--bogus-flag")
    assert running.wait() == 78
    assert len(standin.starts) == 1
    assert running.said("cause: invalid_args")


def test_degrade_off_restarts_unchanged(guard, standin):
    standin.script({"crash": GPU_OOM}, {})
    running = guard.serve(options=["--degrade", "off"])
    running.wait_until_serving()
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    assert standin.starts[1]["argv"] == standin.starts[0]["argv"]


def test_a_killed_engine_is_a_silent_death(guard, standin):
    running = guard.serve("--max-num-seqs", "64")
    running.wait_until_serving()
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    running.wait_until_serving(2)
    assert running.said("cause: silent_death")
    assert running.said("change --max-num-seqs: 64 -> 32")


def test_a_dead_engine_behind_a_living_server_is_found_by_health(guard, standin):
    running = guard.serve()
    running.wait_until_serving()
    standin.crash({**GPU_OOM, "ends": "never"})
    running.wait_until_serving(2)
    assert running.said("reports a dead engine")
    assert running.said("cause: gpu_oom")
    assert standin.starts[0]["pid"] not in [process.pid for process in standin.living()]


def test_a_fatal_line_alone_kills_nothing(guard, standin):
    standin.script({"plugin": "chatter", "lines": GPU_OOM["log"]})
    running = guard.serve()
    running.wait_until_serving()
    running.client.get("/say")
    probes = running.stdout.count("GET /health ")
    running.wait_until(lambda: running.stdout.count("GET /health ") >= probes + 3, "three more probes")
    assert len(standin.starts) == 1
    assert not running.said("cause:")


def test_batches_too_small_without_chunking_are_refused_before_any_start(guard, standin):
    running = guard.serve(*NO_CHUNKS)
    assert running.wait() == 78
    assert standin.starts == []
    assert "--max-num-batched-tokens" in running.said("error [batched-tokens]")[0]
    assert running.said("--skip-check batched-tokens")
    assert running.status()["state"] == "failed"


def test_a_refusal_reaches_the_webhook_and_systemd(guard):
    with Receiver() as hook, NotifySocket(f"@vguard-test/{os.urandom(8).hex()}") as systemd:
        running = guard.serve(*NO_CHUNKS, options=["--webhook", hook.url], env={"NOTIFY_SOCKET": systemd.address})
        assert running.wait() == 78
        assert hook.events == ["give_up"]
        assert "batched-tokens" in hook.bodies[0]["text"]
        assert "batched-tokens" in systemd.values("STATUS")[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [([], NO_CHUNKS[1:]), (["--skip-check", "batched-tokens"], NO_CHUNKS), (["--mode", "observe"], NO_CHUNKS)],
)
def test_those_batches_start_with_chunking_or_when_overridden(guard, options, words):
    guard.serve(*words, options=options).wait_until_serving()


def test_ray_on_an_old_release_gets_long_timeouts(guard, standin):
    standin.install("0.9.0")
    standin.add_package("ray", "2.46.0")
    running = guard.serve(*RAY, options=NO_CLUSTER)
    running.wait_until_serving()
    env = standin.starts[0]["env"]
    assert int(env["RAY_CGRAPH_get_timeout"]) >= 300
    assert int(env["RAY_CGRAPH_submit_timeout"]) >= 300
    assert running.said("change RAY_CGRAPH_get_timeout")


def test_a_command_whose_arguments_are_hidden_gets_only_variables(guard, standin):
    standin.script({"crash": RAY_TIMEOUT}, {})
    script = f"{standin.executable} serve m --port {free_port()}; exit $?"
    running = guard.start("--vllm-version", "0.9.0", "run", "--", "bash", "-c", script)
    running.wait_until_serving()
    assert running.said("cannot be seen")
    standin.crash(RAY_TIMEOUT)
    running.wait_until_serving(2)
    first, second = standin.starts
    assert second["argv"] == first["argv"]
    assert int(second["env"]["RAY_CGRAPH_get_timeout"]) >= 300
    assert running.stop() == 0
    assert standin.living() == []


def test_run_reads_the_module_form(guard, standin):
    port = free_port()
    module = ["-m", "vllm.entrypoints.openai.api_server", "--model", "m", "--host", "127.0.0.1", "--port", port]
    running = guard.start("run", "--", standin.python, *module, port=port)
    running.wait_until_serving()
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    assert any(word.startswith("--gpu-memory-utilization=") for word in standin.starts[1]["argv"])


def test_a_port_in_use_is_waited_for(guard, standin):
    with socket.create_server(("127.0.0.1", port := free_port())):
        running = guard.serve(port=port)
        running.wait_for_line(f"waiting for port {port}")
        assert standin.starts == []
    running.wait_until_serving()


def test_observe_tells_the_remedy_and_touches_nothing(guard, standin):
    running = guard.serve(options=["--mode", "observe"])
    running.wait_until_serving()
    standin.crash({**GPU_OOM, "ends": "never"})
    running.wait_for_line("observe: would change --gpu-memory-utilization")
    wait_for(lambda: running.status()["state"] == "failed", "the status to show it")
    assert running.client.get("/health").status_code == 503
    assert [guard.run(order).returncode for order in ("restart", "reset")] == [2, 2]
    standin.crash({"ends": "exit 0"})
    assert running.wait() == 75
    [start] = standin.starts
    assert [process.pid for process in standin.living()] == start["children"]


def test_mode_off_becomes_vllm(guard, standin):
    running = guard.serve(*NO_CHUNKS, options=["--mode", "off"])
    assert standin.wait_for_start(1)["pid"] == running.pid
    assert running.lines == []


@pytest.mark.parametrize("words", [["bench", "serve", "--help", "--"], ["serve", "m", "--help"], ["chat"]])
def test_other_subcommands_and_help_go_to_vllm(guard, words):
    assert json.loads(guard.run(*words).stdout)["standin"] == words


def test_version_ends_with_that_of_vllm_without_running_it(guard, standin):
    standin.install("0.8.5.post1")
    standin.executable.write_text(f"#!{standin.python}\nraise SystemExit('ran')\n")
    first, last = guard.run("--version").stdout.splitlines()
    assert first.startswith("vguard 0.")
    assert last == "0.8.5.post1"


def test_a_missing_vllm_is_127(guard, standin, tmp_path):
    for words in (["--vllm", tmp_path / "none", "serve", "m"], ["run", "--", tmp_path / "none"]):
        result = guard.run(*words)
        assert result.returncode == 127
        assert result.stderr.startswith("vguard: ")
    standin.executable.write_text("#!/no/such/python\n")
    running = guard.serve()
    assert running.wait() == 127
    assert running.said("#! line")


@pytest.mark.parametrize("words", [[], ["--no-such-option"], ["--max-restarts", "many", "serve"], ["run"]])
def test_bad_usage_is_2_with_a_message(guard, words):
    result = guard.run(*words)
    assert result.returncode == 2
    assert result.stderr.startswith("vguard: ")
    assert "Traceback" not in result.stderr


def test_the_debug_level_shows_probes_and_decisions(guard):
    running = guard.serve("--api-key", "hunter2hunter2", options=["--log-level", "debug", "--hang-timeout", "2"])
    for text in ("BeganServing while starting: ForwardRequests", "debug: /metrics:", "one-token request: served"):
        running.wait_for_line(text)
    assert (running.stop(), running.said("hunter2")) == (0, [])


def test_the_warning_level_leaves_out_progress_but_no_failure(guard, standin):
    running = guard.serve(options=["--log-level", "warning"])
    running.wait_until(lambda: guard.run("status").returncode == 0, "a status that says serving")
    assert running.said("serving") == running.said("starting") == []
    standin.crash(GPU_OOM)
    running.wait_for_line(", degraded")
    assert running.said("cause: gpu_oom") and running.said("change --")
