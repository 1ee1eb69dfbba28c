"""Ways to make no progress. Keys of the step:

spins_after   after that many completions, each one waits for ever while the counters stand still
spins_while   an expression like `when`; while it is false, the scheduler does not spin
sleeps        how the server shows that it sleeps: "metric", "route" or "health_generate". A request would kill it
rejects       the status that every completion gets
chatter       that many bytes of log for each token, written while the engine waits, as vLLM's logger does
dp            that many engines; the last has a request and is frozen, while the first works
start         what it does instead of serving, until `release()`: "downloads" or "logs"
"""

import os
import time

from tests.standin.server import say, sleep_for_ever


def setup(server):
    step, routes = server.step, server.routes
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
