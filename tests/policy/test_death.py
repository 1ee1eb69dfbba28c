import asyncio
import socket

import httpx
import pytest

from tests.support import free_port
from vguard.core.launch import Endpoint
from vguard.core.samples import Health
from vguard.engine.probes.health import ask_health, client_for
from vguard.policy.death import DeathJudge

WELL, FAILING, REFUSED, UNCLEAR = Health


@pytest.mark.parametrize(
    ("answers", "dead"),
    [
        ([FAILING, REFUSED, FAILING], True),
        ([FAILING, FAILING, WELL, FAILING, FAILING], False),
        ([FAILING, UNCLEAR, FAILING, FAILING], True),
        ([UNCLEAR] * 50, False),
    ],
)
def test_three_failures_a_second_apart_are_a_death(answers, dead):
    judge = DeathJudge(0, 0)
    assert [judge.is_dead(now, health) for now, health in enumerate(answers)] == [False] * (len(answers) - 1) + [dead]


def test_failures_in_quick_succession_count_once():
    judge = DeathJudge(0, 0)
    assert not any(judge.is_dead(tenth / 10, FAILING) for tenth in range(19))


@pytest.mark.parametrize(
    ("alarms", "lost", "later", "health", "dead"),
    [
        (1, True, 0, FAILING, True),
        (1, True, 0, WELL, False),
        (1, True, 0, UNCLEAR, False),
        (1, False, 0, FAILING, False),
        (0, True, 0, FAILING, False),
        (1, True, 60, FAILING, False),
    ],
)
def test_one_failure_is_enough_only_beside_a_lost_process_and_a_fatal_line(alarms, lost, later, health, dead):
    judge = DeathJudge(0, 0)
    judge.saw(1, alarms, lost)
    assert judge.is_due(1)
    assert judge.is_dead(1 + later, health) == dead


def test_a_calm_server_is_asked_every_eight_seconds():
    judge = DeathJudge(0, 0)
    assert [judge.is_due(now) for now in (7, 8)] == [False, True]


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [(200, "", WELL), (401, "", WELL), (500, "", FAILING), (503, "The model is currently scaling.", UNCLEAR)],
)
def test_what_an_answer_means(status, body, expected):
    transport = httpx.MockTransport(lambda request: httpx.Response(status, text=body))
    assert asyncio.run(ask_health(httpx.AsyncClient(base_url="http://vllm", transport=transport))) is expected


def test_only_a_refusal_counts_among_failed_connections(tmp_path):
    def ask(**where):
        return asyncio.run(ask_health(client_for(Endpoint(**where))))

    assert ask(host="0.0.0.0", port=free_port()) is REFUSED
    assert ask(uds=str(tmp_path / "gone")) is REFUSED
    with socket.socket(socket.AF_UNIX) as busy, socket.socket(socket.AF_UNIX) as first:
        busy.bind(path := str(tmp_path / "s"))
        busy.listen(0)
        first.connect(path)  # fills the backlog
        assert ask(uds=path) is UNCLEAR
