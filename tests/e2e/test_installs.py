"""vguard as users install it. These tests need a package index."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import httpx
import psutil
import pytest

from tests.deploy.image import Image
from tests.deploy.tools import succeed
from tests.standin.endings import GPU_OOM
from tests.support import ROOT, free_port, is_running
from tests.support.guard import Guard, Running
from tests.support.real import START_TIMEOUT, RealVllm, titled

pytestmark = pytest.mark.install


def wheel(folder):
    # By way of the source distribution, as a release is built.
    succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def repository(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    return f"git+file://{ROOT}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installed_vguard_does_the_main_job(source, standin, tmp_path):
    # Into vLLM's environment, where vguard must find it with no help.
    succeed(sys.executable, "-m", "pip", "--python", standin.python, "install", source(tmp_path / "dist"), cwd=tmp_path)
    guard, port, vguard = Guard(tmp_path), free_port(), str(standin.bin / "vguard")
    env = guard.environment({"PATH": os.defpath, "PYTHONPATH": None})

    def run(*words):
        return subprocess.run([vguard, *map(str, words)], env=env, cwd=tmp_path, capture_output=True, text=True)

    home = succeed(standin.python, "-c", "import vguard; print(vguard.__file__)", env=env, cwd=tmp_path)
    assert home.startswith(str(standin.site))
    assert run("--version").stdout.splitlines()[-1] == "0.35.0"
    refused = run("serve", "m", "--no-enable-chunked-prefill", "--max-num-batched-tokens=512", "--max-model-len=1024")
    assert (refused.returncode, standin.starts) == (78, [])

    admin = f"127.0.0.1:{free_port()}"
    running = Running(
        guard, [vguard, "--admin", admin, "--standby", "serve", "some/model", "--port", str(port)], env, port
    )
    try:
        running.wait_for_line("standby ready")  # so the hooks were installed, with their entry point
        standin.crash(GPU_OOM, standin.starts[0])
        running.wait_until_serving(2)
        assert running.complete().status_code == 200
        assert running.said("cause: gpu_oom")
        assert any(word.startswith("--gpu-memory-utilization=") for word in standin.starts[2]["argv"])
        assert "vguard_degraded 1" in httpx.get(f"http://{admin}/metrics", trust_env=False, timeout=60).text
        running.wait_until(lambda: run("status").returncode == 0, "the status")
        assert "gpu_oom" in run("explain", running.out_path).stdout
        assert running.stop() == 0
    finally:
        running.clean_up()


@pytest.fixture
def base_image(tmp_path):
    """A copy of the real vLLM environment that shares its files. pip replaces files, and never writes into one."""
    home = os.environ.get("VGUARD_TEST_VLLM")
    if not home:
        pytest.skip("needs real vLLM: run scripts/test.sh --real")
    copy = tmp_path / "base"
    copy.mkdir()
    same_disk = copy.stat().st_dev == os.stat(home).st_dev
    succeed("cp", "-al" if same_disk else "-a", f"{home}/.", copy)
    script = copy / "bin/vllm"
    text = script.read_text()
    script.unlink()
    script.write_text(text.replace(str(Path(home).absolute()), str(copy)))
    script.chmod(0o755)
    yield RealVllm(copy)
    shutil.rmtree(copy)


def test_the_dockerfiles_steps_on_real_vllm(base_image, tmp_path):
    def packages():
        listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
        return set(succeed(base_image.python, "-I", "-c", listing).split())

    guard, image = Guard(tmp_path), Image(tmp_path / "image")
    env = guard.environment({"PATH": f"{base_image.bin}:{os.environ['PATH']}", **RealVllm.QUICK})
    before = packages()
    image.install(env)
    after = packages()
    assert before < after
    assert {"vllm", "vguard"} <= {package.partition("==")[0] for package in after}
    print("added:", *sorted(after - before))

    # vLLM gets a network with only loopback, so the client reaches it through a socket file.
    socket_file = str(tmp_path / "s")
    args = ["--model", str(base_image.gpt2), "--uds", socket_file, *RealVllm.ARGS]
    running = Running(guard, [ROOT / "tests/cpu_vllm/isolated.sh", *image.entrypoint, *args], env, 0)
    try:
        running.wait_until_serving(timeout=START_TIMEOUT)
        assert str(base_image.bin / "vguard") in psutil.Process(running.pid).cmdline()
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket_file), trust_env=False, timeout=120) as client:
            answer = client.post("http://localhost/v1/completions", json={"prompt": "Hello", "max_tokens": 4})
        assert answer.json()["choices"][0]["text"]
        running.wait_until(lambda: subprocess.run(image.healthcheck, env=env).returncode == 0, "a healthy container")
        (engine,) = titled(running, "EngineCore")
        assert running.stop() == 0
        assert not is_running(engine)
        assert subprocess.run(image.healthcheck, env=env).returncode == 1
    finally:
        running.clean_up()


def test_the_build_fails_if_it_would_change_a_package_of_the_base_image(tmp_path):
    venv.create(tmp_path / "base", with_pip=True)
    succeed(tmp_path / "base/bin/pip", "install", "tenacity==8.0.1")
    with pytest.raises(AssertionError, match=r"\ntenacity==8\.0\.1\n"):
        Image(tmp_path / "image").install({**os.environ, "PATH": f"{tmp_path}/base/bin:{os.defpath}"})
