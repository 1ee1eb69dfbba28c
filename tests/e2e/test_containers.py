"""vguard as a container's first process."""

import os
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.deploy.image import Image
from tests.deploy.listeners import Receiver
from tests.deploy.sandbox import NO_HOME, STRANGER, init_of, inner_pid, inside, sandbox, standin_processes
from tests.standin.endings import GPU_OOM
from tests.support import free_port, is_running, wait_for
from tests.support.guard import VGUARD, Running


def zombies(init):
    return [child for child in init.children(recursive=True) if not is_running(child)]


def test_as_pid_1_it_recovers_reaps_and_stops(guard, standin, tmp_path):
    standin.script({"daemon": True})
    running = guard.serve("-tp", 2, wrap=sandbox(tmp_path))
    running.wait_until_serving()
    init = init_of(running.pid)
    assert (inner_pid(init.pid), VGUARD in init.cmdline()) == (1, True)

    # What `docker exec` leaves behind becomes PID 1's child, though it is none of vLLM's.
    before = init.children()
    subprocess.run([*inside(init), "sh", "-c", "sleep 600 &"], check=True)
    (orphan,) = [child for child in init.children() if child not in before and b"600" in command_of(child)]

    first = standin_processes(init, standin)
    first[0].kill()
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    assert is_running(orphan), "vguard ended a process that it did not start"
    orphan.kill()
    wait_for(lambda: not any(process.is_running() for process in (*first, orphan)), "the dead to be reaped")
    wait_for(lambda: not zombies(init), "no zombie")

    init.terminate()
    assert running.wait() == 0
    assert "Application shutdown complete" in running.stdout


