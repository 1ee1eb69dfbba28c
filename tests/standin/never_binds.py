"""Gives its port up again and never serves."""

from tests.standin.server import sleep_for_ever


def setup(server):
    server.listener.server_close()
    (server.home / "unbound").touch()
    sleep_for_ever()
