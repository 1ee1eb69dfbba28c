import os
import socket
from dataclasses import replace

import pytest

from tests.preflight import GIB, gpus, launch
from tests.support import free_port
from vguard.core.failure import Cause
from vguard.core.launch import Endpoint
from vguard.host.facts import gather_facts
from vguard.host.files import missing_files
from vguard.host.memory import memory_held, memory_limit, memory_room, oom_kills, shm_space
from vguard.host.obstacles import gpu_obstacle, model_obstacle, port_obstacle, socket_blocked, stale_socket
from vguard.launch.install import inspect_install

NO_INSTALL = inspect_install(["/nowhere/vllm", "serve"], {})


@pytest.fixture
def bound():
    """A socket bound as vLLM to 0.24 binds it."""
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("127.0.0.1", free_port()))
        yield server


def test_a_shared_port_is_in_use_and_its_holder_is_named(bound):
    bound.listen()
    address = Endpoint("127.0.0.1", bound.getsockname()[1])
    obstacle = port_obstacle(address)
    assert (obstacle.cause, obstacle.certain) == (Cause.PORT_IN_USE, True)
    assert f"PID {os.getpid()}" in obstacle.text
    assert port_obstacle(replace(address, host="127.0.0.2")) is None
    assert port_obstacle(replace(address, listens=False)) is None


def test_a_vllm_that_is_still_starting_is_seen(bound):
    obstacle = port_obstacle(Endpoint("127.0.0.1", bound.getsockname()[1]))
    assert (obstacle.cause, obstacle.certain) == (Cause.PORT_IN_USE, False)


def test_connections_that_linger_after_a_server_are_no_obstacle(bound):
    bound.listen()
    address = bound.getsockname()
    with socket.create_connection(address):
        bound.accept()[0].close()
    bound.close()
    assert port_obstacle(Endpoint(*address)) is None


def test_a_socket_file_is_stale_only_once_its_holder_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # keeps the path short
    address = Endpoint(uds="s")
    assert (stale_socket("s"), port_obstacle(address)) == (False, None)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("s")
        for _ in ("starting", "listening"):
            assert not stale_socket("s")
            assert port_obstacle(address).cause == Cause.PORT_IN_USE
            server.listen()
    assert (stale_socket("s"), port_obstacle(address), socket_blocked("s")) == (True, None, None)


def test_paths_where_no_socket_can_be_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert not stale_socket("file")
    assert "not a socket" in socket_blocked("file")
    assert "folder" in socket_blocked("absent/s")
    assert "longer" in socket_blocked("s" * 108)
    assert socket_blocked("s" * 107) is None


@pytest.mark.parametrize(
    ("args", "version", "used", "certain"),
    [
        ("", "0.20.0", 0, None),
        ("--gpu-memory-utilization 1", "0.20.0", 0.5, None),  # the driver's own
        ("", "0.20.0", 5, None),
        ("", "0.20.0", 10, True),
        ("--gpu-memory-utilization 0.4", "0.20.0", 40, None),
        ("", "0.9.0", 10, False),
        ("", None, 70, False),
        ("", "0.35.0", 10, None),  # the extensible cache takes what is free
        ("", "0.35.0", 70, False),
        ("--kv-cache-memory-bytes 1G", "0.35.0", 10, True),
        ("--load-format ipc_cache", "0.33.0", 70, False),
        ("--distributed-executor-backend ray", "0.20.0", 70, None),
    ],
)
def test_a_neighbour_on_the_gpu(args, version, used, certain):
    cards = gpus(used=int(used * GIB), free=int((80 - used) * GIB))["gpus"]
    obstacle = gpu_obstacle(launch(args, version), cards)
    assert (obstacle and obstacle.certain) == certain


def test_a_preload_daemon_is_no_neighbour():
    cards = gpus(used=60 * GIB, free=20 * GIB, preloaded=60 * GIB)["gpus"]
    assert gpu_obstacle(launch("", "0.33.0"), cards) is None


def test_a_faulted_gpu():
    assert gpu_obstacle(launch(), gpus(fault="it is lost")["gpus"]).cause == Cause.GPU_HARDWARE


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        ("/nowhere/m", True),
        ("./nowhere", True),
        ("~/m", True),
        ("a/b/c", True),
        ("/", False),
        ("org/name", False),
        ("org/name/file.gguf", False),
        ("org/name:Q4_K_M", False),
        ("s3://bucket/a/b", False),
    ],
)
def test_only_what_must_be_a_path_can_be_missing(model, missing):
    assert (model_obstacle(launch(model=model)) is not None) == missing
    assert model_obstacle(launch("--hf-config-path org/name", model=model)) is None


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--chat-template gone.jinja", {"--chat-template": ("gone.jinja",)}),
        ("--chat-template '{{ messages }}'", {}),
        ("--chat-template template_chatml.jinja", {}),
        (f"--chat-template {__file__}", {}),
        ("--ssl-certfile gone.pem", {"--ssl-certfile": ("gone.pem",)}),
        ("--tokenizer org/name", {}),
        ("--lora-modules a=/gone b=org/name", {"--lora-modules": ("/gone",)}),
    ],
)
def test_missing_files(args, expected):
    assert missing_files(launch(args), NO_INSTALL) == expected


