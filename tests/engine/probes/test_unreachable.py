"""Connections that are not made: to a frozen server that is a hang, and to a healthy one it is not."""

import asyncio
import errno
import os
import socket

import httpx
import pytest

from tests.nvml.launches import launch_with
from vguard.core.launch import Endpoint
from vguard.core.samples import ProbeOutcome
from vguard.engine.probes.health import client_for
from vguard.engine.probes.metrics import scrape
from vguard.engine.probes.token_probe import TokenProbe


def failing_client(*numbers):
    """Its connections fail with these errors in turn, chained as httpx chains them, and then it gets 200."""
    left = list(numbers)

    def serve(request):
        if not left:
            return httpx.Response(200, json={})
        number = left.pop(0)
        summary = OSError("All connection attempts failed")
        summary.__cause__ = OSError(number, os.strerror(number))
        raise httpx.ConnectError(str(summary)) from summary

    return httpx.AsyncClient(base_url="http://vllm", transport=httpx.MockTransport(serve)), left


def ask(client):
    return TokenProbe(client, launch_with(), Endpoint()).ask()


def test_a_full_backlog_leaves_the_scrape_unanswered():
    client, left = failing_client(*[errno.ETIMEDOUT] * 3)
    assert asyncio.run(scrape(client, 60, pytest.fail)) == {}
    assert not left, "it returns only once the server has answered"


def test_a_full_backlog_leaves_the_request_unanswered():
    client, _ = failing_client(*[errno.ETIMEDOUT] * 3)
    assert asyncio.run(ask(client)).outcome is ProbeOutcome.SERVED


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EPERM])
def test_a_request_that_vguard_cannot_send_proves_nothing(number):
    answer = asyncio.run(ask(failing_client(number)[0]))
    assert (answer.outcome, answer.detail) == (ProbeOutcome.REFUSED, f"vguard cannot connect: {os.strerror(number)}")


def test_a_port_that_nobody_listens_on_is_a_failure():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        client = client_for(Endpoint(port=bound.getsockname()[1]))
        assert asyncio.run(ask(client)).outcome is ProbeOutcome.FAILED
