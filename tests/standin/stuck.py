"""Plug-in: after GET /stick the engine makes no step, until the file `unstuck` exists."""

import threading
import time


def setup(server):
    def hold():
        with server.lock:
            while not (server.home / "unstuck").exists():
                time.sleep(0.02)

    def stick(request):
        threading.Thread(target=hold, daemon=True).start()
        request.reply(200)

    server.routes["GET", "/stick"] = stick
