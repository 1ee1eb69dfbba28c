"""The scanner reads back the line in which vguard names a cause."""

import logging
from dataclasses import replace

import pytest

from tests.diagnosis.logs import SERVING, scan
from vguard.core.failure import Cause, Hang, HostEvidence
from vguard.core.status import Incident
from vguard.report.console import incident_lines, log_to


@pytest.fixture
def printed(monkeypatch):
    """The bytes that the real console handler writes."""
    logger, lines = logging.getLogger("vguard"), []
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    log_to(lines.append, "info")
    yield lines
    logger.setLevel(level)


@pytest.mark.parametrize("phase", ["startup", "serving", None])
@pytest.mark.parametrize("cause", [cause for cause in Cause if cause is not Cause.NONE])
def test_the_cause_that_the_console_prints_is_read_back(cause, phase, printed):
    incident = Incident("1", 0.0, cause, phase, "GPU 0: it broke: badly", "restart", advice="Look: here.")
    for line in incident_lines(incident):
        logging.getLogger("vguard.test").warning(line)
    diagnosis = scan(SERVING, b"".join(printed).decode().splitlines()).diagnose()
    assert (diagnosis.cause, diagnosis.summary) == (cause, incident.summary)


def test_a_hangs_details_reach_the_console_once():
    hang = Hang("no token for 330 s", ("EngineCore is stopped",))
    found = scan(SERVING).diagnose(HostEvidence("serving", hang=hang))
    incident = Incident("1", 0.0, found.cause, "serving", found.summary, "restart", evidence=found.evidence)
    assert "\n".join(incident_lines(replace(incident, details=hang.details))).count("EngineCore is stopped") == 1
