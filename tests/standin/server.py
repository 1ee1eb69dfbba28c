"""The stand-in's processes. Standard library only."""

import contextlib
import importlib
import json
import mmap
import os
import resource
import select
import signal
import socket
import socketserver
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

STAMP = "06-03 09:15:41"
CANARY = "1, 2, 3, 4,"
CANARY_ROUTE = ("POST", CANARY)  # a plug-in that removes it gets the canary on its route for completions
ENGINE_DEAD = [
    f"ERROR {STAMP} [async_llm.py:408] AsyncLLM output_handler failed.",
    f"ERROR {STAMP} [async_llm.py:408] Traceback (most recent call last):",
    f'ERROR {STAMP} [async_llm.py:408]   File "/opt/vllm/v1/engine/core_client.py", line 840, in get_output_async',
    f"ERROR {STAMP} [async_llm.py:408] vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. "
    "See stack trace (above) for the root cause.",
    "INFO:     Shutting down",
]


def say(lines, fd=1):
    with contextlib.suppress(OSError):
        for line in lines:
            os.write(fd, line.encode() + b"\n")


def fork(function, *args):
    pid = os.fork()
    if pid == 0:
        try:
            function(*args)
        finally:
            os._exit(0)
    return pid


def sleep_for_ever():
    while True:
        time.sleep(3600)


