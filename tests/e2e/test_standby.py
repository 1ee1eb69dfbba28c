"""--standby hands the next launch to an interpreter that has done its imports."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.standin.endings import ENGINE_BUG, GPU_OOM, RAY_TIMEOUT
from tests.support import free_port, is_running, wait_for

STANDBY = ["--standby"]


def on_import(standin, code):
    """The stand-in does not import its own package, so only a standby runs this."""
    (standin.site / "vllm/__init__.py").write_text(f"import json, os, sys\n{code}\n")


def waiting(running, count=1):
    running.wait_for_line("standby ready", count)
    spares = [process for process in running.tree() if any("standby_child" in word for word in process.cmdline())]
    return max(spares, key=lambda process: (process.create_time(), process.pid))


def test_the_next_start_is_the_standby_with_the_remedy_and_normal_priority(guard, standin):
    on_import(standin, "print('imported', flush=True)")
    standin.script({"hold": True})
    running = guard.serve("--served-model-name", "two words é", options=STANDBY)
    standin.wait_for_start(1)
    assert not any("standby_child" in word for process in running.tree() for word in process.cmdline())
    standin.release()
    spare = waiting(running)
    score = Path(f"/proc/{spare.pid}/oom_score_adj")
    assert int(score.read_text()) == 1000
    assert "imported" not in running.stdout

    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    first, second = standin.starts
    assert second["pid"] == spare.pid
    assert second["env"] == first["env"]
    assert second["argv"][: len(first["argv"])] == first["argv"]
    assert any(word.startswith("--gpu-memory-utilization=") for word in second["argv"])
    assert (spare.nice(), score.read_text()) == (os.nice(0), Path("/proc/self/oom_score_adj").read_text())
    assert running.complete().status_code == 200
    assert "imported" in running.stdout

    waiting(running, 2)
    tree = running.tree()
    assert running.stop() == 0
    assert not any(map(is_running, tree))


def test_the_module_form_has_a_standby_too(guard, standin):
    words = ["-m", "vllm.entrypoints.openai.api_server", "--model", "m", "--port", free_port()]
    running = guard.start(*STANDBY, "run", "--", standin.python, *words)
    spare = waiting(running)
    standin.crash(ENGINE_BUG)
    assert standin.wait_for_start(2)["pid"] == spare.pid


@pytest.mark.parametrize("spoiler", ["variable", "upgrade", "death"])
def test_a_standby_that_no_longer_fits_gives_way_to_a_cold_start(guard, standin, spoiler):
    standin.install("0.9.0")
    standin.add_package("ray", "2.46.0")
    options = [*STANDBY, "--skip-check", "ray-cluster,ray-timeout"]
    running = guard.serve("--distributed-executor-backend", "ray", "-tp", "2", options=options)
    spare = waiting(running)
    if spoiler == "upgrade":
        standin.install("0.9.1")
    if spoiler == "death":
        spare.kill()
        wait_for(lambda: not spare.is_running(), "its end")
    standin.crash(RAY_TIMEOUT if spoiler == "variable" else ENGINE_BUG)
    running.wait_until_serving(2)
    assert standin.starts[1]["pid"] != spare.pid
    assert running.said("cold")
    wait_for(lambda: not spare.is_running(), "the old standby to go")


def test_a_start_that_fails_in_the_standby_is_tried_cold_for_free(guard, standin):
    refusal = {"stderr": ["vllm: error: unrecognized arguments: --x"], "ends": "exit 2"}
    standin.script({}, {"fail": refusal}, {})
    running = guard.serve(options=[*STANDBY, "--max-restarts", "1"])
    waiting(running)
    standin.crash(ENGINE_BUG)
    running.wait_until_serving(2)
    assert len(running.said("starting from the standby")) == 1


def test_imports_that_touch_the_gpu_rule_it_out(guard, standin):
    fake = "type('torch', (), {'cuda': type('cuda', (), {'is_initialized': lambda: True})})"
    on_import(standin, f"sys.modules['torch'] = {fake}")
    running = guard.serve(options=STANDBY)
    running.wait_for_line("take GPU memory")
    assert running.complete().status_code == 200


def test_the_imports_run_nice_where_that_can_be_undone(guard, standin):
    if os.geteuid() != 0:
        pytest.skip("only root can take a nice value back")
    on_import(standin, f"json.dump(os.nice(0), open({str(standin.home / 'nice')!r}, 'w'))")
    waiting(guard.serve(options=STANDBY))
    assert json.loads((standin.home / "nice").read_text()) == 19


def test_the_standby_dies_with_vguard(guard):
    running = guard.serve(options=STANDBY)
    spare = waiting(running)
    psutil.Process(running.pid).send_signal(signal.SIGKILL)
    wait_for(lambda: not is_running(spare), "the standby to end")


@pytest.mark.parametrize("then", ["crash", "stop"])
def test_a_frozen_standby_neither_stalls_the_restart_nor_stays_behind(guard, standin, then):
    running = guard.serve(options=STANDBY)
    spare = waiting(running)
    frozen = [spare.parent(), spare]
    for process in frozen:
        process.suspend()
    if then == "crash":
        standin.crash(ENGINE_BUG)
        running.wait_until_serving(2)
    assert running.stop() == 0
    wait_for(lambda: not any(map(is_running, frozen)), "the standby to end")
