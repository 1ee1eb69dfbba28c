"""The state folder across runs and releases of vguard.

The first release (62bda0e) wrote the sample. It ran the command below with the shield: two starts ran out of memory in
graph capture, a third did while serving, and one request was quarantined. The sample is never edited.
"""

import json
import os
import shutil

import pytest

from tests.standin.endings import engine_error
from tests.support import ROOT

SAMPLE = ROOT / "tests/fixtures/state-first-release"
SECRETS = {"remote_cache": "redis://default:aB3/xY9+q@cache", "pwd": "correcthorse"}
OOM_IN_CAPTURE = engine_error("torch.OutOfMemoryError: CUDA out of memory.", "capture_model", "exit 1")


@pytest.fixture
def run(guard, standin):
    guard.env.update(VGUARD_NAME="llama", PATH=f"{standin.bin}{os.pathsep}{os.environ['PATH']}")

    def run(secrets):
        """Serves the sample's command, and stops. Returns vguard's lines, and the arguments that vLLM served with."""
        config = json.dumps({"cudagraph_capture_sizes": [8, 16, 32, 64], "inductor_compile_config": secrets})
        command = ["vllm", "serve", "some/model", "--uds", "vllm.sock", "--api-key", "sesame-1234"]
        running = guard.start("--drain-timeout", "0", "run", "--", *command, "--compilation-config", config)
        running.wait_until_serving()
        assert running.stop() == 0
        added = standin.starts[-1]["argv"][len(command) :]
        return "\n".join(running.lines), dict(word.split("=", 1) for word in added)

    return run


def holds_a_secret(text):
    return any(secret in text for secret in ("xY9", "correcthorse", "rotated"))


def test_the_folder_of_the_first_release_opens_whole(guard, run):
    shutil.copytree(SAMPLE, guard.state_dir)
    shown = [guard.run(*words) for words in (["status", "--json"], ["incidents", "--json"], ["incidents", "last"])]
    assert [result.stderr for result in shown] == [""] * 3
    assert not holds_a_secret("".join(result.stdout for result in shown))
    status, incidents = json.loads(shown[0].stdout), json.loads(shown[1].stdout)["incidents"]
    assert (status["state"], status["restarts"], status["shield"]["quarantined"]) == ("stopped", 5, 1)
    assert status["degraded"]["--compilation-config"]["to"]["cudagraph_capture_sizes"] == [8, 16]
    stored = [json.loads(path.read_text()) for path in sorted(SAMPLE.glob("*/incidents/*"), key=lambda path: path.stem)]
    assert [incident["cause"] for incident in incidents] == ["gpu_oom"] * 3 + ["engine_bug"] * 2
    for name in ("id", "time", "summary", "action", "advice", "evidence", "details", "outage_seconds"):
        assert [incident[name] for incident in incidents] == [incident[name] for incident in stored]
    assert "sha256" in shown[2].stdout  # of the quarantined request

    lines, added = run(SECRETS)
    config = json.loads(added.pop("--compilation-config"))
    assert config == {"cudagraph_capture_sizes": [8, 16], "inductor_compile_config": SECRETS}
    assert added == {"--gpu-memory-utilization": "0.85", "--max-num-seqs": "64", "--max-num-batched-tokens": "1024"}
    written = [(guard.state_dir / "llama" / name).read_text() for name in ("history.json", "status.json")]
    assert not holds_a_secret("".join([lines, *written]))


def test_a_changed_json_flag_is_stored_without_its_secrets_and_applied_with_those_of_the_day(guard, standin, run):
    standin.script({"fail": OOM_IN_CAPTURE, "when": "'64]' in arg('--compilation-config')"})
    for secrets in (SECRETS, {"remote_cache": "redis://default:rotated/2@cache", "pwd": "rotated"}):
        starts = len(standin.starts)
        lines, added = run(secrets)
        assert json.loads(added["--compilation-config"])["inductor_compile_config"] == secrets
        written = [path.read_text() for path in guard.state_dir.rglob("*") if path.is_file()]
        assert not holds_a_secret("".join([lines, *written]))
    assert len(standin.starts) == starts + 1
