from dataclasses import replace

import pytest

from tests.report.values import OOM
from vguard.core.status import Notice
from vguard.report.termination import TerminationLog, write_termination_log


@pytest.fixture
def path(tmp_path):
    (tmp_path / "termination-log").touch()
    return tmp_path / "termination-log"


def test_a_give_up_leaves_the_cause_first_and_the_advice(path):
    TerminationLog(path).notify(Notice("give_up", "giving up after 5 restarts", OOM))
    assert path.read_text().splitlines() == [
        "gpu_oom: CUDA out of memory on GPU 0",
        "giving up after 5 restarts",
        "Lower --gpu-memory-utilization.",
    ]


@pytest.mark.parametrize("kind", ["incident", "recovery"])
def test_what_vguard_recovers_from_is_not_why_the_container_ended(path, kind):
    TerminationLog(path).notify(Notice(kind, "text", OOM))
    assert path.read_text() == ""


def test_a_huge_summary_fits_the_kubelets_limit_and_stays_text(path):
    incident = replace(OOM, summary="\x1b[2J" + "\U0001f600" * 9000, advice="\u20ac" * 9000)
    TerminationLog(path).notify(Notice("give_up", "giving up", incident))
    assert len(path.read_bytes()) <= 4096
    assert path.read_text(encoding="utf-8").startswith("gpu_oom: \\x1b[2J")


def test_outside_kubernetes_no_file_is_made(tmp_path):
    write_termination_log("giving up", tmp_path / "termination-log")
    assert list(tmp_path.iterdir()) == []
