"""An engine can be removed, whatever becomes of the look at its files in /dev/shm."""

import asyncio
import os
import threading

import pytest

from vguard.engine.engine import Engine
from vguard.engine.output.outlet import Outlets
from vguard.engine.output.pump import OutputPump
from vguard.engine.process.shm_files import ShmFiles
from vguard.engine.process.tree import ProcessTree
from vguard.launch.read import read_command


class Unreadable(ShmFiles):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def note(self, pids, *, thorough=False):
        self.trouble()

    def remove(self):
        self.trouble()


@pytest.mark.parametrize("blocks", [True, False])
def test_files_that_cannot_be_read_do_not_hold_up_the_removal(blocks):
    over = threading.Event()

    async def start_and_remove():
        tree, pump = ProcessTree(), OutputPump(Outlets())
        tree.shm = Unreadable(over.wait if blocks else lambda: 1 / 0)
        engine = Engine(read_command(["sleep", "600"], {}, None), tree, pump)
        await tree.start(["sleep", "600"], os.environ, pump.inlets)
        pump.close_inlets()
        assert await engine.note_files(thorough=True) == [engine.pid]
        remains = await engine.wait_until_gone(60, kill=True)
        await engine.close()
        return remains

    try:
        assert asyncio.run(asyncio.wait_for(start_and_remove(), 120)) is None
    finally:
        over.set()