class Server:
    def __init__(self, home, version, words):
        self.home, self.words = Path(home), words
        self.notices_engine_death = not version.startswith(("0.8.", "0.9."))
        self.notices_worker_death = not version.startswith("0.8.")
        self.lock = threading.Lock()  # one step of the engine at a time
        self.ending = threading.Lock()
        self.dead = False
        self.tokens = self.running = self.health_checks = 0
        self.children, self.shm_files = [], []
        self.routes = {
            ("GET", "/health"): self.health,
            ("GET", "/metrics"): self.metrics,
            ("GET", "/v1/models"): lambda request: request.reply(200, {"data": [{"id": self.model}]}),
            ("POST", "/v1/completions"): self.complete,
            ("POST", "/v1/chat/completions"): self.complete,
            CANARY_ROUTE: self.complete,
        }
        self.model = self.arg("--served-model-name") or self.arg("--model") or (words or ["model"])[0]
        number = len(self.read("starts.jsonl").splitlines())
        steps = json.loads(self.read("script.json") or "[{}]")
        self.step = steps[min(number, len(steps) - 1)]
        if not eval(self.step.get("when", "True"), {"arg": self.arg, "env": os.environ}):
            self.step = {}

    def read(self, name):
        path = self.home / name
        return path.read_text() if path.exists() else ""

    def record(self, name, entry):
        with open(self.home / name, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def arg(self, flag, default=None):
        """The last value of a flag; True for a bare one."""
        value = default
        for word, following in zip(self.words, [*self.words[1:], "--"], strict=False):
            if word.startswith(flag + "="):
                value = word.partition("=")[2]
            elif word == flag:
                value = True if following.startswith("--") else following
        return value

    def run(self):
        if self.step.get("ignore_term"):
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
        self.plugins = None
        if "VGUARD_HOOKS" in os.environ:  # looking for plugins would double the time of every other start
            self.plugins = importlib.import_module("vllm.v1.worker.worker_base")
            self.plugins.load_general_plugins()
        self.start_engine()
        raw_env = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
        self.record(
            "starts.jsonl",
            {
                "argv": self.words,
                "env": dict(os.fsdecode(entry).split("=", 1) for entry in raw_env),
                "pid": os.getpid(),
                "children": self.children,
                "shm_files": self.shm_files,
                "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            },
        )
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # as vLLM does
        if unknown := [word for word in self.words if word.startswith("--bogus")]:
            usage = [
                "usage: vllm [-h] [-v] {chat,complete,serve} ...",
                f"vllm: error: unrecognized arguments: {unknown[0]}",
            ]
            self.end({"stderr": usage, "ends": "exit 2"})
        say(self.step.get("start_log", []))
        listener = self.listener = self.bind()
        if self.plugins and not self.wait_for_devices():
            self.end({"stderr": ["RuntimeError: Engine core initialization failed."], "ends": "exit 1"})
        while self.step.get("hold") and not (self.home / "released").exists():
            time.sleep(0.02)
        if "fail" in self.step:
            self.end(self.step["fail"])
            sleep_for_ever()
        if "plugin" in self.step:
            importlib.import_module("tests.standin." + self.step["plugin"]).setup(self)
        if not self.step.get("ignore_term"):
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: threading.Thread(target=self.shut_down).start())
        signal.signal(signal.SIGUSR2, lambda *_: self.end(json.loads(self.read("ending.json"))))
        if self.notices_engine_death:
            threading.Thread(target=self.watch_engine, daemon=True).start()
        say([f"INFO {STAMP} [api_server.py:1] Starting vLLM API server 0", "INFO:     Application startup complete."])
        listener.server_activate()
        listener.serve_forever()

    def init_device(self):
        if self.plugins:
            self.plugins.WorkerWrapperBase(len(self.shm_files) or 1).init_device()
            os.write(self.devices[1], b"d")

    def wait_for_devices(self):
        """False if the engine ends first."""
        for _ in range(len(self.shm_files) or 1):
            if self.engine_link in select.select([self.devices[0], self.engine_link], [], [])[0]:
                return False
            os.read(self.devices[0], 1)
        return True

    def start_engine(self):
        self.devices = os.pipe()
        self.engine_link, far_end = socket.socketpair()
        size = int(self.arg("-tp") or self.arg("--tensor-parallel-size") or 1)
        self.shm_files = [f"/dev/shm/psm_{os.urandom(6).hex()}" for _ in range(size if size > 1 else 0)]
        engine = fork(self.engine, far_end)
        far_end.close()
        self.children = [engine, *json.loads(self.engine_link.recv(4096))]

    def engine(self, link):
        self.engine_link.close()
        workers = [fork(self.worker, link, path) for path in self.shm_files]
        while not all(os.path.exists(path) and os.path.getsize(path) for path in self.shm_files):
            time.sleep(0.005)
        daemons = [self.leave_daemon(link)] if self.step.get("daemon") else []
        link.send(json.dumps(workers + daemons).encode())

        worker_is_lost = threading.Event()

        def watch_workers():
            if not self.notices_worker_death:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)  # it stays a zombie
                return worker_is_lost.set()
            os.wait()
            say([f"ERROR {STAMP} [multiproc_executor.py:1] Worker proc VllmWorker-0 died unexpectedly, shutting down."])
            os._exit(1)

        if workers:
            threading.Thread(target=watch_workers, daemon=True).start()
        else:
            self.init_device()
        with contextlib.suppress(OSError):
            while (token := link.recv(1)) and not worker_is_lost.is_set():
                link.send(token)
        sleep_for_ever()

    def worker(self, link, path):
        link.close()
        with open(path, "w+b") as file:
            file.truncate(4096)
            with mmap.mmap(file.fileno(), 4096):
                self.init_device()
                sleep_for_ever()

    @staticmethod
    def leave_daemon(link):
        reader, writer = os.pipe()

        def detach():
            link.close()
            os.setsid()
            os.write(writer, str(fork(sleep_for_ever)).encode())

        os.waitpid(fork(detach), 0)
        return int(os.read(reader, 20))

    def watch_engine(self):
        os.waitpid(self.children[0], 0)
        died = f"ERROR {STAMP} [core_client.py:5] Engine core proc EngineCore died unexpectedly, shutting down client."
        self.end({"log": [died, *ENGINE_DEAD], "ends": self.step.get("engine_death_ends", "exit 0")})

    def bind(self):
        uds = self.arg("--uds")
        host = self.arg("--host", "127.0.0.1")

        class Listener(socketserver.ThreadingTCPServer):
            address_family = socket.AF_UNIX if uds else socket.AF_INET6 if ":" in host else socket.AF_INET
            allow_reuse_address = daemon_threads = True
            request_queue_size = 1024
            standin = self

            def handle_error(self, request, client_address):
                if not isinstance(sys.exc_info()[1], OSError):
                    super().handle_error(request, client_address)

        listener = Listener(uds or (host, int(self.arg("--port", 8000))), Request, bind_and_activate=False)
        try:
            listener.server_bind()
        except OSError as error:
            lines = [
                "Traceback (most recent call last):",
                '  File "/opt/vllm/entrypoints/launcher.py", line 1, in bind',
            ]
            self.end({"stderr": [*lines, "    sock.bind(addr)", f"OSError: {error}"], "ends": "exit 1"})
        if self.arg("--ssl-certfile"):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.arg("--ssl-certfile"), self.arg("--ssl-keyfile"))
            listener.socket = context.wrap_socket(listener.socket, server_side=True)
        return listener

    def end(self, ending):
        if not self.ending.acquire(blocking=False):
            return
        self.dead = True
        say(ending.get("log", []))
        say(ending.get("stderr", []), fd=2)
        how = ending.get("ends", "exit 0")
        if how == "never":
            self.ending.release()
        elif how.startswith("exit"):
            os._exit(int(how.split()[1]))
        else:
            os.kill(os.getpid(), signal.Signals[how])

    def shut_down(self):
        if not self.ending.acquire(blocking=False):
            return
        say(["INFO:     Shutting down"])
        while self.running:
            time.sleep(0.02)
        for pid in self.children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        say(["INFO:     Application shutdown complete.", f"INFO:     Finished server process [{os.getpid()}]"])
        os._exit(0)

    def next_token(self):
        """One step of the engine. Blocks while it is frozen; False once it is dead."""
        with self.lock, contextlib.suppress(OSError):
            if not self.dead and self.engine_link.send(b"t") and self.engine_link.recv(1):
                self.tokens += 1
                return True
        if not (self.dead or self.notices_engine_death):
            sleep_for_ever()
        return False

    def health(self, request):
        request.reply(503 if self.dead else 200)
        self.health_checks += 1
        if self.health_checks == self.step.get("crash", {}).get("after_health"):
            self.end(self.step["crash"])

    def metrics(self, request):
        values = {
            "generation_tokens_total": self.tokens,
            "num_requests_running": self.running,
            "num_requests_waiting": 0,
        }
        lines = [f'vllm:{name}{{engine="0",model_name="m"}} {value}.0\n' for name, value in values.items()]
        request.reply(200, "" if self.arg("--disable-log-stats") else "".join(lines))

    def answer_canary(self, request, body, pieces=(" 5", ",", " 6", ",", " 7", ",", " 8", ","), logprob=-0.1):
        """It needs the engine as any request does, but is recorded apart and sets off no crash."""
        self.record("canaries.jsonl", body)
        request.start_stream()
        for piece in pieces:
            if not self.next_token():
                request.send_event({"error": {"message": "EngineCore encountered an issue.", "code": 500}})
                break
            logprobs = {"token_logprobs": [logprob]} if body.get("logprobs") else None
            request.send_event({"choices": [{"text": piece, "logprobs": logprobs}]})
        request.send_event("[DONE]")
        request.send_chunk(b"")

    def complete(self, request):
        body = json.loads(request.body)
        if body.get("prompt") == CANARY:
            return self.answer_canary(request, body)
        self.record("requests.jsonl", {"path": request.path, "body": body})
        if "crash" in self.step and "after_health" not in self.step["crash"]:
            self.end(self.step["crash"])
        error = {"error": {"message": "EngineCore encountered an issue.", "type": "InternalServerError", "code": 500}}
        count = body.get("max_tokens", 16)
        self.running += 1
        try:
            if not body.get("stream"):
                if all(self.next_token() for _ in range(count)):
                    request.reply(200, {"choices": [{"text": " word" * count}]})
                else:
                    request.reply(500, error)
                return None
            request.start_stream()
            for _ in range(count):
                if not self.next_token():
                    request.send_event(error)
                    break
                request.send_event({"choices": [{"text": " word"}]})
                time.sleep(0.02)
            request.send_event("[DONE]")
            request.send_chunk(b"")
        finally:
            self.running -= 1


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        server = self.server.standin
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = server.arg("--api-key") or os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1") and self.headers.get("Authorization") != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
        elif CANARY.encode() in self.body and CANARY_ROUTE in server.routes:
            server.routes[CANARY_ROUTE](self)
        else:
            server.routes.get((self.command, self.path.partition("?")[0]), lambda request: request.reply(404))(self)

    do_GET = do_POST = answer

    def reply(self, status, body=""):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def send_event(self, event):
        self.send_chunk(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    def log_request(self, code="-", size="-"):
        if not self.server.standin.arg("--disable-uvicorn-access-log"):
            say([f'INFO:     127.0.0.1:50000 - "{self.requestline}" {code} {self.responses[code][0]}'])


def main(home, version, words):
    if words[:1] == ["serve"] and not {"--help", "-h"} & set(words):
        Server(home, version, words[1:]).run()
    elif words == ["--version"]:
        print(version)
    else:
        print(json.dumps({"standin": words, "pid": os.getpid()}))