def cgroups(tmp_path, membership, mount, files):
    """A /proc/self whose cgroups are mounted in the test's folder."""
    top = tmp_path / "sys fs"
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/a rw\n" + mount.format(str(top).replace(" ", r"\040"))
    )
    return tmp_path


def test_cgroup_v2_takes_the_tightest_limit_above_it(tmp_path):
    files = {"a/memory.max": "1000\n", "a/b/memory.max": "max\n", "a/b/memory.events": "oom 9\noom_kill 2\n"}
    proc = cgroups(tmp_path, "0::/a/b\n", "2 1 0:2 / {} rw shared:4 - cgroup2 cgroup2 rw", files)
    assert (memory_limit(proc), oom_kills(proc)) == (1000, 2)


@pytest.mark.parametrize("root", ["/docker/x", "/"])
def test_cgroup_v1_in_a_container(tmp_path, root):
    files = {"memory.limit_in_bytes": "2000\n", "memory.oom_control": "oom_kill_disable 0\noom_kill 3\n"}
    proc = cgroups(tmp_path, "4:memory:/docker/x\n0::/\n", f"2 1 0:2 {root} {{}} rw - cgroup cgroup rw,memory", files)
    assert (memory_limit(proc), oom_kills(proc)) == (2000, 3)


@pytest.mark.parametrize(
    ("membership", "kind", "files"),
    [
        (
            "0::/a/b",
            "cgroup2 cgroup2 rw",
            {
                "a/b/memory.max": "9000",
                "a/b/memory.current": "1000",
                "a/memory.max": "10000",
                "a/memory.current": "9900",
                "a/memory.stat": "file 5000\nshmem 1100\nactive_file 900\ninactive_file 2900\nslab_reclaimable 100\n",
            },
        ),
        (
            "4:memory:/",
            "cgroup cgroup rw,memory",
            {
                "memory.limit_in_bytes": "10000",
                "memory.usage_in_bytes": "9900",
                "memory.stat": "active_file 1\ntotal_cache 5000\ntotal_active_file 900\ntotal_inactive_file 3000\n",
            },
        ),
    ],
)
def test_the_page_cache_is_room_and_shared_memory_is_not(tmp_path, membership, kind, files):
    (tmp_path / "self").mkdir()
    proc = cgroups(tmp_path / "self", membership, f"2 1 0:2 / {{}} rw - {kind}", files)
    assert memory_room(proc) == 4000
    (tmp_path / "meminfo").write_text("MemFree:   1 kB\nMemAvailable:   3 kB\n")
    assert memory_room(proc) == 3072


def test_memory_that_processes_hold_leaves_out_files_and_counts_shared_memory_once(tmp_path):
    for pid in ("1", "2"):
        (tmp_path / pid).mkdir()
        (tmp_path / pid / "status").write_text("RssAnon: 10 kB\nRssFile: 900 kB\nRssShmem:\t 5 kB\nVmSwap:\t 1 kB\n")
    assert memory_held([1, 2, 3], tmp_path / "self") == 27 * 1024


def test_no_limit_and_no_cgroup(tmp_path):
    assert (memory_limit(tmp_path), oom_kills(tmp_path), shm_space(str(tmp_path / "absent"))) == (None, None, None)
    files = {"memory.limit_in_bytes": "9223372036854771712\n"}
    assert memory_limit(cgroups(tmp_path, "4:memory:/\n", "2 1 0:2 / {} rw - cgroup cgroup rw,memory", files)) is None


def test_a_cgroup_that_could_not_be_read_is_looked_for_again(tmp_path):
    assert oom_kills(tmp_path) is None
    cgroups(tmp_path, "0::/\n", "2 1 0:2 / {} rw - cgroup2 cgroup2 rw", {"memory.events": "oom_kill 2\n"})
    assert oom_kills(tmp_path) == 2


def test_a_read_that_never_returns_is_given_up(tmp_path):
    (tmp_path / "models--org--name/refs").mkdir(parents=True)
    stuck = tmp_path / "models--org--name/refs/main"
    os.mkfifo(stuck)
    subject = launch(env={"HF_HUB_CACHE": str(tmp_path), "VLLM_TARGET_DEVICE": "cpu"}, model="org/name")
    assert gather_facts(subject, NO_INSTALL, timeout=0.2).model_unknown == "no answer came within 0.2 s"
    stuck.write_text("")  # lets the reader go
