"""The API server forks a helper, which looks just like the engine. Its pid is in the file `helper`."""

from tests.standin.server import fork, sleep_for_ever


def setup(server):
    (server.home / "helper").write_text(str(fork(sleep_for_ever)))