def command_of(process):
    try:
        return Path(f"/proc/{process.pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_as_pid_1_it_stops_during_a_start(guard, standin, tmp_path):
    standin.script({"hold": True})
    running = guard.serve(wrap=sandbox(tmp_path))
    standin.wait_for_start(1)
    init_of(running.pid).send_signal(signal.SIGINT)
    assert running.wait() == 0


def test_with_nowhere_to_write_it_says_so_and_still_recovers(guard, standin, tmp_path):
    read_only = ["--remount-ro", "/tmp", "--remount-ro", "/dev"]
    running = guard.serve(wrap=sandbox(tmp_path, *read_only), env=NO_HOME)
    running.wait_until_serving()
    init = init_of(running.pid)
    assert init.uids().real == STRANGER
    standin_processes(init, standin)[1].kill()
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    init.terminate()
    assert running.wait() == 0
    assert running.said("--state-dir")
    assert "Traceback" not in running.stderr


@pytest.fixture
def docker_run(guard, standin, tmp_path):
    """The image's entrypoint, with the stand-in as the base image."""
    image = Image(tmp_path / "image")
    (standin.bin / "vguard").symlink_to(VGUARD)
    env = guard.environment({**NO_HOME, "PATH": f"{standin.bin}:{os.defpath}"})

    def docker_run(*args):
        port = free_port()
        command = [*sandbox(tmp_path), *image.entrypoint, *args, "--host", "127.0.0.1", "--port", str(port)]
        running = Running(guard, command, env, port)
        running.health = lambda: subprocess.run([*inside(init_of(running.pid)), *image.healthcheck], env=env).returncode
        guard.running.append(running)
        return running

    yield docker_run
    for running in guard.running:
        for init in running.tree()[:1] if running.process.poll() is None else []:
            init.kill()
        running.wait()


@pytest.mark.parametrize(
    ("version", "args", "program"),
    [
        ("0.8.5.post1", ["--model", "some/model"], "vllm.entrypoints.openai.api_server"),
        ("0.11.0", ["--seed", "1", "--model=some/model"], "vllm.entrypoints.openai.api_server"),
        ("0.10.2", ["some/model"], "serve"),
        ("0.11.1", ["--model", "some/model"], "serve"),
        ("0.35.0", ["some/model", "--chat-template", "{{ a b }} $HOME *"], "serve"),
    ],
)
def test_the_entrypoint_gives_the_base_images_arguments_to_a_program_that_takes_them(
    docker_run, standin, version, args, program
):
    standin.install(version)
    running = docker_run(*args)
    running.wait_until_serving()
    init = init_of(running.pid)
    assert str(standin.bin / "vguard") in init.cmdline()
    command = standin_processes(init, standin)[0].cmdline()
    given = [word for word in command[command.index(program) + 1 :] if not word.startswith("--shutdown-timeout=")]
    assert given == [*args, "--host", "127.0.0.1", "--port", str(running.port)]


def test_the_healthcheck_follows_vllm_for_any_user_with_a_read_only_root_and_no_home(docker_run, standin):
    standin.script({"hold": True})
    running = docker_run("--model", "some/model")
    standin.wait_for_start(1)
    assert running.health() == 1
    standin.release()
    running.wait_until(lambda: running.health() == 0, "the container to be healthy")


def test_probes_metrics_and_the_webhook_through_a_recovery(guard, standin):
    standin.script({}, {"hold": True})
    address = f"127.0.0.1:{free_port()}"
    with Receiver() as receiver, httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as admin:
        # Kubernetes adds such variables for a Service named vguard.
        links = {"VGUARD_PORT": "tcp://127.0.0.1:1", "VGUARD_SERVICE_HOST": "127.0.0.1"}
        running = guard.serve(env={"VGUARD_ADMIN": address, "VGUARD_WEBHOOK": receiver.url, **links})

        def probes():
            return admin.get("/livez").status_code, admin.get("/readyz").status_code

        running.wait_until_serving()
        running.wait_until(lambda: probes() == (200, 200), "readiness")
        standin.crash(GPU_OOM)
        standin.wait_for_start(2)
        assert probes() == (200, 503)
        assert admin.get("/status").json()["last_incident"]["cause"] == "gpu_oom"
        running.wait_until(lambda: metric(admin, "vguard_outage_seconds_total") > 0, "the running outage to count")
        during = metric(admin, "vguard_outage_seconds_total")

        standin.release()
        running.wait_until(lambda: probes() == (200, 200), "readiness")
        assert running.complete().status_code == 200
        assert metric(admin, 'vguard_restarts_total{cause="gpu_oom"}') == metric(admin, "vguard_degraded") == 1
        assert metric(admin, "vguard_outage_seconds_total") >= during
        running.wait_until(lambda: receiver.events == ["incident", "recovery"], "the webhook's two posts")
        assert "gpu_oom" in receiver.bodies[0]["text"]
        assert receiver.bodies[0]["incident"]["changes"]
        assert receiver.bodies[1]["incident"]["outage_seconds"] > 0


def metric(admin, series):
    (line,) = [line for line in admin.get("/metrics").text.splitlines() if line.startswith(series + " ")]
    return float(line.split()[-1])


def test_neither_a_stalled_webhook_nor_a_taken_admin_port_holds_up_a_restart(guard, standin):
    with Receiver("stall") as receiver:
        running = guard.serve(options=["--webhook", receiver.url, "--admin", receiver.url.removeprefix("http://")])
        running.wait_until_serving()
        assert running.said("--admin cannot listen")
        standin.crash(GPU_OOM)
        running.wait_until_serving(2)
        running.wait_until(lambda: receiver.posts, "the webhook's post")
        assert not running.said("not delivered")
        assert running.complete().status_code == 200


@pytest.mark.parametrize(
    ("args", "status", "reason"),
    [
        ([], 75, "gpu_oom: "),
        (["--no-enable-chunked-prefill", "--max-num-batched-tokens=512", "--max-model-len=1024"], 78, "batched-tokens"),
    ],
    ids=["give-up", "refusal"],
)
def test_why_it_ended_reaches_the_termination_log(guard, standin, tmp_path, args, status, reason):
    standin.script({"fail": GPU_OOM})
    log = tmp_path / "termination-log"
    log.touch()
    with Receiver() as receiver:
        wrap = sandbox(tmp_path, "--bind", log, "/dev/termination-log")
        running = guard.serve(*args, options=["--max-restarts", 0, "--webhook", receiver.url], wrap=wrap)
        assert running.wait() == status
    assert reason in log.read_text()
    if status == 75:
        assert receiver.events[-1] == "give_up"
