"""Prints on request: `GET /say` the script's `lines`, and `GET /pour?FD` the file `pour-FD` to that descriptor."""

import shutil

from tests.standin.server import say


def setup(server):
    def speak(request):
        say(server.step["lines"])
        request.reply(200)

    def pour(request):
        fd = request.path.partition("?")[2]
        with open(server.home / f"pour-{fd}", "rb") as source, open(int(fd), "wb", closefd=False) as target:
            shutil.copyfileobj(source, target)
        request.reply(200)

    server.routes["GET", "/say"] = speak
    server.routes["GET", "/pour"] = pour
