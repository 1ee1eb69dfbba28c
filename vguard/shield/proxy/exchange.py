"""One HTTP request. If vLLM dies during it, it is held and then sent again or continued, where that is safe."""

import asyncio
import contextlib
import json
import time
from typing import Any

import aiohttp
from aiohttp import web

from vguard.releases.routes import CHAT, COMPLETIONS
from vguard.shield.config import ShieldLimits
from vguard.shield.protocol import errors
from vguard.shield.protocol.errors import DeathSign, ShieldError
from vguard.shield.protocol.requests import ClientRequest, RequestKind, parse_object
from vguard.shield.proxy import access
from vguard.shield.proxy.admission import Admission
from vguard.shield.proxy.client import Client, ClientGone, in_slices
from vguard.shield.proxy.quarantine import RequestOutcome
from vguard.shield.proxy.upstream import BROKEN, READ_BYTES, NotSent, Upstream
from vguard.shield.streams.eligibility import ResumePlan, with_token_ids
from vguard.shield.streams.journal import HEADER, JournalPlan, StreamJournal
from vguard.shield.streams.stream import Plan, Stream, plan_for
from vguard.shield.streams.transcript import Transcript, UpstreamRequest

_BUFFERED_ANSWER = 256 * 2**10  # up to here, an answer is passed on only when it is whole
_ASK_TIMEOUT = aiohttp.ClientTimeout(total=60)
_OWN_HEADERS = ("content-length", HEADER.lower())


class CutByCrash(Exception):
    """The engine has died under this request."""


