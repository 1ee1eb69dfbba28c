"""A vLLM that comes up prepared for a checkpoint."""

import os
import signal


def test_no_start_counts_as_serving_before_its_restore(guard, standin):
    standin.script({"plugin": "hangs", "checkpoint": True})
    running = guard.serve("--checkpoint-prepare-on-startup")
    for number, state in ((1, "starting"), (2, "restarting")):
        running.wait_for_line("serves only after POST /checkpoint/restore", number)
        running.wait_until(lambda: "/checkpoint/restore" in running.status()["reason"], "the status")
        assert running.status()["state"] == state
        assert len(running.said("vguard: serving")) == number - 1
        running.client.post("/checkpoint/restore").raise_for_status()
        running.wait_until_serving(number)
        os.kill(standin.starts[-1]["children"][0], signal.SIGKILL)
