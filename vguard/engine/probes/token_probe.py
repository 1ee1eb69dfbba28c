"""Asks the engine for one token. A stuck engine can pass /health, but it cannot do that."""

import contextlib
import errno
import io
import json
import os
import wave
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from vguard.core.launch import Endpoint, Launch
from vguard.core.samples import ProbeAnswer, ProbeOutcome
from vguard.engine.probes.health import errno_of, request_without_timeout
from vguard.releases import routes, wording

_NO_SUCH_ROUTE = (404, 405, 501)
_HEADERS = {"User-Agent": "vguard"}
# Faults of vguard, the host or its network, which say nothing of vLLM.
_CANNOT_SEND = (
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL),
    *(errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EPERM, errno.EACCES),
)


class TokenProbe:
    """No method has a time limit: how long is too long is for the caller to judge."""

    _WHAT = "the one-token request"

    def __init__(self, client: httpx.AsyncClient, launch: Launch, endpoint: Endpoint) -> None:
        self._client, self._launch = client, launch
        key = endpoint.api_keys[:1]
        self._headers = {
            name.encode(): value.encode(errors="surrogateescape")
            for name, value in {**_HEADERS, **({"Authorization": f"Bearer {key[0]}"} if key else {})}.items()
        }
        self._known_way: tuple[str, dict[str, Any]] | None = None  # the route and the content, once they have worked
        self._model: str | None = None
        self._absent: set[str] = set()
        self._loop_has_passed = False

    async def ask(self, rank: str | None = None, on_opened: Callable[[], None] | None = None) -> ProbeAnswer:
        """One token, from the data-parallel engine `rank` where vLLM lets a client choose.

        Where it can be, it is asked for as a stream, whose opening shows that the API server has passed it on.
        """
        try:
            # A request can crash a sleeping engine. These calls wait in the engine's queue, behind any call to sleep.
            if await self._says_asleep():
                return ProbeAnswer(ProbeOutcome.ASLEEP)
            # A checkpoint puts the engine to sleep even in a server without /is_sleeping.
            unseen_sleep = routes.IS_SLEEPING in self._absent and self._launch.switch("--enable-sleep-mode")
            if unseen_sleep and (answer := await self._health_generate(1)) and answer.outcome is ProbeOutcome.ASLEEP:
                return answer
            if reason := unsafe_to_ask(self._launch):
                return ProbeAnswer(ProbeOutcome.REFUSED, reason)
            answer = await self._request(rank, on_opened)
            if rank is not None and answer.outcome is ProbeOutcome.REFUSED:
                return await self._request(None, on_opened)
            return answer
        except httpx.LocalProtocolError:
            return ProbeAnswer(ProbeOutcome.REFUSED, "the API key cannot be sent in an HTTP header")
        except (httpx.HTTPError, OSError) as error:
            if (number := errno_of(error) or 0) in _CANNOT_SEND:
                return ProbeAnswer(ProbeOutcome.REFUSED, f"vguard cannot connect: {os.strerror(number)}")
            return ProbeAnswer(ProbeOutcome.FAILED, f"{self._WHAT} ends in {type(error).__name__}")

    async def check_tokenizer(self) -> None:
        """Returns once the API server's tokenizer has had its turn. Any answer will do, an error too."""
        with contextlib.suppress(httpx.HTTPError, OSError):
            named = {"model": model} if (model := self._model or await self._served_name()) else {}
            body = {**named, "prompt": "ping"}
            await request_without_timeout(self._client, "POST", routes.TOKENIZE, headers=self._headers, json=body)

    async def check_loop(self, timeout: float) -> ProbeAnswer | None:
        """Whether the engine's loop answers; a spinning scheduler passes this. None if vLLM cannot be asked."""
        try:
            answer = await self._health_generate(timeout)
            if answer is None and await self._says_asleep():
                return ProbeAnswer(ProbeOutcome.ASLEEP)
            return answer
        except (httpx.HTTPError, OSError):
            return None

    async def _optional(self, path: str, **params: float) -> httpx.Response | None:
        if path in self._absent:
            return None
        response = await request_without_timeout(self._client, "GET", path, params=params, headers=self._headers)
        if response.status_code in _NO_SUCH_ROUTE:
            self._absent.add(path)
            return None
        return response

    async def _says_asleep(self) -> bool:
        for route in (routes.IS_SLEEPING, routes.IS_PAUSED):
            response = await self._optional(route)
            if response is not None and _body(response).get(route.removeprefix("/")) is True:
                return True
        return False

    async def _health_generate(self, timeout: float) -> ProbeAnswer | None:
        response = await self._optional(routes.HEALTH_GENERATE, timeout_s=timeout)
        if response is None:
            return None
        if response.is_success:
            self._loop_has_passed = True
            return ProbeAnswer(ProbeOutcome.SERVED)
        reason = _body(response).get("reason")
        if reason == "sleeping" or _is_scaling(response):
            return ProbeAnswer(ProbeOutcome.ASLEEP)
        # A forward pass that has never worked may be one that this model does not support.
        if reason == "probe_timeout" or (reason == "probe_failed" and (self._loop_has_passed or self._known_way)):
            return ProbeAnswer(ProbeOutcome.FAILED, f"/health_generate gives {response.status_code} ({reason})")
        return None

    async def _request(self, rank: str | None, on_opened: Callable[[], None] | None) -> ProbeAnswer:
        model = self._model or await self._served_name()
        headers = self._headers if rank is None else {**self._headers, b"X-data-parallel-rank": rank.encode()}
        statuses = []
        for route, content in [self._known_way] if self._known_way else self._ways(model):
            response = await request_without_timeout(self._client, "POST", route, on_opened, headers=headers, **content)
            status = _status(response)
            if 200 <= status < 300 or (not response.is_success and wording.NOT_FINITE in response.content):
                self._known_way, self._model = (route, content), model
                return self._served(route, content, response)
            if _is_scaling(response):
                return ProbeAnswer(ProbeOutcome.ASLEEP)
            statuses.append(status)
            if status not in (400, *_NO_SUCH_ROUTE):
                break
        status = next((status for status in reversed(statuses) if status not in _NO_SUCH_ROUTE), statuses[0])
        detail = f"vLLM answers {self._WHAT} with {status}"
        if status in (401, 403):
            return ProbeAnswer(
                ProbeOutcome.REFUSED, f"{detail}; vguard knows only a key that is in the arguments or variables"
            )
        if status < 500 or status in _NO_SUCH_ROUTE:
            return ProbeAnswer(ProbeOutcome.REFUSED, detail)
        return ProbeAnswer(ProbeOutcome.UNAVAILABLE if status == 503 else ProbeOutcome.FAILED, detail)

    def _served(self, route: str, content: dict[str, Any], response: httpx.Response) -> ProbeAnswer:
        """The engine has run the request. What it answered does not matter here."""
        return ProbeAnswer(ProbeOutcome.SERVED)

    async def _served_name(self) -> str | None:
        """Asks the server first, since the arguments may be hidden. It lists the model before any adapters."""
        response = await request_without_timeout(self._client, "GET", routes.MODELS, headers=self._headers)
        match _body(response):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        given = self._launch.get("--served-model-name") or self._launch.get("--model")
        given = given[0] if isinstance(given, list) else given
        return given if isinstance(given, str) else None

    def _ways(self, model: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """A token id before text: in newer releases it does not wait for the tokenizer, and a launch may have none."""
        named = {"model": model} if model else {}
        takes_text = has_tokenizer(self._launch)
        for route in routes.ONE_FOR_EACH_KIND_OF_MODEL:
            if route == routes.COMPLETIONS:
                one_token = {**named, "max_tokens": 1, "temperature": 0}
                yield route, {"json": {**one_token, "prompt": [1], "stream": True}}
                if takes_text:
                    yield route, {"json": {**one_token, "prompt": "ping"}}
            elif route == routes.TRANSCRIPTIONS:
                fields = {**named, "language": "en", "temperature": "0", "max_completion_tokens": "1"}
                yield route, {"data": fields, "files": {"file": ("silence.wav", _silence(), "audio/wav")}}
            elif route == routes.SCORE:
                yield route, {"json": {**named, "text_1": "ping", "text_2": "ping"}}
            else:
                yield route, {"json": {**named, "input": "ping" if takes_text else [1]}}


def has_tokenizer(launch: Launch) -> bool:
    return not (launch.switch("--skip-tokenizer-init") or launch.switch("--tokens-only"))


def unsafe_to_ask(launch: Launch) -> str | None:
    """One half of a disaggregated pair expects its router's requests, and may crash or block on any other."""
    for flag, key in (("--kv-transfer-config", "kv"), ("--ec-transfer-config", "ec")):
        config = launch.get(flag)
        if not isinstance(config, dict) or config.get(f"{key}_connector") == "NixlConnector":
            continue
        if config.get(f"{key}_role") in ("kv_producer", "kv_consumer", "ec_producer"):
            return f"{flag} makes this one half of a pair, which a request from vguard could break"
    return None


def _body(response: httpx.Response) -> dict[str, Any]:
    """Of a stream, its first event."""
    try:
        text = response.text
        body = json.loads(text.partition("data:")[2].partition("\n")[0] if text.startswith(("data:", ":")) else text)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _status(response: httpx.Response) -> int:
    """A stream, and in some releases any answer, brings an error with HTTP 200, and its real status inside."""
    body = _body(response)
    error = body if body.get("object") == "error" else body.get("error")
    if not response.is_success or not error:
        return response.status_code
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 500


def _is_scaling(response: httpx.Response) -> bool:
    return response.status_code == 503 and any(text in response.content for text in wording.SCALING)


def _silence() -> bytes:
    data = io.BytesIO()
    with wave.open(data, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))  # half a second
    return data.getvalue()