class Exchange:
    def __init__(self, client: Client, kind: RequestKind, admission: Admission, limits: ShieldLimits) -> None:
        self.client = client
        self._kind = kind
        self._admission = admission
        self._limits = limits
        self._hold_seconds_left = limits.hold_seconds
        self._counted: set[str] = set()
        self._stream: Stream | None = None
        self._is_stream = False  # vLLM has answered with events, in this send or an earlier one
        self._reached = False  # vLLM may have had the request
        self._request: ClientRequest | None = None  # as last admitted
        self._broke = False
        self._only_status = False  # a stream's 200 went out before a cut, and no event
        self._outcome = RequestOutcome.UNSENT
        self._keeping_alive: asyncio.Task[None] | None = None  # from a cut to the next event that is new

    async def run(self) -> web.StreamResponse:
        try:
            for _ in range(self._limits.sends):
                if (response := await self._try_once()) is not None:
                    return response
            raise errors.failed_too_often()
        except ShieldError as failure:
            if self._is_stream and failure.status >= 500:
                self._count("streams_lost")
            return await self.client.fail(failure)
        finally:
            self._end_keep_alive()
            self._admission.open_streams -= self._is_stream

    async def _try_once(self) -> web.StreamResponse | None:
        request, upstream = await self._await_turn()
        self._outcome = RequestOutcome.UNSENT
        try:
            try:
                async with upstream.place(is_probe=self._kind is RequestKind.PROBE):
                    self._outcome = RequestOutcome.LEFT
                    return await self.send(upstream)
            except NotSent:
                self._outcome = RequestOutcome.UNSENT
                if not await self._admission.has_died(upstream, DeathSign.FAINT):
                    await asyncio.sleep(0.25)  # it refused, and yet it answers /health
                return None
            except CutByCrash:
                self._outcome = RequestOutcome.CUT
            except BROKEN as error:
                if self.client.upload_failed:
                    raise ClientGone from error
                if self._outcome is RequestOutcome.SERVED and self.client.response is not None:
                    return self.client.response
                # vLLM closes idle connections, so one break is a weak sign of death. A second is a strong one.
                died = await self._admission.has_died(upstream, DeathSign.STRONG if self._broke else DeathSign.FAINT)
                self._outcome = RequestOutcome.CUT if died else RequestOutcome.LEFT
                if self._broke and not died:
                    raise errors.hung_up() from None
                self._broke = not died
            self._reached = True
            return await self._after_cut(request)
        finally:
            self._admission.leave(request, self._outcome)

    async def _after_cut(self, request: ClientRequest) -> web.StreamResponse | None:
        """None if the request is to be sent again."""
        stream, response = self._stream, self.client.response
        if stream and stream.seen and response is not None:
            stream.cut()
            if stream.kept and (ending := stream.kept.ending()):
                await self.client.write(ending)
                return response
            if not request.replayable:
                raise errors.interrupted("its request depends on state in the server")
            if reason := stream.obstacle():
                raise errors.interrupted(reason)
        elif not request.replayable or (response is not None and stream is None and not self._only_status):
            raise errors.outcome_unknown()
        else:
            self._stream, self._only_status = None, response is not None
        if response is not None and self._keeping_alive is None:
            self._keeping_alive = asyncio.create_task(self._keep_alive())
        return None

    async def _keep_alive(self) -> None:
        """The silence outlasts the restart: vLLM has yet to read the prompt, and to repeat what the client has."""
        with contextlib.suppress(ClientGone):
            while True:
                await self.client.write(b": keep-alive\n\n")
                await asyncio.sleep(self._limits.keep_alive_seconds)

    def _end_keep_alive(self) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()
            self._keeping_alive = None

    async def _await_turn(self) -> tuple[ClientRequest, Upstream]:
        client, admission = self.client, self._admission
        if admission.upstream is None and not self._reached:
            self._check_place()  # before the body is read, so that a flood costs little
        if self._kind in (RequestKind.INFERENCE, RequestKind.LOOKUP) or admission.upstream is None:
            await client.keep_body()
        if self._request is None or self._request.body is not client.body:
            self._request = self.for_admission()
        request = self._request
        turn = admission.enter(request)
        try:
            if not turn.done():
                await self._wait(turn)
        except BaseException:
            admission.leave(request, RequestOutcome.UNSENT)
            raise
        result = turn.result()
        if isinstance(result, ShieldError):
            raise result
        return request, result

    def for_admission(self) -> ClientRequest:
        client = self.client
        content_type = client.request.headers.get("Content-Type", "")
        return ClientRequest(self._kind, client.route, client.body, content_type, client.headers)

    def _check_place(self) -> None:
        if self._kind is RequestKind.PROBE:
            raise errors.unavailable("vLLM is not serving")
        if self.client.room.places <= 0:
            raise errors.unavailable("vLLM is not serving, and too many requests are waiting for it")

    async def _wait(self, turn: "asyncio.Future[Upstream | ShieldError]") -> None:
        client = self.client
        # A request that vLLM had accepted is held even if the limit of held requests is reached.
        # So is one that only waits for suspects to be tried, since vLLM would have served it.
        places = 0 if self._reached or self._admission.upstream else 1
        if places:
            self._check_place()
            header_bytes = sum(len(name) + len(value) for name, value in client.headers)
            if client.body is None or not client.reserve(len(client.body) + header_bytes):
                raise errors.unavailable("vLLM is not serving, and there is no room to hold a request of this size")
        if not self._reached:
            self._count("held")
        deadline = time.monotonic() + self._hold_seconds_left
        client.room.places -= places
        try:
            await asyncio.wait([turn], timeout=self._hold_seconds_left)
            if not turn.done():
                raise errors.unavailable("vLLM has not come back in time")
        finally:
            self._hold_seconds_left = deadline - time.monotonic()
            client.room.places += places

    def _count(self, name: str) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self._admission.counts[name] += 1

    async def send(self, upstream: Upstream) -> web.StreamResponse:
        """Sends the request once, and passes the answer on."""
        client, request = self.client, self.client.request
        body, plan = client.body, self._stream.plan if self._stream else self._resume_plan(upstream)
        url = upstream.url(request.rel_url.raw_path, request.rel_url.raw_query_string)
        ask, journal_length = None, 0 if isinstance(plan, JournalPlan) else None
        if stream := self._stream:
            if reason := stream.obstacle_at(upstream.traits):
                raise errors.interrupted(reason)
            if isinstance(stream.kept, StreamJournal):
                journal_length, body = stream.kept.resume(body or b"")
            elif stream.kept:
                ask = await self._continuation(upstream, stream.kept)
            self._count("continued")
        elif self._reached:
            self._count("replayed")
        if ask:
            url, body = upstream.url(ask.path), json.dumps(ask.fields).encode()
        elif body and isinstance(plan, ResumePlan) and plan.needs_ids_added:
            body = with_token_ids(body)
        # A large body may be answered half way. Older aiohttp then reuses a connection that still owes the rest.
        small = body is not None and len(body) <= READ_BYTES
        reuse = small and self._kind in (RequestKind.INFERENCE, RequestKind.LOOKUP) and not self._broke
        data: Any = client.upload() if body is None else (body or None) if small else in_slices(body)
        headers = self._headers(body) if body else client.headers
        if journal_length is not None:
            headers = [(HEADER, f"{upstream.traits.resume_key} {journal_length}"), *headers]
        del body
        answer = await (upstream.pooled if reuse else upstream.fresh).request(
            request.method, url, headers=headers, data=data, allow_redirects=False
        )
        try:
            events = answer.status == 200 and answer.content_type == "text/event-stream"
            if events and self._kind is RequestKind.INFERENCE and "Content-Encoding" not in answer.headers:
                self._admission.open_streams += not self._is_stream
                self._is_stream = True
                self._stream = self._stream or Stream(plan, client.body or b"")
                return await self._pass_events(upstream, answer, self._stream)
            return await self._pass_body(upstream, answer)
        finally:
            answer.release()  # closes the connection if the answer is unfinished, which makes vLLM drop the request

    def _resume_plan(self, upstream: Upstream) -> Plan:
        if self._kind is not RequestKind.INFERENCE or self.client.body is None:
            return "its request was too large to keep"
        return plan_for(self.client.route, self.client.body, upstream.traits)

    def _headers(self, body: bytes) -> access.Headers:
        others = [(name, value) for name, value in self.client.headers if name.lower() not in _OWN_HEADERS]
        return [*others, ("Content-Length", str(len(body)))]

    async def _continuation(self, upstream: Upstream, transcript: Transcript) -> UpstreamRequest | None:
        """Makes the lookups that continuing a stream needs, with the client's own headers and so its API key."""
        planner, reply = transcript.resume(), None
        while True:
            try:
                ask = planner.send(reply)
            except StopIteration as end:
                final: UpstreamRequest | None = end.value
                return final
            body = json.dumps(ask.fields).encode() if ask.fields else b""
            headers = [pair for pair in self._headers(body) if pair[0].lower() != "accept-encoding"]
            async with upstream.fresh.request(
                "POST" if body else "GET",
                upstream.url(ask.path),
                headers=headers,
                data=body or None,
                allow_redirects=False,
                timeout=_ASK_TIMEOUT,
            ) as answer:
                content = await answer.read()
            await self._judge(upstream, errors.sign_in_answer(answer.status, content))
            reply = parse_object(content) if answer.status == 200 else None

    async def _judge(self, upstream: Upstream, sign: DeathSign | None) -> None:
        if sign is not None and await self._admission.has_died(upstream, sign):
            raise CutByCrash

    async def _pass_body(self, upstream: Upstream, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        client, content = self.client, answer.content
        beginning = b""
        if self._kind is RequestKind.INFERENCE or (
            self._kind is RequestKind.LOOKUP and answer.content_type == "application/json"
        ):
            while len(beginning) < _BUFFERED_ANSWER and not content.at_eof():
                beginning += await content.readany()
            await self._judge(upstream, errors.sign_in_answer(answer.status, beginning))
        outcome = RequestOutcome.SERVED if answer.status == 200 else RequestOutcome.REJECTED
        if client.response is not None:  # a stream was under way
            self._outcome = RequestOutcome.REJECTED
            error = (parse_object(beginning) or {}).get("error")
            detail = f" ({error['message']})" if isinstance(error, dict) and "message" in error else ""
            raise errors.interrupted(f"after its restart, vLLM answered {answer.status}{detail}")
        if beginning and content.at_eof():  # status, headers and body in one write
            self._outcome = outcome
            headers = access.end_to_end(answer.headers.items())
            return web.Response(status=answer.status, reason=answer.reason, headers=headers, body=beginning)
        await client.begin(answer)
        await client.write(beginning)
        del beginning
        while data := await content.readany():
            await client.write(data)
        self._outcome = outcome
        assert client.response is not None
        return client.response

    async def _pass_events(
        self, upstream: Upstream, answer: aiohttp.ClientResponse, stream: Stream
    ) -> web.StreamResponse:
        client, outcome = self.client, RequestOutcome.SERVED
        data = await self._first_bytes(answer)
        while data:
            await self._emit(answer, stream.feed(data), stream, outcome)
            if stream.sign is not None:
                await self._judge(upstream, stream.sign)
                outcome = RequestOutcome.REJECTED
                await self._emit(answer, stream.release(), stream, outcome)
            if stream.kept and stream.kept.closed:
                break
            if isinstance(stream.kept, StreamJournal):
                self._reserve_or_give_up(stream, stream.kept.size)
            data = await answer.content.readany()
        has_known_end = client.route in (COMPLETIONS, CHAT) or isinstance(stream.plan, JournalPlan)
        if not stream.done and outcome is RequestOutcome.SERVED and has_known_end:
            await self._judge(upstream, DeathSign.LIKELY)
        self._outcome = outcome
        self._end_keep_alive()
        await client.begin(answer, same_length=False)
        await client.write(stream.rest())
        assert client.response is not None
        return client.response

    def _reserve_or_give_up(self, stream: Stream, journal: int) -> None:
        client, body = self.client, len(self.client.body or b"")
        if journal > self._limits.body_bytes or not client.reserve(body + journal):
            stream.give_up("there was no room to keep its output")
            client.release()  # or every other journal would find no room at its next token
            client.reserve(body)

    async def _emit(self, answer: aiohttp.ClientResponse, data: bytes, stream: Stream, outcome: RequestOutcome) -> None:
        if stream.seen and self._request:
            self._request.had_output = True
        if stream.done:  # clients hang up as soon as they have read this
            self._outcome = outcome
        if data:
            if not data.startswith(b":"):
                self._end_keep_alive()
            await self.client.begin(answer, same_length=False)
            await self.client.write(data)

    async def _first_bytes(self, answer: aiohttp.ClientResponse) -> bytes:
        """vLLM sends 200 before the engine has seen the request. Holding it back lets a failure get its own status."""
        if data := answer.content.read_nowait():
            return data
        reading = asyncio.ensure_future(answer.content.readany())
        try:
            await asyncio.wait([reading], timeout=self._limits.keep_alive_seconds)
            if not reading.done():
                await self.client.begin(answer, same_length=False)
            return await reading
        finally:
            reading.cancel()
