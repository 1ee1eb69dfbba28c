"""The host's limit on processes and threads is reached for a while. It does not bind root, hence the sandbox."""

import os
import resource
import signal
import subprocess

from tests.deploy.sandbox import STRANGER, as_user, init_of, sandbox


class Limited:
    def __init__(self, guard, *options):
        self.guard, self.wrap = guard, sandbox(guard.folder, own_pids=False)
        self.running = guard.serve(options=options, wrap=self.wrap)
        self.running.wait_until_serving()
        self.pid = init_of(self.running.pid).pid

    def limit(self, count):
        subprocess.run([*as_user(STRANGER), "prlimit", f"--pid={self.pid}", f"--nproc={count}:"], check=True)

    def lift(self):
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        self.limit("unlimited" if hard == resource.RLIM_INFINITY else hard)


def test_a_crash_at_the_limit_is_recovered_from_once_it_is_lifted(guard, standin):
    limited = Limited(guard)
    running = limited.running
    limited.limit(1)
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    running.wait_for_line("process limit")
    limited.lift()
    running.wait_until_serving(2)
    assert running.said("cause: silent_death")
    assert running.complete().status_code == 200
    assert guard.run("restart", wrap=limited.wrap).returncode == 0
    running.wait_until_serving(3)
    assert "Traceback" not in running.stderr
