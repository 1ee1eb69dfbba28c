"""Preflight for a launch that vguard is to run: the first one, and each reload's."""

import logging
import math

from vguard.core import exits
from vguard.core.facts import Facts
from vguard.core.launch import Change, Launch
from vguard.launch.edit import can_change
from vguard.launch.endpoint import endpoint
from vguard.policy.machine.stopping import drain_before_stop
from vguard.policy.state import AskedLaunch
from vguard.preflight.run import run_rules
from vguard.releases.defaults import is_multi_node
from vguard.settings import Settings
from vguard.shield import placement

log = logging.getLogger(__name__)

AWAITED = ("port-in-use", "gpu-busy")  # the wait has a line of its own


class FailsPreflight(Exception):
    def __init__(self, lines: list[str], rules: str) -> None:
        super().__init__("\n".join(lines))
        self.rules = rules  # as --skip-check takes them


def check_launch(
    settings: Settings, launch: Launch, facts: Facts, *, number: int = 0, waits_for_model: bool = False
) -> AskedLaunch:
    """Says its warnings and fixes. Raises FailsPreflight if the launch cannot work."""
    acts = settings.mode == "act"
    findings = run_rules(launch, facts, settings.skip_check | ({"model-missing"} if waits_for_model else set()))
    errors = [finding for finding in findings if finding.severity == "error"]
    for finding in findings:
        if finding.severity != "note" and not (acts and (finding in errors or finding.rule in AWAITED)):
            log.warning(f"{finding.severity} [{finding.rule}]: {finding.message} {finding.remedy}")
    if errors and acts:
        lines = [f"error [{finding.rule}]: {finding.message} {finding.remedy}" for finding in errors]
        raise FailsPreflight(lines, ",".join(dict.fromkeys(finding.rule for finding in errors)))
    if errors:
        log.warning("observe: would refuse this launch")
    fixes = [change for finding in findings if finding.severity == "fix" for change in finding.changes]
    for change in fixes:
        log.warning(f"change {change}" if acts else f"observe: would change {change}")
    if not acts:
        return AskedLaunch(launch, facts)
    return AskedLaunch(launch.with_changes(fixes), facts, number, _draining(settings, launch))


def _draining(settings: Settings, launch: Launch) -> tuple[Change, ...]:
    """Without the shield, only vLLM itself can let its requests finish."""
    flag, seconds = "--shutdown-timeout", math.floor(drain_before_stop(settings))
    is_shielded = settings.shield and not placement.why_not(launch, endpoint(launch), settings.mode)
    if is_shielded or not seconds or launch.get(flag) is not None or launch.version is None:
        return ()
    if is_multi_node(launch) or not can_change(launch, flag, seconds):
        return ()
    return (Change(flag, None, seconds, "requests in flight may finish, for --drain-timeout"),)


def check_admin_port(settings: Settings, launch: Launch) -> None:
    own = endpoint(launch)
    if settings.admin and own.listens and not (own.uds or launch.opaque) and settings.admin[1] == own.port:
        raise exits.Refusal(f"--admin names port {own.port}, on which vLLM is to serve. Give it another port.")
