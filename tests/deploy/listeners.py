"""The far ends of vguard's reports: systemd's socket and a webhook's receiver."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class NotifySocket:
    """A datagram socket like systemd's. An `address` that starts with @ is an abstract name."""

    def __init__(self, address):
        self.address = str(address)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.socket.bind("\0" + self.address[1:] if self.address.startswith("@") else self.address)
        self.messages = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def take(self):
        """The messages since the last call, each as a dict."""
        new = []
        with contextlib.suppress(BlockingIOError):
            while data := self.socket.recv(65536):
                assert len(data) <= 4096, "systemd would drop this datagram"
                new.append(dict(line.split("=", 1) for line in data.decode().split("\n")))
        self.messages += new
        return new

    def values(self, key):
        """Every value sent for `key` so far."""
        self.take()
        return [message[key] for message in self.messages if key in message]


class Receiver(ThreadingHTTPServer):
    """Answers with `answers` in turn, and the last for ever: a status, "drop" (the connection) or "stall"."""

    def __init__(self, *answers, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Post)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answers, self.posts = list(answers or [200]), []
        self.released = threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def bodies(self):
        return [post["body"] for post in self.posts]

    @property
    def events(self):
        return [body["event"] for body in self.bodies]


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        server.posts.append({"path": self.path, "headers": self.headers, "body": body})
        if answer == "stall":
            server.released.wait()
            answer = 200
        if answer != "drop":
            with contextlib.suppress(OSError):
                self.send_response(answer)
                self.send_header("Content-Length", "0")
                self.end_headers()

    def log_message(self, *_):
        pass
