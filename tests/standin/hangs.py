"""Ways to make no progress. Keys of the step:

spins_after   after that many completions, each one waits for ever while the counters stand still
spins_while   an expression like `when`; while it is false, the scheduler does not spin
sleeps        how the server shows that it sleeps: "metric", "route" or "health_generate". A request would kill it
rejects       the status that every completion gets
chatter       that many bytes of log for each token, written while the engine waits, as vLLM's logger does
dp            that many engines; the last has a request and is frozen, while the first works
start         what it does instead of serving, until `release()`: "downloads" or "logs"
metrics       "slow" or "fails"
tokenizer     until `release()`, requests wait for it at "/tokenize", or "everywhere"
checkpoint    it comes up prepared for a checkpoint
helper        a forked helper lives until `release()`. With "apart", only the server has a thread of ZeroMQ's
second_port   a second rank, on the next port, loads until `release()`, and is then frozen

`POST /freeze` freezes the engine without stopping its process. `POST /stop_profile` does so until `release()`.
"""

import os
import socketserver
import threading
import time
import types
from pathlib import Path

from tests.standin.server import CANARY_ROUTE, Request, fork, say, sleep_for_ever


def setup(server):
    step, routes = server.step, server.routes
    del routes[CANARY_ROUTE]
    if "start" in step:
        start(server, step["start"])
    if "spins_after" in step and eval(step.get("spins_while", "True"), {"arg": server.arg}):
        spin(server, step["spins_after"])
    if "sleeps" in step:
        sleep(server, step["sleeps"])
    if "rejects" in step:
        routes["POST", "/v1/completions"] = lambda request: request.reply(step["rejects"], {"error": "no"})
    if "chatter" in step:
        chatter(server, step["chatter"])
    if "dp" in step:
        data_parallel(server, step["dp"])
    if "metrics" in step:
        break_metrics(server, step["metrics"])
    if "tokenizer" in step:
        busy_tokenizer(server, step["tokenizer"])
    if "checkpoint" in step:
        checkpoint(server)
    if "helper" in step:
        helper(server)
    if "second_port" in step:
        threading.Thread(target=second_rank, args=(server,), daemon=True).start()
    routes["POST", "/freeze"] = lambda request: request.reply(200, {"frozen": server.lock.acquire()})
    routes["POST", "/stop_profile"] = lambda request: stop_profile(server, request)


def wait_for_release(server):
    while not (server.home / "released").exists():
        time.sleep(0.02)


def break_metrics(server, how):
    def metrics(request):
        if how == "fails":
            return request.reply(500)
        time.sleep(3)
        return server.metrics(request)

    server.routes["GET", "/metrics"] = metrics


def busy_tokenizer(server, where):
    def queued(answer):
        return lambda request: (wait_for_release(server), answer(request))

    server.routes["POST", "/tokenize"] = queued(lambda request: request.reply(200, {"tokens": [1]}))
    if where == "everywhere":
        server.routes["POST", "/v1/completions"] = queued(server.complete)


def stop_profile(server, request):
    say(["INFO 06-03 09:15:41 [api_router.py:31] Stopping profiler..."])
    with server.lock:
        wait_for_release(server)
    say(["INFO 06-03 09:15:41 [api_router.py:33] Profiler stopped."])
    request.reply(200)


def checkpoint(server):
    state = {"state": "prepared"}
    server.routes["GET", "/checkpoint/status"] = lambda request: request.reply(200, state)
    server.routes["POST", "/checkpoint/restore"] = lambda request: request.reply(
        200, state.update(state="running") or ""
    )


def helper(server):
    pid = fork(wait_for_release, server)
    server.record("helper.pid", pid)
    if server.step["helper"] == "apart":
        Path("/proc/self/comm").write_text("ZMQbg/IO/0")
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()


def second_rank(server):
    routes = {**server.routes, ("POST", "/v1/completions"): lambda request: sleep_for_ever()}
    routes["GET", "/metrics"] = lambda request: request.reply(200, "vllm:generation_tokens_total 0\n")
    wait_for_release(server)
    listener = socketserver.ThreadingTCPServer(("127.0.0.1", int(server.arg("--port")) + 1), Request)
    listener.standin, listener.daemon_threads = types.SimpleNamespace(routes=routes, arg=server.arg), True
    listener.serve_forever()


def start(server, how):
    with open(server.home / "weights", "wb", buffering=0) as weights:
        while not (server.home / "released").exists():
            if how == "downloads":
                weights.write(bytes(65536))
                weights.seek(0)
            say(["INFO 06-03 09:15:41 [parallel_state.py:1] Waiting for a peer"])
            time.sleep(0.05)


def spin(server, after):
    def complete(request):
        if len(server.read("requests.jsonl").splitlines()) >= after:
            sleep_for_ever()
        server.complete(request)

    server.routes["POST", "/v1/completions"] = complete
    server.routes["GET", "/health_generate"] = lambda request: request.reply(200)


def sleep(server, shown_by):
    server.routes["POST", "/v1/completions"] = lambda request: os._exit(1)
    if shown_by == "metric":
        text = 'vllm:prompt_tokens_total{engine="0"} 0\nvllm:engine_sleep_state{engine="0",sleep_state="awake"} 0\n'
        server.routes["GET", "/metrics"] = lambda request: request.reply(200, text)
    elif shown_by == "route":
        server.routes["GET", "/is_sleeping"] = lambda request: request.reply(200, {"is_sleeping": True})
    else:
        server.routes["GET", "/health_generate"] = lambda request: request.reply(503, {"reason": "sleeping"})


def chatter(server, size):
    next_token = server.next_token

    def logged():
        say(["INFO 06-03 09:15:41 [logger.py:1] Received request 1: ".ljust(999, "x")] * (size // 1000))
        return next_token()

    server.next_token = logged


def data_parallel(server, count):
    def metrics(request):
        lines = [
            f'vllm:generation_tokens_total{{engine="{n}"}} {0 if n else time.monotonic() * 1000}\n'
            f'vllm:num_requests_running{{engine="{n}"}} {int(n in (0, count - 1))}\n'
            for n in range(count)
        ]
        request.reply(200, "".join(lines))

    def complete(request):
        if request.headers.get("X-data-parallel-rank") == str(count - 1):
            sleep_for_ever()
        server.complete(request)

    server.routes["GET", "/metrics"], server.routes["POST", "/v1/completions"] = metrics, complete
