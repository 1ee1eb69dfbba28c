import asyncio
import os
import re
import signal
import subprocess

import pytest

from vguard.engine.process.exits import watch_exits

KEEPS_STATUS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("exit 0", 0), ("kill -9 $$", -signal.SIGKILL)])
def test_the_status_of_a_process_is_learnt_without_collecting_it(script, status, collected):
    async def watch(child):
        ended = asyncio.Queue()
        with watch_exits([child.pid], lambda *how: ended.put_nowait(how)):
            child.stdin.close()
            if collected:
                child.wait()
            return await ended.get()

    with subprocess.Popen(["sh", "-c", f"read line; {script}"], stdin=subprocess.PIPE) as child:
        assert asyncio.run(watch(child)) == (child.pid, status if KEEPS_STATUS or not collected else None)
    assert child.returncode == status
