"""Posts each incident, recovery, warning and give-up to a URL."""

import asyncio
import ipaddress
import json
import logging
import queue
import re
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from vguard import __version__
from vguard.aio import start_thread
from vguard.core.documents import SCHEMA, incident_document, plain
from vguard.core.status import Notice
from vguard.core.text import printable
from vguard.report.reporter import Reporter

log = logging.getLogger(__name__)

ATTEMPTS = 8  # about two minutes of back-off
BACKLOG = 100
_LONGEST_PAUSE = 60.0
_REQUEST_SECONDS = 10.0
_CLOSE_SECONDS = 3.0
_TEXT_CHARACTERS = 1500
_DISCORD_CHARACTERS = 2000


class _Undelivered(Exception):
    """Its text never holds the URL: for most chat tools the path is the credential."""

    def __init__(self, why: str, *, retry: bool, pause: float = 0.0) -> None:
        super().__init__(why)
        self.retry = retry
        self.pause = pause


class Webhook(Reporter):
    """Delivers in order from a thread of its own, so that not even a stuck name lookup holds up the supervisor."""

    def __init__(self, url: str, name: str, first_pause: float = 1.0) -> None:
        self._url = url
        self._name = name
        self._first_pause = first_pause
        self._waiting: queue.Queue[dict[str, Any]] = queue.Queue()
        self._closing = threading.Event()

    async def start(self) -> None:
        # Not at the first event: that may be a crash at the process limit, when no thread can be had.
        start_thread("the webhook", self._work)

    def notify(self, notice: Notice) -> None:
        if self._waiting.qsize() >= BACKLOG:
            with suppress(queue.Empty):
                log.warning(f"webhook: dropped an old {self._waiting.get_nowait()['event']}, as {BACKLOG} are waiting")
                self._waiting.task_done()
        self._waiting.put(webhook_body(notice, self._name, socket.gethostname(), time.time()))

    async def close(self) -> None:
        self._closing.set()
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._waiting.unfinished_tasks and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if count := self._waiting.unfinished_tasks:
            log.warning(f"webhook: exiting with {count} not delivered")

    def _work(self) -> None:
        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, _Undelivered) and error.retry),
            stop=self._is_last_attempt,
            wait=self._pause,
            sleep=self._sleep,
            reraise=True,
        )
        while True:
            body = self._waiting.get()
            try:
                retrying(_post, self._url, body)
            except Exception as error:
                why = str(error) if isinstance(error, _Undelivered) else type(error).__name__
                log.warning(f"webhook: the {body['event']} was not delivered: {why}")
            finally:
                self._waiting.task_done()

    def _is_last_attempt(self, state: RetryCallState) -> bool:
        # At the exit, the time that is left goes to the last word, which is the give-up.
        return state.attempt_number >= ATTEMPTS or (self._closing.is_set() and not self._waiting.empty())

    def _pause(self, state: RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        asked = error.pause if isinstance(error, _Undelivered) else 0.0
        return min(max(asked, wait_exponential(self._first_pause)(state)), _LONGEST_PAUSE)

    def _sleep(self, seconds: float) -> None:
        if self._closing.is_set():
            time.sleep(min(seconds, 0.5))
        else:
            self._closing.wait(seconds)


def webhook_body(notice: Notice, name: str, host: str, now: float) -> dict[str, Any]:
    text = _for_chat(f"vguard {name} on {host}: {notice.text}")
    return {
        "schema": SCHEMA,
        "event": notice.kind,
        "name": name,
        "host": host,
        "time": now,
        "text": text,
        "content": text[:_DISCORD_CHARACTERS],  # Discord rejects a body without it
        "incident": incident_document(notice.incident) if notice.incident else None,
        "warning": plain(notice.warning),
    }


def _for_chat(text: str) -> str:
    """The text may quote a log, and so a client's prompt. It must not page a channel or pose as a link."""
    text = printable(text)[:_TEXT_CHARACTERS].replace("<", "&lt;").replace("](", "]\u200b(")
    return re.sub(r"(?<!\w)@(?=\w)", "@\u200b", text)


def _post(url: str, body: dict[str, Any]) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": f"vguard/{__version__}"}
    use_proxies = not _is_loopback(httpx.URL(url).host)
    try:
        with (
            httpx.Client(timeout=_REQUEST_SECONDS, verify=httpx.create_ssl_context(), trust_env=use_proxies) as client,
            # Streamed, so that the answer's body is never read.
            client.stream("POST", url, content=json.dumps(body), headers=headers) as response,
        ):
            code, retry_after = response.status_code, response.headers.get("Retry-After", "")
    except httpx.ConnectError as error:
        raise _Undelivered(f"cannot connect ({printable(str(error))})", retry=True) from None
    except httpx.TransportError as error:
        raise _Undelivered(f"no answer ({type(error).__name__})", retry=True) from None
    if code >= 500 or code in (408, 429):
        raise _Undelivered(f"HTTP {code}", retry=True, pause=float(retry_after) if retry_after.isdecimal() else 0.0)
    if code >= 300:
        raise _Undelivered(f"HTTP {code}; check the URL given to --webhook", retry=False)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
