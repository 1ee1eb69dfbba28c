"""What `serve` and `run` share: preflight, then the supervisor with its state folder and reporters."""

import asyncio
import contextlib
import gc
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from vguard.core import exits
from vguard.core.facts import Facts
from vguard.core.history import History
from vguard.core.launch import Launch
from vguard.core.status import Notice, Status
from vguard.engine.output.outlet import Outlets
from vguard.host.facts import gather_facts
from vguard.launch.endpoint import address_of, endpoint, instance_name
from vguard.launch.install import Install
from vguard.launch.kept_config import KeptConfig
from vguard.launch.secrets import Scrubber
from vguard.policy.exit_status import give_up_status
from vguard.policy.state import AskedLaunch, MachineState, RunConfig
from vguard.recovery.history_updates import rechecked, resumed
from vguard.report.admin import AdminServer
from vguard.report.console import log_to
from vguard.report.reporter import Reporter
from vguard.report.systemd import OWN_VARIABLES, SystemdReporter
from vguard.report.termination import TerminationLog, write_termination_log
from vguard.settings import Settings
from vguard.store.instance import InstanceStore
from vguard.store.saved_history import masked_history, restored_history
from vguard.supervisor.journal import Journal
from vguard.supervisor.launch_check import FailsPreflight, check_admin_port, check_launch
from vguard.supervisor.loop import Supervisor
from vguard.supervisor.orders import ReadLaunch
from vguard.supervisor.sources import Sources

log = logging.getLogger(__name__)


def supervise(settings: Settings, prepare: ReadLaunch) -> NoReturn:
    def read(arguments: Sequence[str] | None) -> tuple[Launch, Install]:
        launch, install = prepare(arguments)
        return replace(
            launch, env={name: text for name, text in launch.env.items() if name not in OWN_VARIABLES}
        ), install

    gc.freeze()
    gc.enable()
    outlets = Outlets()
    scrub = Scrubber(None, [settings.webhook] if settings.webhook else [])
    log_to(outlets.err.put_line, settings.log_level, scrub)
    try:
        status = _guard(settings, read, outlets, scrub)
    except exits.Refusal as refusal:
        for line in str(refusal).split("\n"):
            log.error(line)
        write_termination_log(scrub(str(refusal)))
        status = refusal.status
    outlets.flush()
    os._exit(status)  # Python's own exit would wait for threads, which may be stuck in a driver or a dead mount


def _guard(settings: Settings, read: ReadLaunch, outlets: Outlets, scrub: Scrubber) -> int:
    launch, install = read(None)
    sources = Sources(install, KeptConfig(launch))
    scrub.learn(launch)
    check_admin_port(settings, launch)
    name = settings.name or instance_name(launch)
    store = InstanceStore.open(settings.state_dir, name, os.environ)
    stored = store.load_history()
    saved = stored and restored_history(stored, launch, scrub)
    facts = gather_facts(launch, install, spare_gpus=settings.spare_gpus)
    try:
        asked = _preflight(settings, launch, facts, resumed(saved, launch, settings.degrade)[0])
    except exits.Refusal as refusal:
        reason = scrub(str(refusal).split("\n")[0])
        status = Status(name, "failed", os.getpid(), time.time(), reason, exit_status=refusal.status)
        store.save_status(status)
        asyncio.run(_tell_refusal(_reporters(replace(settings, admin=None), name), status))
        raise
    history = _resume(settings, saved, asked.base, facts)

    async def run() -> int:
        journal = Journal(name, store, _reporters(settings, name), scrub, launch.invocation)
        if stored and masked_history(history, scrub) != stored and settings.mode == "act":
            journal.save(history)
        config = RunConfig(settings, None if endpoint(launch).unprobeable else address_of(endpoint(launch)))
        return await Supervisor(config, MachineState(asked, history), sources, read, scrub, journal, outlets).run()

    # The loop is left open, so that its signal handlers stay until the exit.
    return asyncio.new_event_loop().run_until_complete(run())


async def _tell_refusal(reporters: list[Reporter], status: Status) -> None:
    """After status 78 nothing starts vguard again, so this is the one chance for a person to hear of it."""
    for reporter in reporters:
        with contextlib.suppress(Exception):
            await reporter.start()
            reporter.show(status)
            reporter.notify(Notice("give_up", f"gave up with status {status.exit_status}: {status.reason}"))
            await reporter.close()


def _preflight(settings: Settings, launch: Launch, facts: Facts, history: History) -> AskedLaunch:
    """Raises Refusal if the launch cannot work."""
    if launch.opaque:
        log.warning("vLLM's arguments cannot be seen in this command: only variables are checked and used as remedies")
    try:
        return check_launch(settings, launch, facts, waits_for_model=history.has_served)
    except FailsPreflight as errors:
        override = f"vLLM was not started. To start it all the same: vguard --skip-check {errors.rules} ..."
        raise exits.Refusal(f"{errors}\n{override}", give_up_status(history, hopeless=True)) from None


def _resume(settings: Settings, saved: History | None, base: Launch, facts: Facts) -> History:
    history, line = resumed(saved, base, settings.degrade)
    if settings.mode != "act":
        return resumed(None, base, settings.degrade)[0]
    history, lines = rechecked(history, base, facts, time.time())
    for dropped in filter(None, (line, *lines)):
        log.warning(dropped)
    for change in history.changes:
        log.warning(f"change kept from an earlier run, until `vguard reset`: {change}")
    return history


def _reporters(settings: Settings, name: str) -> list[Reporter]:
    reporters: list[Reporter] = [SystemdReporter(os.environ, settings.start_timeout), TerminationLog()]
    if settings.admin:
        reporters.append(AdminServer(*settings.admin))
    if settings.webhook:
        from vguard.report.webhook import Webhook  # loading httpx would delay each launch by 0.1 s

        reporters.append(Webhook(settings.webhook, name))
    return reporters
