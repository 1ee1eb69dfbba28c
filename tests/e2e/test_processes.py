"""vguard ends all that it started, and nothing else."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import trustme

from tests.standin.endings import ENGINE_BUG
from tests.support import free_port, is_running, wait_for


def keeper_of(standin):
    return psutil.Process(standin.starts[-1]["pid"]).parent()


def left_in_shm(start):
    return [path for path in start["shm_files"] if os.path.exists(path)]


@pytest.mark.parametrize("victim", ["server", "engine", "worker"])
def test_nothing_of_a_start_is_left_when_the_next_begins(guard, standin, victim):
    standin.script({"daemon": True}, {"hold": True})
    running = guard.serve("-tp", "2")
    running.wait_until_serving()
    [first] = standin.starts
    assert len(left_in_shm(first)) == 2
    old = [*standin.living(), keeper_of(standin)]
    assert len(old) == 6
    pid = {"server": first["pid"], "engine": first["children"][0], "worker": first["children"][1]}[victim]
    os.kill(pid, signal.SIGKILL)
    standin.wait_for_start(2)
    assert not any(process.is_running() for process in old)
    assert left_in_shm(first) == []
    standin.release()
    running.wait_until_serving(2)
    assert running.complete().status_code == 200


def test_a_bystander_and_its_shm_file_are_spared(guard, standin, tmp_path):
    # The shell's background job becomes vguard's child through the exec, though vguard did not start it.
    wrap = ["bash", "-c", f'sleep 600 & echo $! >{tmp_path}/sidecar; exec "$@"', "bash"]
    running = guard.serve("-tp", "2", wrap=wrap)
    running.wait_until_serving()
    sidecar = psutil.Process(int((tmp_path / "sidecar").read_text()))
    theirs = Path(f"/dev/shm/psm_{os.urandom(6).hex()}")
    shared = standin.starts[0]["shm_files"][0]
    try:
        theirs.touch()
        with open(shared, "r+b") as file, mmap.mmap(file.fileno(), 0):
            standin.crash(ENGINE_BUG)
            running.wait_until_serving(2)
            assert left_in_shm(standin.starts[0]) == [shared]
        assert running.stop() == 0
        assert is_running(sidecar)
        assert theirs.exists()
    finally:
        sidecar.kill()
        theirs.unlink()


def test_sigterm_during_a_stream_ends_the_tree_without_sigkill(guard, standin):
    standin.script({"daemon": True})
    running = guard.serve("-tp", "2")
    running.wait_until_serving()
    with running.client.stream("POST", "/v1/completions", json={"stream": True, "max_tokens": 10**6}) as answer:
        chunks = answer.iter_raw()
        next(chunks)
        assert running.stop() == 0
    assert not running.said("killing it")
    assert not running.said("cause:")
    assert standin.living() == []
    assert left_in_shm(standin.starts[0]) == []
    assert running.status()["state"] == "stopped"


def test_a_tree_that_ignores_the_stop_is_killed_at_the_timeout(guard, standin):
    standin.script({"ignore_term": True})
    running = guard.serve(options=["--stop-timeout", "1"])
    running.wait_until_serving()
    assert running.stop() == 0
    assert running.said("did not stop within 1 s")
    assert standin.living() == []


def test_a_second_signal_skips_the_wait(guard, standin):
    standin.script({"ignore_term": True})
    running = guard.serve(options=["--stop-timeout", "1h"])
    running.wait_until_serving()
    running.process.terminate()
    running.wait_for_line("stopping on SIGTERM")
    running.process.send_signal(signal.SIGINT)
    assert running.wait() == 0
    assert standin.living() == []


def test_the_same_signal_again_skips_the_wait_too(guard, standin):
    standin.script({"ignore_term": True})
    running = guard.serve(options=["--stop-timeout", "1h"])
    running.wait_until_serving()
    running.wait_until(lambda: running.process.terminate() or running.said("a second stop signal"), "the kill")
    assert running.wait() == 0


def test_a_stop_during_the_start(guard, standin):
    standin.script({"hold": True})
    running = guard.serve()
    standin.wait_for_start(1)
    assert running.stop() == 0
    assert standin.living() == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_sigkill_of_vguard_leaves_nothing(guard, standin, kill):
    standin.script({"daemon": True, "ignore_term": True})
    running = guard.serve("-tp", "2", start_new_session=True)
    running.wait_until_serving()
    tree = running.tree()
    kill(running.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, tree)), "the tree to end")
    assert left_in_shm(standin.starts[0]) == []


def test_vllm_outlives_its_keeper_and_is_still_guarded(guard, standin):
    standin.script({"daemon": True})
    running = guard.serve()
    running.wait_until_serving()
    keeper_of(standin).kill()
    running.wait_for_line("keeper process was killed")
    assert running.complete().status_code == 200
    old = standin.living()
    standin.crash({**ENGINE_BUG, "ends": "exit 3"})
    running.wait_until_serving(2)
    assert running.said("exited with status 3")
    assert not any(process.is_running() for process in old)

    keeper_of(standin).kill()
    running.wait_for_line("keeper process was killed", 2)
    running.process.kill()
    wait_for(lambda: standin.living() == [], "the new keeper to end the tree")


def test_sigusr1_and_an_ignored_sighup_do_nothing(guard, standin):
    running = guard.serve(wrap=["nohup"])
    running.wait_until_serving()
    for pid in (running.pid, keeper_of(standin).pid, standin.starts[0]["pid"]):
        os.kill(pid, signal.SIGHUP)
    for pid in (running.pid, keeper_of(standin).pid):
        os.kill(pid, signal.SIGUSR1)
    assert running.complete().status_code == 200
    assert running.stop() == 0
    assert running.said("stopping on") == ["vguard: stopping on SIGTERM"]
    assert not running.said("keeper")


def test_vllm_starts_with_a_session_of_its_own_default_signals_and_inherited_descriptors(guard, tmp_path):
    reader, writer = os.pipe()
    report = f"grep -E 'SigIgn|SigBlk' /proc/self/status; echo $$ $(cut -d' ' -f6 /proc/$$/stat); cat <&{reader}"
    running = guard.start("--max-restarts", "0", "run", "--", "bash", "-c", report, pass_fds=[reader])
    os.write(writer, b"handed down")
    os.close(writer)
    os.close(reader)
    running.wait()
    blocked, ignored, ids, text = running.stdout.split("\n")
    ours = sum(1 << (number - 1) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGPIPE, signal.SIGUSR1))
    assert int(blocked.split()[1], 16) == int(ignored.split()[1], 16) & ours == 0
    assert len(set(ids.split())) == 1
    assert text == "handed down"


def test_a_socket_file_does_not_block_the_restart(guard, standin):
    running = guard.start("serve", "m", "--uds", "vllm.sock")
    running.wait_until_serving()
    os.kill(standin.starts[0]["pid"], signal.SIGKILL)
    running.wait_until_serving(2)
    assert running.stop() == 0
    assert not (guard.folder / "vllm.sock").exists()


def test_health_is_asked_over_tls_whatever_the_proxy_variables_say(guard, tmp_path):
    trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "tls.pem")
    nowhere = f"http://127.0.0.1:{free_port()}"
    env = {"HTTPS_PROXY": nowhere, "HTTP_PROXY": nowhere, "ALL_PROXY": nowhere, "NO_PROXY": None, "no_proxy": None}
    running = guard.serve("--ssl-certfile", pem, "--ssl-keyfile", pem, env=env)
    running.wait_for_line(f"serving at https://127.0.0.1:{running.port}")


def test_an_answer_from_somebody_else_does_not_count(guard, standin, tmp_path):
    standin.script({"plugin": "never_binds"})
    running = guard.serve()
    wait_for(lambda: (standin.home / "unbound").exists(), "the port to be free")
    (tmp_path / "health").touch()
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(running.port)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as stranger:
        try:
            running.wait_for_line("a process that vguard did not start")
            assert running.status()["state"] == "starting"
            assert running.stop() == 0
            assert httpx.get(f"{running.url}/health", trust_env=False).status_code == 200
        finally:
            stranger.kill()


def test_signals_that_the_parent_left_blocked_still_arrive(guard, standin):
    def block_all():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    running = guard.serve(preexec_fn=block_all)
    running.wait_until_serving()
    standin.crash({**ENGINE_BUG, "ends": "exit 3"})
    running.wait_for_line("exited with status 3")
    running.wait_until_serving(2)
    assert running.stop() == 0
    assert not running.said("killing it")


def test_one_stop_that_arrives_twice_does_not_skip_the_wait(guard, standin):
    standin.script({"ignore_term": True})
    running = guard.serve(options=["--stop-timeout", "1"])
    running.wait_until_serving()
    running.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(running.pid).status() == psutil.STATUS_STOPPED, "vguard to stand still")
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
        running.process.send_signal(number)
    assert running.wait() == 0
    assert not running.said("second stop signal")


def test_a_signal_to_a_keeper_that_is_just_starting_does_not_fail_the_start(guard, standin):
    running = guard.serve()
    children = Path(f"/proc/{running.pid}/task/{running.pid}/children")
    if not children.exists():
        pytest.skip("this kernel does not list a process's children")
    keeper = None
    while keeper is None and running.process.poll() is None:  # without a pause: it is a matter of milliseconds
        for pid in children.read_text().split():
            with contextlib.suppress(OSError):
                if b"KEEPER_PATH" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    keeper = int(pid)
    os.kill(keeper, signal.SIGTERM)
    running.wait_until_serving()
    assert keeper_of(standin).pid == keeper


def test_a_tree_that_was_frozen_with_its_keeper_can_be_stopped(guard, standin):
    running = guard.serve()
    running.wait_until_serving()
    tree = [keeper_of(standin), *standin.living()]
    for process in tree:
        process.suspend()
    assert running.stop() == 0
    assert not any(map(is_running, tree))


def test_a_variable_without_a_name_does_not_prevent_the_start(guard):
    guard.serve(env={"": "x"}).wait_until_serving()


@pytest.mark.parametrize("new_keeper", [False, True])
def test_files_are_removed_when_vguard_is_killed_just_after_vllm(guard, standin, new_keeper):
    running = guard.serve("-tp", "2")
    running.wait_until_serving()
    if new_keeper:
        keeper_of(standin).kill()
        running.wait_for_line("keeper process was killed")
    start = standin.starts[0]
    assert left_in_shm(start)
    psutil.Process(running.pid).suspend()
    for process in standin.living():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: standin.living() == [], "vLLM to end")
    running.process.kill()
    wait_for(lambda: not left_in_shm(start), "the keeper to remove the files")


LATE_FILE = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(0.5)
file = open(sys.argv[1], "w")
print("made", flush=True)
time.sleep(3600)
"""


def test_a_file_that_is_made_during_the_stop_is_removed_too(guard):
    path = Path(f"/dev/shm/psm_{os.urandom(6).hex()}")
    running = guard.start("--stop-timeout", "5", "run", "--", sys.executable, "-c", LATE_FILE, path)
    running.wait_until(lambda: "ready" in running.stdout, "its start")
    try:
        assert running.stop() == 0
        assert "made" in running.stdout
        assert not path.exists()
    finally:
        path.unlink(missing_ok=True)
