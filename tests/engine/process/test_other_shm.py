"""Containers have a /dev/shm each, whose inodes are numbered alike."""

import subprocess
import sys

import pytest

OWN_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
HOLDER = "import os; file = open('/dev/shm/psm_a', 'w'); print(os.fstat(file.fileno()).st_ino, flush=True); input()"
REMOVER = """
import os
from vguard.engine.process.shm_files import ShmFiles
files = ShmFiles()
with open("/dev/shm/psm_b", "w") as file:
    files.note([os.getpid()])
    print(os.fstat(file.fileno()).st_ino)
files.remove()
print(os.listdir("/dev/shm"))
"""


def test_a_file_in_another_containers_shm_does_not_keep_ours():
    if subprocess.run([*OWN_SHM, "true"], capture_output=True).returncode:
        pytest.skip("needs root, for a mount namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*OWN_SHM, sys.executable, "-c", HOLDER], **pipes) as holder:
        theirs = holder.stdout.readline().strip()
        ours, left = subprocess.check_output([*OWN_SHM, sys.executable, "-c", REMOVER], text=True).split()
        holder.communicate("\n")
    if ours != theirs:
        pytest.skip("this kernel numbers the inodes of all tmpfs together")
    assert left == "[]"
