"""One trial of each fault: how long it keeps clients from an answer."""

import contextlib
import signal
import tempfile
from pathlib import Path

import psutil

from scripts.bench.server import PEER, Load, Server, born, gpt2_words, now, until
from tests.standin.endings import GPU_OOM
from tests.standin.install import StandIn
from tests.support import is_running

IN_FLIGHT = 0.5  # an answer this soon after the fault was already on its way
# How long a supervisor is given before it counts as not recovering: well beyond the slowest that does.
TIMEOUT = {"engine frozen": 45, "hopeless": 30, "stand-in": 30}
REAL_FAULTS = {
    "engine killed": ("EngineCore", signal.SIGKILL),
    "API server killed": ("api", signal.SIGKILL),
    "engine frozen": ("EngineCore", signal.SIGSTOP),
    "worker killed, -tp 2": ("Worker_TP1", signal.SIGKILL),
    "engine frozen, -tp 2": ("EngineCore", signal.SIGSTOP),
}


def strike(server, fault, *, is_last=False):
    title, number = REAL_FAULTS[fault]
    load = Load(server.url)
    until(lambda: len(load.results) >= 20, 60)
    old = [api := server.find("api"), *api.children(recursive=True)]
    victim, at = server.find(title), now()
    victim.send_signal(number)
    back = until(lambda: load.first_answer(at + IN_FLIGHT), TIMEOUT.get(fault, 120))
    trial = {"outage": back and back - at, "failed": load.failures(), "left": sum(map(is_running, old))}
    if not back:  # the clients still wait; the supervisor is helped out for the next trial
        trial["failed"] += 4
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    elif server.arm != PEER:
        noticed = server.said("vguard: vLLM ", since=at)
        spawned = server.said("from the standby", "from the spare", since=at) or born(server.find("api").pid)
        trial |= {"noticing": noticed - at, "clearing": spawned - noticed, "starting": back - spawned}
        trial["switch"] = spawned - next((logged for logged in server.errors if at < logged < spawned), at)
    load.stop()
    if back:  # also those that were cut, and failed only later
        trial["failed"] = load.failures()
    if not is_last:
        server.wait_until_ready(since=at)
    for process in filter(is_running, old):
        process.kill()
    return trial


def hopeless(arm):
    """No supervisor can help. The measure is how soon it says so, and how many launches that takes."""
    words = gpt2_words("--no-enable-chunked-prefill", "--max-num-batched-tokens", 512)
    server = Server(arm, words)
    ended = until(lambda: server.process.poll() is not None and now(), TIMEOUT["hopeless"])
    launches = sum(" spawned: " in line or "vguard: cause:" in line for _, line in server.lines)
    server.close()
    return {"verdict": ended - server.began if ended else None, "launches": launches}


def repeating_crash(arm):
    """On the stand-in: every request ends in an out-of-memory, until utilization is lowered twice."""
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as folder:
        standin = StandIn(Path(folder))
        standin.script({"when": "float(arg('--gpu-memory-utilization')) > 0.87", "crash": GPU_OOM})
        words = ["m", "--gpu-memory-utilization", 0.95]
        server = Server(arm, words, standin.executable).wait_until_ready()
        load, at = Load(server.url, timeout=TIMEOUT["stand-in"]), now()
        back = until(lambda: load.first_answer(at), TIMEOUT["stand-in"])
        current = {standin.starts[-1]["pid"], *standin.starts[-1]["children"]}
        left = sum(process.pid not in current for process in standin.living())
        trial = {"outage": back and back - at, "failed": load.failures(), "left": left}
        load.stop()
        server.close()
        standin.clean_up()
    return trial
