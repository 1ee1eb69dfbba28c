"""The state folder in every condition."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.store.support import HISTORY, INCIDENT, STATUS
from tests.support import ROOT
from vguard.core.exits import Refusal
from vguard.core.failure import Evidence
from vguard.store import codec, discovery, incidents, paths


def numbered(number):
    return replace(INCIDENT, id=f"20260101-{number:06}")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("umask", [0, 0o077])
def test_only_the_status_is_public_and_it_quotes_no_log(open_store, umask):
    old = os.umask(umask)
    try:
        store = open_store()
        store.save_history(HISTORY)
        store.save_incident(INCIDENT)
        store.save_status(STATUS)
    finally:
        os.umask(old)
    modes = {path.name: mode(path) for path in [store.folder, *store.folder.rglob("*")]}
    private = dict.fromkeys(["lock", "history.json", f"{INCIDENT.id}.json"], 0o600)
    assert modes == {"8000": 0o755, "status.json": 0o644, "incidents": 0o700, **private}
    assert "CUDA out of memory" not in (store.folder / "status.json").read_text()


def test_incidents_are_bounded_in_number_even_if_the_clock_goes_back(open_store):
    store = open_store()
    for number in [*range(1, incidents.KEPT + 3), 0]:
        store.save_incident(numbered(number))
    kept = [incident.id for incident in store.recent_incidents(1000)]
    assert kept == [numbered(number).id for number in [0, *range(4, incidents.KEPT + 3)]]


def test_an_incident_is_bounded_in_size_and_keeps_its_first_evidence(open_store):
    store = open_store()
    huge = "é\udc80" * 20000
    evidence = (INCIDENT.evidence[0], *[Evidence(1, huge)] * 30)
    store.save_incident(replace(INCIDENT, summary=huge, evidence=evidence, details=("frame",) * 5000))
    assert (store.folder / f"incidents/{INCIDENT.id}.json").stat().st_size <= incidents.LARGEST
    [read] = store.recent_incidents(1)
    assert (read.evidence[0], read.command) == (INCIDENT.evidence[0], INCIDENT.command)
    assert read.details[-1].endswith("more lines cut]")


def test_a_second_vguard_is_refused_until_the_first_is_gone(open_store):
    first = open_store()
    with pytest.raises(Refusal, match=f"pid {os.getpid()}") as refusal:
        open_store()
    assert refusal.value.status == 75
    assert open_store(name="8001").folder != first.folder
    first.close()
    assert open_store().folder == first.folder


def test_a_folder_that_another_host_holds_is_left_to_it(tmp_path, open_store, warnings):
    theirs = open_store()
    (theirs.folder / "lock").write_bytes(codec.dump({"host": "elsewhere", "pid": 1}))
    ours = open_store()
    assert ours.folder == paths.host_folder(tmp_path / "state", "8000")
    assert "elsewhere" in warnings[0]
    for name in ("8000", None):
        assert [found.folder for found in discovery.find([tmp_path / "state"], name, {})] == [ours.folder]
    theirs.close()
    with pytest.raises(Refusal):
        open_store()


def test_any_name_is_one_folder_inside_the_root(tmp_path, open_store):
    names = ["..", "../up", "a/b", "a_b", "a b", "x" * 300, "\udc80", "a@b"]
    folders = {open_store(name=name).folder for name in names}
    assert folders == set((tmp_path / "state").iterdir())
    assert len(folders) == len(names)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "deep": lambda path: path.write_bytes(b"[" * 100000),
    "mistyped": lambda path: path.write_bytes(codec.dump({"steps": 1, "id": 1, "name": 1})),
    "newer": lambda path: path.write_bytes(b'{"format": 2}'),
    "folder": lambda path: (path.mkdir(), (path / "inner").touch()),
    "pipe": os.mkfifo,
    "loop": lambda path: path.symlink_to(path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_reported_and_lose_no_other_incident(open_store, warnings, damage):
    store = open_store()
    store.save_incident(numbered(1))
    store.close()
    (store.folder / "lock").unlink()
    for name in ("lock", "status.json", "history.json", f"incidents/{numbered(2).id}.json"):
        DAMAGE[damage](store.folder / name)
    assert discovery.look(store.folder).summary.state == "stopped"
    store = open_store()
    assert (store.load_history(), store.recent_incidents(9)) == (None, [numbered(1)])
    assert len(warnings) == 2
    store.save_history(HISTORY)
    store.save_incident(numbered(3))
    store.save_status(STATUS)
    assert (store.load_history(), store.recent_incidents(9)) == (HISTORY, [numbered(1), numbered(3)])
    assert discovery.look(store.folder).summary.state == "serving"


def test_a_full_disk_loses_nothing_and_is_caught_up_with(open_store, warnings, disk):
    store = open_store(disk.path)
    store.save_incident(numbered(1))
    store.save_status(STATUS)
    disk.fill()
    store.save_incident(replace(numbered(1), summary="rewritten"))
    store.save_incident(numbered(2))
    store.save_history(HISTORY)
    store.save_status(replace(STATUS, state="restarting"))
    assert len(warnings) == 1
    assert "No space left" in warnings[0]
    assert incidents.load(store.folder, 9, pytest.fail) == [numbered(1)]
    assert discovery.look(store.folder).summary.state != "serving"
    disk.free()
    store.save_status(replace(STATUS, state="restarting"))
    assert [incident.id for incident in incidents.load(store.folder, 9, pytest.fail)] == [
        numbered(1).id,
        numbered(2).id,
    ]
    assert (store.load_history(), discovery.look(store.folder).summary.state) == (HISTORY, "restarting")


def test_a_read_only_folder_is_still_read_and_locked(open_store, warnings, disk):
    store = open_store(disk.path)
    store.save_history(HISTORY)
    store.close()
    disk.make_read_only()
    store = open_store(disk.path)
    store.save_incident(INCIDENT)
    assert (store.load_history(), store.recent_incidents(1), len(warnings)) == (HISTORY, [INCIDENT], 1)
    with pytest.raises(Refusal):
        open_store(disk.path)


def test_a_root_that_is_a_file_is_survived(tmp_path, open_store, warnings):
    (tmp_path / "state").write_text("mine")
    store = open_store()
    store.save_status(STATUS)
    assert (store.load_history(), store.recent_incidents(1), len(warnings)) == (None, [], 1)
    assert (tmp_path / "state").read_text() == "mine"


def test_a_folder_that_is_removed_is_made_and_locked_again(open_store):
    store = open_store()
    store.save_status(STATUS)
    shutil.rmtree(store.folder.parent)
    store.save_status(STATUS)
    assert discovery.look(store.folder).running
    with pytest.raises(Refusal):
        open_store()


WRITER = """
import dataclasses, os, pathlib, signal, sys
from tests.store.support import HISTORY, INCIDENT, STATUS
from vguard.report.console import log_to
from vguard.store.instance import InstanceStore

