"""The park hook in real processes, with the stand-in's plugin loader and vguard's own end of the link."""

import ast
import asyncio
import os

import pytest

from tests.support import free_port
from vguard.engine.hooks import FOLDER, PARK, HookLink
from vguard.launch.edit import environment
from vguard.launch.read import read_serve

LOADS = """
import os, socket, sys
from vllm.v1.worker.worker_base import WorkerWrapperBase, load_general_plugins
load_general_plugins()
"""


def status_after_release(standin, code, is_waiting, port=None):
    async def run():
        link = HookLink([PARK], parks=True)
        launch = await link.open(read_serve("vllm", ["m"], dict(os.environ), None), port)
        child = await asyncio.create_subprocess_exec(standin.python, "-c", LOADS + code, env=environment(launch))
        try:
            while not is_waiting(link):
                assert child.returncode is None
                await asyncio.sleep(0.01)
            await asyncio.wait_for(link.release(), 20)
            return await asyncio.wait_for(child.wait(), 20)
        finally:
            link.close()
            if child.returncode is None:
                child.kill()
                await child.wait()

    return asyncio.run(run())


def test_a_forked_worker_leaves_the_port_to_the_server(standin):
    port = free_port()
    code = f"""
server = socket.socket()
server.bind(("127.0.0.1", {port}))
assert server.getsockname()[1] == 0
if os.fork() == 0:
    WorkerWrapperBase(1).init_device()
    os._exit(0)
assert os.wait()[1] == 0
assert server.getsockname()[1] == {port}
"""
    assert status_after_release(standin, code, lambda link: link.is_parked, port) == 0


@pytest.mark.parametrize(("old", "new"), [("init_device", "claim_device"), ("parallel_config=", "sizes=")])
def test_a_start_that_the_hook_does_not_fit_goes_on_once_it_is_the_one_to_serve(standin, old, new):
    standin.worker_base.write_text(standin.worker_base.read_text().replace(old, new))
    code = "WorkerWrapperBase(1).init_device()".replace(old, new)
    assert status_after_release(standin, code, lambda link: link.unfit(PARK)) == 0


def test_the_hooks_have_the_syntax_of_python_3_9():
    paths = list(FOLDER.glob("vguard_hooks/**/*.py"))
    assert paths
    for path in paths:
        ast.parse(path.read_text(), str(path), feature_version=(3, 9))
