"""The supervisor's handle on the proxy's process.

The listening socket stays open here, so while a failed proxy is replaced new clients queue and are not refused.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import time

from vguard.core.text import duration
from vguard.shield.config import COUNTS, Ban, Blame, EngineCrash, ProxyConfig, ServerTraits
from vguard.shield.proxy.process import FLUSH_SECONDS, MAX_LINE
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
    ProxySetup,
    ProxyState,
    ProxyWarning,
    Reconfigure,
    RefuseRequests,
    ReportWhenDrained,
    TrialBegan,
)
from vguard.shield.relay import Relay

log = logging.getLogger(__name__)

SILENT_SECONDS = 20
MAX_FAILURES = 5  # within FAILURE_WINDOW
FAILURE_WINDOW = 300.0
_VERDICT_SECONDS = 5.0


class ShieldUnavailable(Exception):
    """The proxy cannot run here, for this reason."""


class ProxyLink:
    def __init__(self, listener: socket.socket, config: ProxyConfig, address: str | int) -> None:
        """`address` is where vLLM will listen, until `up` names another: a socket file, or a port on loopback."""
        self.counts = dict.fromkeys(COUNTS, 0)
        self.isolating = 0  # suspects
        self.failed = False  # the proxy has been given up, and a plain relay passes the requests
        self._open_streams = 0
        self._listener = listener
        self._config = config
        self._address = address
        self._state: ProxyState = EngineDown()
        self._bans: tuple[Ban, ...] = ()
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._verdicts: dict[str, asyncio.Future[Blame | None]] = {}
        self._drains: dict[int, asyncio.Event] = {}
        self._drain_numbers = itertools.count()
        self._ready = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._relay: Relay | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def has_run(self) -> bool:
        return self._ready.is_set()

    @property
    def bans(self) -> tuple[Ban, ...]:
        return () if self.failed else tuple(ban for ban in self._bans if ban.until > time.monotonic())

    def lift_bans(self) -> None:
        self._bans = ()
        self._send(LiftBans())

    async def start(self) -> None:
        """Returns once the proxy accepts connections. Raises ShieldUnavailable."""
        self._task = asyncio.create_task(self._supervise())
        ready = asyncio.create_task(self._ready.wait())
        try:
            await asyncio.wait([self._task, ready], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if self._task.done():
            self._task.result()

    def up(self, traits: ServerTraits, address: str | int | None = None, *, keeps_former: bool = False) -> None:
        self._address = address or self._address
        if self._relay:
            self._relay.lead_to(self._address)
        self._enter(EngineUp(self._address, traits, keeps_former))

    def reconfigure(self, config: ProxyConfig) -> None:
        if config != self._config:
            self._config = config
            self._send(Reconfigure(config))

    def drain(self) -> None:
        self._enter(EngineDraining())

    async def until_drained(self, *, former: bool) -> None:
        """Returns at once if no proxy runs, since none then carries a request."""
        if self._writer:
            number = next(self._drain_numbers)
            ended = self._drains[number] = asyncio.Event()
            self._send(ReportWhenDrained(number, former))
            try:
                await ended.wait()
            finally:
                del self._drains[number]

    def former_down(self, *, crashed: bool) -> None:
        self._send(FormerEngineDown(crashed))

    def blame_no_request(self) -> None:
        self._send(NoRequestToBlame())

    def down(self) -> None:
        self._enter(EngineDown())

    def stopping(self) -> None:
        self._enter(RefuseRequests())

    async def crashed(self, crash: EngineCrash) -> Blame | None:
        """Call after `down` or `former_down`."""
        if self._writer is None:
            return None
        verdict = self._verdicts[crash.incident] = asyncio.get_running_loop().create_future()
        self._send(crash)
        await asyncio.wait([verdict], timeout=_VERDICT_SECONDS)
        del self._verdicts[crash.incident]
        return verdict.result() if verdict.done() else None

    async def close(self) -> None:
        """Waits briefly for the last answers to be sent, then ends the proxy and frees the port."""
        self._state = CloseProxy()
        self._send(self._state)
        if self._task:
            if self._ready.is_set():
                await asyncio.wait([self._task], timeout=FLUSH_SECONDS + 0.5)
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        if self._relay:
            self._relay.close()
        self._listener.close()

    def _enter(self, state: ProxyState) -> None:
        if not isinstance(self._state, RefuseRequests | CloseProxy):
            self._state = state
            self._send(state)

    def _send(self, order: ProxyOrder) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(ORDERS.encode(order))

    async def _supervise(self) -> None:
        failures: list[float] = []
        while True:
            try:
                reason = await self._run_proxy()
            except (OSError, ValueError) as error:
                reason = str(error)
            if isinstance(self._state, CloseProxy):
                return
            if not self._ready.is_set():
                raise ShieldUnavailable(reason)
            self.counts = {**self.counts, "streams_lost": self.counts["streams_lost"] + self._open_streams}
            self._open_streams, self.isolating, now = 0, 0, time.monotonic()
            failures = [*(at for at in failures if now - at < FAILURE_WINDOW), now]
            if len(failures) >= MAX_FAILURES:
                break
            log.warning(f"the shield failed ({reason}) and is being restarted; the requests that it carried are lost")
        self.failed = True
        log.warning(f"the shield keeps failing ({reason}): from now on, requests pass unshielded")
        try:
            self._relay = Relay(self._listener, self._address, self._config)
        except OSError as error:
            log.warning(f"vLLM cannot be reached until `vguard restart`: {error}")

    async def _run_proxy(self) -> str:
        """Starts one proxy process and follows it until it ends. Returns the reason."""
        ours, theirs = socket.socketpair()
        with contextlib.closing(ours):
            with contextlib.closing(theirs):
                descriptors = (self._listener.fileno(), theirs.fileno())
                process = self._process = subprocess.Popen(
                    [sys.executable, "-m", "vguard.shield.proxy.process", *map(str, descriptors)],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    # The same modules as here, and none from the working folder, which may be a model's.
                    cwd="/",
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))},
                )
            try:
                reader, self._writer = await asyncio.open_connection(sock=ours, limit=MAX_LINE)
                # The API keys travel here, and not on a command line.
                self._send(ProxySetup(self._config, self._bans, self._state))
                return await self._listen(reader)
            finally:
                # Kill it first. A proxy that sees the socket close assumes vguard dead, and removes vLLM's socket.
                process.kill()
                for _ in range(100):
                    if process.poll() is not None:
                        break
                    await asyncio.sleep(0.01)
                if self._writer:
                    self._writer.close()
                self._writer = self._process = None
                for ended in self._drains.values():
                    ended.set()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        earlier = dict(self.counts)
        # Seconds are counted one by one, so that a pause of the whole machine does not count as the proxy's silence.
        silent_seconds_left = 3 * SILENT_SECONDS
        while silent_seconds_left:
            try:
                line = await asyncio.wait_for(reader.readline(), 1)
            except asyncio.TimeoutError:
                silent_seconds_left -= 1
                continue
            except ConnectionError:
                line = b""
            if not line.endswith(b"\n"):
                return "its process ended"
            silent_seconds_left = SILENT_SECONDS
            match REPORTS.decode(line):
                case ProxyHeartbeat(counts, open_streams, isolating):
                    self._open_streams, self.isolating = open_streams, isolating
                    self.counts = {name: earlier[name] + counts[name] for name in COUNTS}
                    self._ready.set()
                case TrialBegan(suspects, seconds):
                    log.warning(
                        f"the shield is isolating suspects: the requests that may have caused the crash ({suspects}) "
                        f"run one at a time, and other inference waits for up to {duration(seconds)}"
                    )
                case CrashVerdict(incident, blame, bans):
                    self._bans = bans
                    if verdict := self._verdicts.get(incident):
                        verdict.set_result(blame)
                case DrainEnded(number) if number in self._drains:
                    self._drains[number].set()
                case ProxyCannotStart(reason):
                    return reason
                case ProxyWarning(text):
                    log.warning(f"shield: {text}")
        return "it stopped responding"