def write_all(store, mark):
    store.save_incident(dataclasses.replace(INCIDENT, summary=mark))
    store.save_history(dataclasses.replace(HISTORY, fingerprint=mark))
    store.save_status(dataclasses.replace(STATUS, stage=mark))

def die_at(count):
    def profile(frame, event, function):
        nonlocal count
        if event == "c_return" and frame.f_code.co_filename.endswith("files.py") and (count := count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    return profile

log_to(sys.exit, "warning")
for count in range(1000):
    if os.fork() == 0:
        store = InstanceStore.open(pathlib.Path(sys.argv[1]), str(count), {})
        store.save_incident(dataclasses.replace(INCIDENT, id="0-earlier"))
        write_all(store, "old")
        sys.setprofile(die_at(count))
        write_all(store, "new")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def test_sigkill_after_any_call_of_a_write_leaves_the_old_or_the_new(tmp_path, open_store, warnings):
    subprocess.run([sys.executable, "-c", WRITER, tmp_path / "state"], cwd=ROOT, check=True)
    seen, drafts = set(), 0
    for folder in list((tmp_path / "state").iterdir()):
        drafts += len(list(folder.rglob(".draft-*")))
        assert discovery.look(folder).summary.state == "failed"
        store = open_store(name=folder.name)
        earlier, rewritten = store.recent_incidents(9)
        assert earlier == replace(INCIDENT, id="0-earlier")
        seen.add((rewritten.summary, store.load_history().fingerprint))
        assert not list(folder.rglob(".draft-*"))
    assert seen == {("old", "old"), ("new", "old"), ("new", "new")}
    assert drafts > 3
    assert warnings == []


def test_the_default_root_is_the_first_that_can_be_written(tmp_path, open_store, warnings):
    environ = {name: str(tmp_path / name) for name in ("STATE_DIRECTORY", "XDG_STATE_HOME", "HOME")}
    environ["TMPDIR"] = str(tmp_path)
    temporary = tmp_path / f"vguard-{os.geteuid()}"
    expected = ["STATE_DIRECTORY", "XDG_STATE_HOME/vguard", "HOME/.local/state/vguard", temporary]
    for name, root in zip(list(environ), expected, strict=True):
        assert open_store(None, environ=environ).folder == tmp_path / root / "8000"
        del environ[name]
    assert (mode(temporary), warnings) == (0o700, [])
    assert open_store(None, "9", {"HOME": "/dev/null", "TMPDIR": str(tmp_path)}).folder == temporary / "9"
    assert "/dev/null" in warnings[0]


def test_a_temporary_folder_that_others_can_write_is_not_used(tmp_path, open_store, warnings):
    environ = {"TMPDIR": str(tmp_path)}
    store = open_store(None, environ=environ)
    store.save_history(HISTORY)
    store.close()
    store.folder.parent.chmod(0o777)
    store = open_store(None, environ=environ)
    store.save_status(STATUS)
    assert store.load_history() is None
    assert not (store.folder / "status.json").exists()
    assert discovery.find([store.folder.parent], None, environ) == []
    assert "not private" in warnings[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
def test_a_reset_by_root_leaves_the_files_to_their_owner(open_store):
    store = open_store()
    store.save_history(HISTORY)
    store.save_status(STATUS)
    store.close()
    (store.folder / "lock").unlink()
    for path in (store.folder, *store.folder.iterdir()):
        os.chown(path, 65534, 65534)
    assert discovery.reset_history(store.folder, lambda history: replace(history, steps=())) == HISTORY
    assert [path.stat().st_uid for path in store.folder.iterdir()] == [65534] * 3
    assert store.load_history().degraded == ()


def test_a_status_that_is_being_replaced_never_reads_as_failed(open_store):
    store = open_store()
    store.save_status(STATUS)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [store.save_status(replace(STATUS, restarts=count)) for count in range(300)])
        states = {discovery.look(store.folder).summary.state}
        while not writer.done():
            states.add(discovery.look(store.folder).summary.state)
    assert (states, discovery.look(store.folder).summary.restarts) == ({"serving"}, 299)
