import asyncio
import contextlib
import json
import socket
from dataclasses import replace
from typing import get_args

import pytest

from tests.report.values import EVENTFUL, SERVING, until
from tests.support import free_port
from vguard.core.documents import status_document
from vguard.core.status import PublicState
from vguard.report.admin import MAX_CONNECTIONS, ROUTES, AdminServer
from vguard.report.metrics import render_metrics


class Port:
    def __init__(self):
        self.number = free_port()
        self.server = AdminServer("127.0.0.1", self.number)

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.number)
        with contextlib.closing(writer):
            writer.write(data)
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), body

    async def ask(self, path, method="GET"):
        return await self.send(f"{method} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())

    def accepts(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.number)) == 0


@pytest.fixture
def on_port():
    """Runs an async scenario against a listening server."""

    async def run(scenario):
        port = Port()
        await port.server.start()
        try:
            return await scenario(port)
        finally:
            await port.server.close()
            assert not port.accepts()

    return lambda scenario: asyncio.run(run(scenario))


def test_alive_in_every_state_and_ready_only_while_serving(on_port):
    async def scenario(port):
        assert [(await port.ask(path))[0] for path in ROUTES] == [200, 503, 503, 503, 503]
        for state in get_args(PublicState):
            port.server.show(replace(SERVING, state=state))
            assert (await port.ask("/livez"))[0] == 200
            assert await port.ask("/readyz?verbose") == (200 if state == "serving" else 503, f"{state}\n".encode())

    on_port(scenario)


def test_it_accepts_while_serving_and_while_a_shield_holds_for_a_vllm_that_has_served(on_port):
    async def accepts(port, state, holds_requests):
        port.server.show(replace(SERVING, state=state, holds_requests=holds_requests))
        return {200: True, 503: False}[(await port.ask("/acceptz"))[0]]

    async def scenario(port):
        assert [await accepts(port, state, True) for state in ("starting", "restarting")] == [False, False]
        assert await accepts(port, "serving", False)
        for holds, states in ((False, ["serving"]), (True, ["serving", "restarting"])):
            assert [state for state in get_args(PublicState) if await accepts(port, state, holds)] == states

    on_port(scenario)


def test_the_status_and_metrics_are_the_latest(on_port):
    async def scenario(port):
        port.server.show(SERVING)
        port.server.show(EVENTFUL)
        assert json.loads((await port.ask("/status"))[1]) == status_document(EVENTFUL)
        assert await port.ask("/metrics") == (200, render_metrics(EVENTFUL))
        assert await port.ask("/readyz", "HEAD") == (200, b"")

    on_port(scenario)


def test_it_is_read_only(on_port):
    async def scenario(port):
        port.server.show(SERVING)
        for method in ("POST", "PUT", "DELETE"):
            assert {(await port.ask(path, method))[0] for path in ROUTES} == {405}
        for method in ("GET", "POST"):
            assert {(await port.ask(path, method))[0] for path in ("/restart", "/reset", "/")} == {404}

    on_port(scenario)


def test_a_malformed_request_is_refused_without_a_line_in_the_log(on_port, caplog, capfd):
    async def scenario(port):
        for data in (b"\x16\x03\x01 not HTTP\r\n\r\n", b"GET /livez HTTP/1.1\r\nContent-Length: x\r\n\r\n"):
            assert (await port.send(data))[0] == 400
        assert (await port.ask("/livez"))[0] == 200

    on_port(scenario)
    assert (caplog.records, capfd.readouterr().err) == ([], "")


def test_idle_clients_give_way_to_a_probe(on_port):
    async def scenario(port):
        idle = [await asyncio.open_connection("127.0.0.1", port.number) for _ in range(MAX_CONNECTIONS + 50)]
        assert (await port.ask("/livez"))[0] == 200
        await until(lambda: all(reader.at_eof() for reader, _ in idle[:50]), "the oldest to be dropped")
        assert not any(reader.at_eof() for reader, _ in idle[60:])
        for _, writer in idle:
            writer.close()

    on_port(scenario)


def test_a_taken_port_is_reported_and_taken_over_once_free():
    async def scenario():
        port = Port()
        with socket.create_server(("127.0.0.1", port.number)), pytest.raises(OSError, match="already in use") as error:
            await port.server.start()
        assert f"--admin cannot listen on port {port.number}" in str(error.value)
        await until(port.accepts, "the port to be bound")
        assert (await port.ask("/livez"))[0] == 200
        await port.server.close()

    asyncio.run(scenario())
