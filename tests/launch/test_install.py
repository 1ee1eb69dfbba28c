import os
import sys

import pytest

from vguard.core.exits import Refusal
from vguard.launch.install import Install, find_vllm, inspect_install

SITE = "lib/python3.12/site-packages"
MODULE = "vllm.entrypoints.openai.api_server"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def package(site, version, name="vllm"):
    write(site / f"{name}-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def prefix(root, version=None):
    """A Python that is not a virtual environment, as conda or a distribution lays it out. Nothing in it can run."""
    write(root / "bin/python3.12")
    (root / "bin/python").symlink_to("python3.12")
    write(root / "bin/vllm", f"#!{root}/bin/python\n")
    if version:
        package(root / SITE, version)
    return root


def venv(root, base, version=None, system=False):
    write(root / "pyvenv.cfg", f"home = {base}/bin\ninclude-system-site-packages = {system}\nversion = 3.12.3\n")
    write(root / "bin/vllm", f"#!{root}/bin/python\n")
    (root / "bin/python").symlink_to(base / "bin/python")
    if version:
        package(root / SITE, version)
    return root


def version(*command, **env):
    return inspect_install([str(word) for word in command], {k: str(v) for k, v in env.items()}).version_text


@pytest.fixture
def base(tmp_path):
    return prefix(tmp_path / "base", "0.9.0")


def test_a_virtual_environment_is_not_mistaken_for_the_python_it_links_to(tmp_path, base):
    assert version(base / "bin/vllm", "serve") == "0.9.0"
    assert version(venv(tmp_path / "own", base, "0.11.2+cu128") / "bin/vllm", "serve") == "0.11.2+cu128"
    assert version(venv(tmp_path / "bare", base) / "bin/vllm", "serve") is None
    assert version(venv(tmp_path / "open", base, system=True) / "bin/vllm", "serve") == "0.9.0"


@pytest.mark.parametrize(
    "head",
    [
        "#!/usr/bin/env python\n",
        "#!/usr/bin/env -S python -u\r\n",
        "#!/bin/sh\n'''exec' '{root}/bin/python' \"$0\" \"$@\"\n' '''\n",
        "#!/bin/sh\n'''exec' \"$(dirname -- \"$(realpath -- \"$0\")\")\"/'python' \"$0\" \"$@\"\n' '''\n",
    ],
)
def test_first_lines(tmp_path, base, head):
    root = venv(tmp_path / "with space [x]", base, "0.20.0")
    (tmp_path / "vllm").symlink_to(write(root / "bin/vllm", head.replace("{root}", str(root))))
    assert version(tmp_path / "vllm", "serve", PATH=root / "bin") == "0.20.0"


def test_a_shell_script_or_a_missing_program_tells_nothing(tmp_path, base):
    script = write(base / "bin/vllm", '#!/bin/sh\nexec /elsewhere/vllm "$@"\n')
    assert inspect_install([script, "serve"], {}) == Install(script)
    assert inspect_install(["vllm", "serve"], {"PATH": str(tmp_path)}) == Install()
    assert Install(script).has_package("ray") is None


def test_search_order(tmp_path, base):
    package(tmp_path / "home/.local" / SITE, "0.10.0")
    package(tmp_path / "home/.local/lib/python3.10/site-packages", "0.8.1")
    package(tmp_path / "extra", "0.12.0")
    command, home = (base / "bin/vllm", "serve"), tmp_path / "home"
    assert version(*command, HOME=home) == "0.10.0"
    assert version(*command, HOME=home, PYTHONNOUSERSITE=1) == "0.9.0"
    assert version(*command, HOME=home, PYTHONPATH=tmp_path / "extra") == "0.12.0"


def test_debian_layout(tmp_path):
    usr = prefix(tmp_path / "usr")
    package(usr / "local/lib/python3.12/dist-packages", "0.35.0")
    assert version(usr / "bin/vllm", "serve") == "0.35.0"


def test_a_checkout_that_shadows_the_installed_package(tmp_path, base):
    write(tmp_path / "src/vllm/__init__.py")
    assert version(base / "bin/vllm", "serve", PYTHONPATH=tmp_path / "src") is None
    write(tmp_path / "src/vllm/_version.py", "__version__: str\n__version__ = version = '0.30.1.dev4'\n")
    assert version(base / "bin/vllm", "serve", PYTHONPATH=tmp_path / "src") == "0.30.1.dev4"


def test_an_editable_install(tmp_path, base):
    root = venv(tmp_path / "env", base)
    write(root / SITE / "easy-install.pth", f"import sys\n{tmp_path / 'src'}\n")
    write(tmp_path / "src/vllm.egg-info/PKG-INFO", "Name: vllm\nVersion: 0.8.5\n")
    assert version(root / "bin/vllm", "serve") == "0.8.5"


def test_two_versions_side_by_side_are_no_answer_and_a_similar_name_is_not_vllm(base):
    package(base / SITE, "1.0", "vllm_omni")
    assert version(base / "bin/vllm", "serve") == "0.9.0"
    package(base / SITE, "0.10.0")
    assert version(base / "bin/vllm", "serve") is None


def test_commands(tmp_path, base, monkeypatch):
    project = tmp_path / "project"
    write(project / "pyproject.toml")
    venv(project / ".venv", base, "0.30.0")
    monkeypatch.chdir(project)
    path = base / "bin"
    assert version("python", "-m", MODULE, PATH=path) == "0.9.0"
    assert version("python", "launcher.py", PATH=path) == "0.9.0"
    assert version("nice", "-n", "5", "vllm", "serve", PATH=path) == "0.9.0"
    assert version("env", f"PATH={project}/.venv/bin", "vllm", "serve", PATH=path) == "0.30.0"
    assert version("uv", "run", "vllm", "serve", PATH=path) == "0.30.0"
    assert version("uv", "run", "--no-sync", "python", "-m", MODULE, PATH=path) == "0.30.0"
    assert version("uv", "run", "-m", MODULE, PATH=path) == "0.30.0"
    assert version("uv", "run", "--with", "vllm==0.12", "vllm", "serve", PATH=path) is None
    assert version("conda", "run", "-n", "other", "vllm", "serve", PATH=path) is None
    assert version("docker", "run", "image", path / "vllm", "serve", PATH=path) is None


def test_has_package(base):
    package(base / SITE, "2.61.0", "ray")
    write(base / SITE / "single.py")
    install = inspect_install([str(base / "bin/vllm"), "serve"], {})
    assert [install.has_package(name) for name in ("ray", "single", "absent")] == [True, True, False]


def test_vllm_beside_vguard_comes_before_path(tmp_path, base, monkeypatch):
    monkeypatch.setattr(sys, "argv", [write(tmp_path / "own/vguard")])
    env = {"PATH": str(base / "bin")}
    assert find_vllm(None, env) == str(base / "bin/vllm")
    os.symlink("vguard", tmp_path / "own/vllm")
    assert find_vllm(None, env) == str(base / "bin/vllm")
    os.unlink(tmp_path / "own/vllm")
    beside = write(tmp_path / "own/vllm")
    assert find_vllm(None, env) == beside
    assert find_vllm("vllm", env) == str(base / "bin/vllm")


@pytest.mark.parametrize(
    ("override", "problem"),
    [(None, "not found beside vguard"), ("./no", "was not found"), (".", "is a folder"), ("./file", "not executable")],
)
def test_not_found(tmp_path, monkeypatch, override, problem):
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "vguard")])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match=problem) as refusal:
        find_vllm(override, {"PATH": str(tmp_path)})
    assert refusal.value.status == 127
