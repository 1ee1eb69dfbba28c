import asyncio
import os
from dataclasses import replace

import pytest

from tests.deploy.listeners import NotifySocket
from tests.report.values import EVENTFUL, RESTARTING, SERVING, STARTING
from vguard.report.systemd import SystemdReporter, hand_over


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path):
    address = tmp_path / "n" if request.param == "path" else f"@vguard-test/{os.urandom(8).hex()}"
    with NotifySocket(address) as listener:
        yield listener


@pytest.fixture
def connect(systemd):
    reporters = []

    def connect(start_timeout=3600, **environ):
        reporters.append(SystemdReporter({"NOTIFY_SOCKET": systemd.address, **environ}, start_timeout))
        asyncio.run(reporters[-1].start())
        return reporters[-1]

    yield connect
    for reporter in reporters:
        asyncio.run(reporter.close())


def test_a_life_from_start_to_stop(systemd, connect):
    reporter = connect(start_timeout=600)
    loading = replace(STARTING, reason="starting vLLM", stage="loading weights")
    for status in (STARTING, loading, SERVING, SERVING, RESTARTING, EVENTFUL, replace(STARTING, state="stopping")):
        reporter.show(status)
    assert systemd.take() == [
        {"STATUS": "starting", "EXTEND_TIMEOUT_USEC": "720000000"},
        {"STATUS": "starting vLLM; loading weights", "EXTEND_TIMEOUT_USEC": "720000000"},
        {"STATUS": "serving", "READY": "1"},
        {"STATUS": "restarting: gpu_oom"},
        {"STATUS": "serving, degraded: --max-num-seqs (restarts: 3, last cause: gpu_oom)"},
        {"STATUS": "stopping", "STOPPING": "1"},
    ]


def test_a_start_that_never_serves_is_never_ready(systemd, connect):
    reporter = connect()
    for status in (STARTING, RESTARTING, replace(STARTING, state="failed", reason="invalid_args")):
        reporter.show(status)
    assert systemd.values("READY") == []
    assert systemd.values("STATUS")[-1] == "failed: invalid_args"
    assert len(systemd.values("EXTEND_TIMEOUT_USEC")) == 2


def test_a_reload_gets_more_time_for_as_long_as_it_is_under_way(systemd, connect):
    reporter = connect()
    for status in (SERVING, *(replace(each, reloading=True) for each in (SERVING, SERVING, RESTARTING)), SERVING):
        reporter.show(status)
    assert ["EXTEND_TIMEOUT_USEC" in told for told in systemd.take()] == [False, True, True, True, False]


def test_only_progress_earns_more_time(systemd, connect):
    reporter = connect()
    extended = []
    for progressed_at in (None, None, 5.0, 5.0, 5.0, 9.0):
        reporter.show(replace(STARTING, progressed_at=progressed_at))
        extended.append(any("EXTEND_TIMEOUT_USEC" in message for message in systemd.take()))
    assert extended == [True, False, True, False, False, True]


@pytest.mark.parametrize("start_timeout", [0, 1e30])
def test_an_unlimited_start_asks_for_a_time_that_systemd_can_parse(systemd, connect, start_timeout):
    connect(start_timeout).show(STARTING)
    assert 30 * 86400e6 < int(systemd.values("EXTEND_TIMEOUT_USEC")[0]) < 2**63


@pytest.mark.parametrize(
    ("environ", "pings"),
    [
        ({}, 0),
        ({"WATCHDOG_USEC": "60000000"}, 3),
        ({"WATCHDOG_USEC": "60000000", "WATCHDOG_PID": "ours"}, 3),
        ({"WATCHDOG_USEC": "60000000", "WATCHDOG_PID": "0"}, 0),
    ],
)
def test_each_turn_of_the_loop_feeds_a_watchdog_that_is_ours(systemd, connect, environ, pings):
    reporter = connect(**{name: value.replace("ours", str(os.getpid())) for name, value in environ.items()})
    for status in (SERVING, SERVING, RESTARTING):
        reporter.show(status)
    assert systemd.values("WATCHDOG") == ["1"] * pings


def test_a_reason_cannot_forge_a_field_or_outgrow_a_datagram(systemd, connect):
    connect().show(replace(RESTARTING, reason="x\nREADY=1\nMAINPID=1\udcff" + "\U0001f600" * 5000))
    assert set(systemd.take()[0]) == {"STATUS", "EXTEND_TIMEOUT_USEC"}


def test_ready_is_repeated_if_the_queue_was_full(systemd, connect):
    reporter = connect(WATCHDOG_USEC="60000000")
    for _ in range(5000):
        reporter.show(STARTING)
    reporter.show(SERVING)
    assert systemd.values("READY") == []
    reporter.show(SERVING)
    assert systemd.values("READY") == ["1"]


def test_ready_reaches_a_socket_that_appears_later(tmp_path):
    reporter = SystemdReporter({"NOTIFY_SOCKET": str(tmp_path / "n")})
    asyncio.run(reporter.start())
    reporter.show(SERVING)
    with NotifySocket(tmp_path / "n") as systemd:
        reporter.show(SERVING)
        assert systemd.values("READY") == ["1"]
    asyncio.run(reporter.close())


def test_an_address_of_another_kind_is_named():
    with pytest.raises(OSError, match="NOTIFY_SOCKET=nonsense is not a Unix socket"):
        asyncio.run(SystemdReporter({"NOTIFY_SOCKET": "nonsense"}).start())


def test_handing_over_ends_the_start_and_the_watchdog(systemd):
    hand_over({"NOTIFY_SOCKET": systemd.address})
    assert systemd.take() == [{"READY": "1", "WATCHDOG_USEC": "0", "STATUS": "unguarded: --mode is off"}]
