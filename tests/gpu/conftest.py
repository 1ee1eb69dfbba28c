import os

import pytest

from tests.gpu.machine import NoGpu, WatchedGpu, find_machine
from tests.gpu.places import CI_LAYOUT, ON_THE_GPU, THOROUGH
from tests.gpu.rehearsal import LAYOUTS, Rehearsal

REHEARSALS = [pytest.param(name, marks=pytest.mark.lengthy if name == CI_LAYOUT else THOROUGH) for name in LAYOUTS]


@pytest.fixture(scope="session")
def this_machine():
    if os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("these tests measure one GPU, so they cannot run side by side: use scripts/test.sh --gpu")
    try:
        return find_machine(os.environ)
    except NoGpu as reason:
        pytest.skip(str(reason))


@pytest.fixture(params=[pytest.param("gpu", marks=ON_THE_GPU), *REHEARSALS])
def rehearsal(request, tmp_path):
    """None on the real GPU."""
    if request.param == "gpu":
        yield None
        return
    made = Rehearsal(tmp_path / "torch", request.getfixturevalue("nvml"), LAYOUTS[request.param])
    yield made
    made.close()


@pytest.fixture
def gpu(request, rehearsal):
    machine = find_machine(rehearsal.environ) if rehearsal else request.getfixturevalue("this_machine")
    print(f"{machine.python}: {machine.cuda}")
    watched = WatchedGpu(machine)
    print(watched.before)
    yield watched
    watched.monitor.stop()
