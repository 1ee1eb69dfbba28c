"""Orders, from the control socket to the event that they become."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from tests.policy.machine_run import launch_of
from tests.support import wait_for
from vguard.aio import in_thread
from vguard.core.facts import Facts
from vguard.launch.secrets import Scrubber
from vguard.policy.state import AskedLaunch, MachineState, RunConfig
from vguard.settings import Settings
from vguard.shield.handle import ShieldHandle
from vguard.store import control, paths
from vguard.store.instance import InstanceStore
from vguard.supervisor import orders


@pytest.mark.parametrize("verb", ["reload", "stop"])
def test_a_command_does_not_wait_for_ever_on_a_frozen_vguard(tmp_path, monkeypatch, verb):
    monkeypatch.setattr(control, "_CHECK_TIMEOUT", 0.05)
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(paths.CONTROL)
        frozen.listen()
        with pytest.raises(control.ControlDeclined, match="did not answer"):
            control.order(tmp_path, control.Order(verb, waits=True))


def test_a_vguard_that_works_in_silence_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "_CHECK_TIMEOUT", 1.0)
    monkeypatch.setattr(control, "_SIGN_OF_LIFE", 0.02)
    lines = []

    async def slowly(order, progress):
        await asyncio.sleep(1.5)
        return control.OrderResult("reloaded")

    def reload():
        with contextlib.suppress(control.NobodyListens):
            return control.order(store.folder, control.Order("reload", waits=True), lines.append)

    async def scenario():
        server = asyncio.create_task(control.serve_control(store, slowly))
        try:
            return await in_thread(lambda: wait_for(reload, "an answer"))
        finally:
            server.cancel()

    with contextlib.closing(InstanceStore.open(tmp_path, "llama", {})) as store:
        assert (asyncio.run(scenario()).text, lines) == ("reloaded", [])


@pytest.fixture
def take(monkeypatch):
    """Gives an order's result and the launches that it posted. `states` has the machine's, the present one last."""
    monkeypatch.setattr(orders, "gather_facts", lambda *_, **__: Facts())

    def take(order, *states):
        states, posted = [MachineState(AskedLaunch(launch_of(*words))) for words in states], []

        def read(words):
            del states[1:]
            return launch_of(*words), None

        async def has_prepared(asked):
            return False

        settings, starts = Settings(), SimpleNamespace(sources={}, has_prepared=has_prepared)
        taker = orders.Orders(
            RunConfig(settings), lambda: states[-1], posted.append, read, starts, ShieldHandle(settings), Scrubber(None)
        )
        return asyncio.run(taker.take(order, print)), [event.reload.asked.base for event in posted]

    return take


def test_a_restart_does_not_undo_a_reload_that_ends_during_its_check(take):
    _, launches = take(control.Order("restart"), ["new"], ["old"])
    assert [launch.get("--model") for launch in launches] == ["new"]


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("", "--host 0.0.0.0 --port 8000", 0),
        ("--uds /run/a --host ::1 --port 1", "--uds /run/a", 0),
        ("--host 127.0.0.1", "", 78),
        ("", "--host ::", 78),
        ("--uds /run/a", "--uds /run/b", 78),
    ],
)
def test_only_another_address_is_refused_and_not_another_spelling(take, old, new, status):
    assert take(control.Order("reload", ("m", *new.split())), ["m", *old.split()])[0].status == status
