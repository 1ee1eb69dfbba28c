"""The proxy's process: `python -m vguard.shield.proxy.process LISTENER CONTROL`, both file descriptors.

It talks with the supervisor over CONTROL (see `proxy_messages`), and lives exactly as long as that is open.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace

from vguard.shield.capacity import raise_open_file_limit, within_descriptors
from vguard.shield.config import EngineCrash
from vguard.shield.proxy_messages import (
    ORDERS,
    REPORTS,
    CloseProxy,
    CrashVerdict,
    DrainEnded,
    EngineDown,
    EngineDraining,
    EngineUp,
    FormerEngineDown,
    LiftBans,
    NoRequestToBlame,
    ProxyCannotStart,
    ProxyHeartbeat,
    ProxyOrder,
    ProxyReport,
    ProxySetup,
    ProxyWarning,
    Reconfigure,
    RefuseRequests,
    ReportWhenDrained,
    TrialBegan,
)

MAX_LINE = 2**20
FLUSH_SECONDS = 2.0
_OWN_DESCRIPTORS = 32  # for the loop, the supervisor's socket, TLS files and probes


class _FaultReporter(logging.Handler):
    """Tells the supervisor of faults: where they were raised, but not their text, which may quote a request."""

    def __init__(self, tell: Callable[[ProxyReport], None]) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell
        self._muted_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        ours = record.name.startswith("vguard")
        if error is None and not ours:
            return
        if isinstance(error, OSError) and not ours:  # clients that reset connections or fail handshakes
            if type(error) is not OSError:
                return
            text = f"a connection failed: {error.strerror}"
        else:
            text = str(record.msg) if ours else "a task failed"
            if error is not None:
                frames = traceback.extract_tb(error.__traceback__)[-1:]
                places = "".join(f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
                text += f": {type(error).__name__}{places}"
        if time.monotonic() >= self._muted_until.get(text, 0):
            self._muted_until[text] = time.monotonic() + 600
            self._tell(ProxyWarning(text))


async def _serve(listener: socket.socket, control: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=control, limit=MAX_LINE)

    def tell(report: ProxyReport) -> None:
        writer.write(REPORTS.encode(report))

    logging.getLogger().addHandler(_FaultReporter(tell))
    setup = ORDERS.decode(await reader.readline())
    if not isinstance(setup, ProxySetup):
        return
    limits = within_descriptors(setup.config.limits, raise_open_file_limit() - _OWN_DESCRIPTORS)
    config = replace(setup.config, limits=limits)
    threading.Thread(target=_end_with_supervisor, args=(control.dup(), config.leftovers), daemon=True).start()
    try:
        # These need aiohttp. The supervisor imports this module too, and a broken aiohttp must not stop vLLM.
        from vguard.shield.proxy.admission import Admission
        from vguard.shield.proxy.server import Proxy
        from vguard.shield.proxy.upstream import Upstream

        admission = Admission(config.limits, setup.bans, lambda suspects, seconds: tell(TrialBegan(suspects, seconds)))
        proxy = Proxy(listener, config, admission)
    except Exception as error:
        tell(ProxyCannotStart(f"{type(error).__name__}: {error}"))
        await writer.drain()
        return

    def obey(order: ProxyOrder | None) -> None:
        match order:
            case EngineUp(address, traits, keeps_former):
                proxy.refresh_tls()  # each start of vLLM would have read the files anew
                admission.up(Upstream(address, traits, proxy.config), keeps_former=keeps_former)
            case EngineDraining():
                admission.drain()
            case Reconfigure(changed):
                proxy.reconfigure(replace(changed, limits=limits))
            case FormerEngineDown(crashed):
                admission.former_down(crashed=crashed)
            case NoRequestToBlame():
                admission.acquit_former()
            case ReportWhenDrained(number, former):
                admission.when_drained(lambda: tell(DrainEnded(number)), former=former)
            case EngineDown():
                admission.down()
            case EngineCrash(incident):
                tell(CrashVerdict(incident, admission.crashed(order), admission.quarantine.bans))
            case LiftBans():
                admission.lift_bans()
            case RefuseRequests() | CloseProxy():
                admission.stop()

    def heartbeat() -> ProxyHeartbeat:
        return ProxyHeartbeat(admission.counts, admission.open_streams, admission.quarantine.isolating)

    async def beat() -> None:
        for turn in itertools.count():
            # While the supervisor is stopped nothing is read, and beats must not pile up.
            if not writer.transport.get_write_buffer_size():
                tell(heartbeat())
            if turn % 4 == 0:
                proxy.tidy()
            await asyncio.sleep(0.25)

    async def take_orders() -> None:
        while line := await reader.readline():
            order = ORDERS.decode(line)
            obey(order)
            if isinstance(order, CloseProxy):
                deadline = time.monotonic() + FLUSH_SECONDS
                while not proxy.connections.are_idle and time.monotonic() < deadline:
                    await asyncio.sleep(0.02)
                tell(heartbeat())
                return
        remove(config.leftovers)

    obey(setup.state)  # before the first request, which would be told that a healthy vLLM is down
    done, _ = await asyncio.wait(map(asyncio.create_task, (beat(), take_orders())), return_when="FIRST_COMPLETED")
    if error_in_task := done.pop().exception():
        logging.getLogger("vguard.shield").error("it cannot go on", exc_info=error_in_task)


def _end_with_supervisor(control: socket.socket, leftovers: Iterable[str]) -> None:
    """Ends this process once the supervisor is gone. Runs in a thread, so that it works even if the loop is stuck."""
    poller = select.poll()
    poller.register(control, select.POLLHUP)
    poller.poll()
    remove(leftovers)
    os._exit(0)


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            (os.rmdir if os.path.isdir(path) else os.unlink)(path)


def main() -> None:
    # A service manager may signal every process. The shield has to outlast vLLM's drain, and the supervisor ends it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    listener, control = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    # Not asyncio.run: its tidy shutdown waits for every client.
    asyncio.new_event_loop().run_until_complete(_serve(listener, control))
    os._exit(0)


if __name__ == "__main__":
    main()
