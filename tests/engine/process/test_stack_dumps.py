import os
import time

import pytest

from tests.nvml.launches import launch_with
from vguard.engine.process.stack_dumps import describe_dumps

NONE = ["no stacks from vLLM's watchdog: it has written none"]


def dump(reason, function):
    return (
        f"\n>>> Call stack dump #1 at Tue Jun  3 09:15:41 2025 due to {reason}\n\n"
        '--- thread 8 ---\n  File "threading.py", line 2, in wait\n'
        f'--- (Main)thread 7 ---\n  File "core.py", line 1, in {function}\n    pass\n\n{"=" * 64}\n'
    )


def described(folder, since=0):
    return describe_dumps(launch_with({"--watchdog-config": {"dump_dir": str(folder)}}), {41}, since)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "VLLM_STACK_DUMP_for_worker_1_41.log"


def test_the_main_thread_of_the_last_stall(path):
    earlier = dump("feed timeout", "compile") * 5000
    path.write_bytes(b"\xff" + (earlier + dump("feed timeout", "all_reduce") + dump("SIGTERM", "stop")).encode())
    assert described(path.parent) == [
        "stack of worker_1 (pid 41), dumped by vLLM's watchdog at Tue Jun  3 09:15:41 2025:",
        '  File "core.py", line 1, in all_reduce',
        "    pass",
    ]


def test_dumps_of_another_process_or_of_an_earlier_one_with_that_pid(path):
    path.write_text(dump("feed timeout", "old"))
    assert described(path.parent, since=time.time() + 60) == NONE
    path.rename(path.with_name(path.name.replace("41", "42")))
    assert described(path.parent) == NONE


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("other"), lambda path: path.touch()]
)
def test_what_is_no_dump(path, make):
    path.with_name("other").write_text(dump("feed timeout", "elsewhere"))
    make(path)
    assert described(path.parent) == NONE


def test_no_folder_yet_and_no_watchdog(tmp_path):
    assert described(tmp_path / "missing") == NONE
    assert describe_dumps(launch_with({"--watchdog-config": {"timeout": 5}}), {41}, 0) == []
