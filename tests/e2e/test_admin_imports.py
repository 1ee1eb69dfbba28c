"""The admin port's packages cost memory only when it is on, and never cost vLLM its start."""

import re

import pytest

from tests.support import free_port

PACKAGES = ("aiohttp", "prometheus_client")


@pytest.mark.parametrize("admin", [False, True])
def test_they_are_imported_only_for_the_admin_port(guard, admin):
    options = ["--admin", f"127.0.0.1:{free_port()}"] if admin else []
    running = guard.serve(options=options, env={"PYTHONPROFILEIMPORTTIME": 1})
    running.wait_until_serving()
    assert running.stop() == 0
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", running.stderr, re.MULTILINE))
    assert [package in imported for package in PACKAGES] == [admin, admin]


@pytest.mark.parametrize("package", PACKAGES)
def test_a_broken_one_is_reported_and_vllm_serves(guard, tmp_path, package):
    (tmp_path / "broken").mkdir()
    (tmp_path / f"broken/{package}.py").write_text("raise ImportError('built for another Python')")
    running = guard.serve(options=["--admin", f"127.0.0.1:{free_port()}"], env={"PYTHONPATH": tmp_path / "broken"})
    running.wait_until_serving()
    assert "built for another Python" in running.wait_for_line("--admin is off")
    assert running.complete().status_code == 200
    assert running.stop() == 0
