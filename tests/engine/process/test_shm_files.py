import contextlib
import os
import subprocess
from pathlib import Path

from vguard.engine.process.shm_files import ShmFiles, unused_queues


@contextlib.contextmanager
def queue_with_user():
    path = Path(f"/dev/shm/psm_{os.urandom(6).hex()}")
    with path.open("wb") as file:
        user = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    try:
        yield path, user
    finally:
        user.communicate()
        path.unlink(missing_ok=True)


def test_a_ray_workers_file_goes_though_the_worker_is_not_gone_yet():
    files = ShmFiles()
    with queue_with_user() as (ours, worker), queue_with_user() as (theirs, stranger):
        files.workers = {worker.pid}
        files.note([], thorough=True)
        files.remove()
        assert (ours.exists(), theirs.exists()) == (False, True)
        assert str(theirs) not in unused_queues()
        stranger.kill()
        stranger.wait()
        assert str(theirs) in unused_queues()
