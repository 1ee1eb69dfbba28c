import gc
import os

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.nvml import nvml, nvml_library  # noqa: F401
from tests.standin.install import StandIn
from tests.support import ROOT, console_lines
from tests.support.guard import Guard
from tests.support.real import RealVllm

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports and collects all tests, which leaves much for the garbage collector to search in vain."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real") or item.get_closest_marker("install"):
            item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture
def said():
    """vguard's own lines, from code that runs in the test's process."""
    lines = []
    with console_lines(lines):
        yield lines


@pytest.fixture
def standin(tmp_path):
    """The stand-in, installed as vLLM 0.35.0."""
    installed = StandIn(tmp_path / "vllm")
    yield installed
    installed.clean_up()


@pytest.fixture
def guard(tmp_path, standin):
    """vguard in front of the stand-in."""
    guard = Guard(tmp_path, standin.executable)
    yield guard
    guard.clean_up()


@pytest.fixture(scope="session")
def real(request):
    """The vLLM in VGUARD_TEST_VLLM. Under `on_releases`, another release is in that folder's name plus `-VERSION`."""
    home = os.environ.get("VGUARD_TEST_VLLM")
    if not home:
        pytest.skip("needs real vLLM: run scripts/test.sh --real")
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        pytest.fail("real vLLM runs only on a loopback-only network: use tests/cpu_vllm/isolated.sh")
    os.environ.setdefault("PYTHONPATH", str(ROOT / "tests/cpu_vllm/quick-imports"))
    main = RealVllm(home)
    if (version := getattr(request, "param", main.version)) == main.version:
        return main
    if not os.path.isdir(f"{home}-{version}"):
        pytest.skip(f"needs vLLM {version}: run scripts/test.sh --all")
    return RealVllm(f"{home}-{version}")


@pytest.fixture
def real_guard(tmp_path, real):
    """vguard in front of real vLLM."""
    guard = Guard(tmp_path, real.executable)
    yield guard
    guard.clean_up()
