"""--standby keeps the next start parked just before its workers touch their devices."""

import os
import signal

import psutil
import pytest

from tests.nvml import GIB
from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.support import free_port, is_running, wait_for
from tests.support.next_start import Clients, next_start, priority

STANDBY = ["--standby"]


def parked(running, standin, count=1):
    running.wait_for_line("standby ready", count)
    return standin.starts[-1]


def kill_engine(start):
    os.kill(start["children"][0], signal.SIGKILL)


def on_device(standin, code):
    """Has each worker run this once it is past the hook."""
    text = standin.worker_base.read_text()
    standin.worker_base.write_text(text.replace("        pass\n", f"        {code}\n"))


@pytest.mark.parametrize("options", [STANDBY, [*STANDBY, "--shield"]], ids=["port", "shield"])
def test_the_parked_start_takes_over_with_its_output_and_normal_priority(guard, standin, options):
    devices = standin.home / "devices"
    on_device(standin, f"open({str(devices)!r}, 'a').write('x')")
    standin.script({}, {"start_log": ["the second start"]}, {})
    running = guard.serve("-tp", "2", "--max-num-seqs", "64", options=options)
    second, normal = parked(running, standin), priority(os.getpid())
    first = standin.starts[0]
    assert devices.read_text() == "xx"
    assert "the second start" not in running.stdout
    assert all(priority(pid)[1] == 1000 for pid in (second["pid"], *second["children"]))
    assert os.geteuid() != 0 or priority(second["children"][-1])[0] == 10
    assert priority(first["pid"]) == normal
    wait_for(lambda: next_start(running) == {"kind": "standby", "state": "ready", "reason": ""}, "the status")

    kill_engine(first)
    running.wait_until_serving(2)
    assert running.status()["vllm_pid"] == second["pid"]
    assert running.complete().status_code == 200
    assert "the second start" in running.stdout
    assert [priority(pid) for pid in (second["pid"], *second["children"])] == [normal] * 4
    assert running.said("the standby takes over as it is")

    assert "--max-num-seqs=32" in parked(running, standin, 2)["argv"]
    tree = running.tree()
    assert running.stop() == 0
    assert not any(map(is_running, tree))
    assert not any(os.path.exists(path) for start in standin.starts for path in start["shm_files"])


@pytest.mark.parametrize(("device", "is_early"), [("cpu", True), ("cuda", False)])
def test_late_imports_are_done_ahead_only_where_they_never_met_a_gpu(guard, standin, device, is_early):
    pids = standin.home / "pids"
    (standin.site / "late_module.py").write_text(f"import os\nopen({str(pids)!r}, 'a').write(f'{{os.getpid()}} ')")
    on_device(standin, "import late_module")
    second = parked(guard.serve(options=STANDBY, env={"STANDIN_DEVICE": device}), standin)
    assert (str(second["children"][0]) in pids.read_text().split()) == is_early


@pytest.mark.lengthy
def test_the_module_form_on_a_socket_file_is_parked_too(guard, standin, tmp_path):
    words = ["-m", "vllm.entrypoints.openai.api_server", "--model", "m", "--uds", f"v{free_port()}.sock"]
    running = guard.start(*STANDBY, "run", "--", standin.python, *words, env={"VLLM_PLUGINS": "other"})
    second = parked(running, standin)
    assert running.said("VLLM_PLUGINS: other -> other,vguard")
    kill_engine(standin.starts[0])
    running.wait_until_serving(2)
    assert running.status()["vllm_pid"] == second["pid"]


@pytest.mark.parametrize("spoiler", ["memory", "upgrade", "model"])
def test_a_standby_that_no_longer_fits_gives_way_to_a_cold_start(guard, standin, tmp_path, spoiler):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    running = guard.serve(options=[*STANDBY, "--skip-check", "all"], model=tmp_path / "model")
    second = psutil.Process(parked(running, standin)["pid"])
    if spoiler == "upgrade":
        standin.install("0.36.0")
    if spoiler == "model":
        (tmp_path / "model/config.json").write_text("{ }")
    standin.crash(GPU_OOM if spoiler == "memory" else ENGINE_BUG, standin.starts[0])
    running.wait_until_serving(2)
    assert running.status()["vllm_pid"] == standin.starts[2]["pid"]
    assert running.said("starts cold" if spoiler == "memory" else "have changed since it began")
    wait_for(lambda: not is_running(second), "the old standby to go")


def test_a_start_that_fails_after_its_release_is_tried_cold_for_free(guard, standin):
    standin.script({}, {"fail": ENGINE_BUG}, {})
    running = guard.serve(options=[*STANDBY, "--max-restarts", "1"])
    parked(running, standin)
    kill_engine(standin.starts[0])
    running.wait_until_serving(2)
    assert len(running.said("starting from the standby")) == 1


