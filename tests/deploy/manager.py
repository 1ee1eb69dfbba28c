"""A real systemd that can touch nothing: a user manager, with no privileges, in a sandbox with no real cgroups."""

import contextlib
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.deploy.sandbox import STRANGER, init_of, inside, sandbox
from tests.deploy.tools import succeed, tool
from tests.support import wait_for

SYSTEMD = "/lib/systemd/systemd"
# StateDirectory= then lies where the system's manager puts it. Before systemd 254 it follows the config folder.
ENV = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "XDG_RUNTIME_DIR": "/run/user",
    "XDG_STATE_HOME": "/var/lib",
    "XDG_CONFIG_HOME": "/var/lib",
}


class Manager:
    """Runs the units in `folder`/units.

    Its cgroups are plain folders, which systemd takes for the first cgroup version. So it follows and signals a
    service's main process as ever, but cannot find the others: whatever ends them is vguard.
    """

    def __init__(self, folder, service):
        self._systemctl = tool("systemctl")
        if ":name=systemd:" not in Path("/proc/self/cgroup").read_text():
            pytest.skip("needs a kernel with a name=systemd cgroup hierarchy, or else write access to real cgroups")
        (folder / "units/default.target").write_text("[Unit]\n")
        for group in (
            "",
            "init.scope",
            "app.slice",
            "app.slice/app-vguard.slice",
            f"app.slice/app-vguard.slice/{service}",
        ):
            (folder / "cgroup" / group).mkdir(exist_ok=True)
            (folder / "cgroup" / group / "cgroup.procs").symlink_to("/dev/null")
        self.log = folder / "systemd.log"
        self.log.touch()
        mounts = ["--unshare-net", "--unshare-cgroup", "--bind", folder / "cgroup", "/sys/fs/cgroup/systemd"]
        mounts += ["--dir", "/run/systemd/system", "--perms", "0777", "--dir", "/run/user"]
        mounts += ["--perms", "0777", "--tmpfs", "/var/lib"]
        # As PID 1 it would take itself for the system's manager.
        command = [*sandbox(folder, *mounts), "sh", "-c", f"{SYSTEMD} --user --log-target=console & wait"]
        with open(self.log, "ab") as log:
            env = {**ENV, "SYSTEMD_UNIT_PATH": f"{folder}/units:", "SYSTEMD_GENERATOR_PATH": "/nonexistent"}
            self._process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.service = service
        self.init = init_of(self._process.pid)

    def wait_until_up(self):
        def is_up():
            assert self._process.poll() is None, self.log.read_text()
            return Path(f"/proc/{self.init.pid}/root/run/user/systemd/private").exists()

        wait_for(is_up, "systemd's socket")

    def systemctl(self, *words):
        return succeed(*inside(self.init, STRANGER), self._systemctl, "--user", *words, self.service, env=ENV)

    def show(self):
        return dict(line.split("=", 1) for line in self.systemctl("show").splitlines())

    def wait_for(self, **wanted):
        """The service's properties, once they include `wanted`."""
        return wait_for(lambda: (now := self.show()).items() >= wanted.items() and now, f"the unit to show {wanted}")

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()  # the kernel ends the rest of the namespace
        self._process.wait()
        print(self.log.read_text())
