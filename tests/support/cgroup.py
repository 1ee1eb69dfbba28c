"""A real memory limit for what a test starts."""

import os
from pathlib import Path

import pytest

from tests.support import wait_for


@pytest.fixture
def cgroup():
    """The limit file of a new memory cgroup below this process's own."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own, name = (
        (f"memory{paths['memory']}", "memory.limit_in_bytes") if "memory" in paths else (paths.get(""), "memory.max")
    )
    folder = Path(f"/sys/fs/cgroup/{own}") / f"vguard-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (folder / name).exists():
            pytest.skip("the memory controller is not delegated to this cgroup")
        yield folder / name
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
        folder.rmdir()


def joining(cgroup):
    """The words that run a command in that cgroup."""
    return ("sh", "-c", 'echo $$ >"$0" && exec "$@"', str(cgroup.with_name("cgroup.procs")))