@pytest.mark.parametrize(
    ("obstacle", "why"),
    [
        ("no hooks", "--no-hooks"),
        ("ray", "Ray"),
        ("hidden", "cannot be seen"),
        ("other shape", "does not fit this vLLM (AttributeError"),
        ("not loaded", "did not load"),
    ],
)
@pytest.mark.lengthy
def test_where_no_start_can_be_parked_that_is_said_once_and_starts_are_cold(guard, standin, obstacle, why):
    port, options = free_port(), [*STANDBY, "--skip-check", "all", *["--no-hooks"] * (obstacle == "no hooks")]
    words = ["serve", "m", "--port", port, *["--distributed-executor-backend=ray"] * (obstacle == "ray")]
    text = standin.worker_base.read_text()
    if obstacle == "other shape":
        standin.worker_base.write_text(text.replace("parallel_config=", "sizes="))
    if obstacle == "not loaded":
        standin.worker_base.write_text(text.replace("plugin.load()()", "pass"))
    if obstacle == "hidden":
        words = ["run", "--", "bash", "-c", f"{standin.executable} serve m --port {port}"]
    running = guard.start(*options, *words, port=port)
    assert why in running.wait_for_line("no standby, so the next start is cold")
    assert ("VGUARD_HOOKS" in standin.starts[0]["env"]) == (obstacle not in ("no hooks", "hidden"))
    kill_engine(standin.starts[0])
    running.wait_until_serving(2)
    wait_for(lambda: next_start(running)["state"] == "impossible", "the status")
    assert (len(running.said("no standby")), len(standin.starts)) == (1, 2)


def test_an_upgrade_that_the_hook_does_not_fit_never_reaches_the_devices(guard, standin):
    standin.script({"hold": True})
    running = guard.serve(options=STANDBY)
    standin.wait_for_start(1)
    standin.worker_base.write_text(standin.worker_base.read_text().replace("init_device", "claim_device"))
    standin.release()
    assert "does not fit" in running.wait_for_line("no standby")
    assert len(standin.starts) == 1
    assert running.complete().status_code == 200


@pytest.mark.parametrize("witness", ["torch", "nvml"])
@pytest.mark.lengthy
def test_a_parked_start_that_holds_gpu_memory_is_ended(guard, standin, nvml, witness):
    nvml.add()
    if witness == "torch":
        fake = "type('torch', (), {'cuda': type('cuda', (), {'is_initialized': lambda: True})})"
        (standin.site / "vllm/__init__.py").write_text(f"import sys\nsys.modules['torch'] = {fake}\n")
    running = guard.serve(options=STANDBY, env=nvml.env)
    if witness == "nvml":
        nvml.set(0, used=GIB // 2, processes={parked(running, standin)["children"][0]: GIB // 2})
    assert "takes GPU memory" in running.wait_for_line("no standby")
    serving = standin.starts[0]
    wait_for(lambda: {each.pid for each in standin.living()} == {serving["pid"], *serving["children"]}, "its end")
    assert running.complete().status_code == 200


@pytest.mark.parametrize("harm", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.lengthy)])
def test_a_lost_standby_is_prepared_again_and_clients_notice_nothing(guard, standin, harm):
    running = guard.serve(options=[*STANDBY, "--shield", "--max-restarts", "1"])
    second = parked(running, standin)
    with Clients(running.url) as clients:
        os.kill(second["children"][0], harm)
        assert parked(running, standin, 2) != second
        clients.wait_for_more()
    status = running.status()
    assert (status["restarts"], status["incidents"], status["vllm_pid"]) == (0, [], standin.starts[0]["pid"])


def test_the_standby_dies_with_vguard(guard, standin):
    running = guard.serve(options=STANDBY)
    parked(running, standin)
    running.process.kill()
    wait_for(lambda: not standin.living(), "both starts to end")


@pytest.mark.parametrize("then", ["crash", "stop"])
def test_a_frozen_standby_neither_stalls_the_restart_nor_stays_behind(guard, standin, then):
    running = guard.serve(options=STANDBY)
    top = psutil.Process(parked(running, standin)["pid"])
    frozen = [top.parent(), top, *top.children()]
    for process in frozen:
        process.suspend()
    if then == "crash":
        kill_engine(standin.starts[0])
        running.wait_until_serving(2)
    assert running.stop() == 0
    wait_for(lambda: not any(map(is_running, frozen)), "the standby to end")


@pytest.mark.lengthy
def test_a_standby_that_is_stuck_in_an_import_is_ended(guard, standin):
    stuck = "import os, time\nif '\"parks\": true' in os.environ['VGUARD_HOOKS']:\n    time.sleep(3600)\n"
    (standin.site / "late_module.py").write_text(stuck)
    on_device(standin, "import late_module")
    running = guard.serve(options=[*STANDBY, "--start-timeout", "5"])
    assert "had not finished its imports" in running.wait_for_line("the standby is lost")
    assert running.complete().status_code == 200
