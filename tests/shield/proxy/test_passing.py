"""While vLLM is healthy, the shield must not be noticed."""

import asyncio
import gzip
import hashlib
import ssl

import aiohttp
import psutil
import pytest
import trustme
from aiohttp import web
from yarl import URL

from tests.shield.rig import SSE, in_loop, rig, send_events, until
from tests.standin import toy_model
from vguard.shield.config import ShieldLimits, TlsConfig

MIB = 2**20


async def echo(request):
    digest = hashlib.sha256()
    async for data in request.content.iter_any():
        digest.update(data)
    seen = {"method": request.method, "target": request.raw_path, "sha": digest.hexdigest()}
    headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/elsewhere")]
    return web.json_response({**seen, "headers": list(request.headers.items())}, status=307, headers=headers)


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        peaks = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
    return peaks[0] if peaks else psutil.Process(pid).memory_info().rss


@in_loop
async def test_requests_and_answers_pass_unchanged():
    async with rig(echo) as r:
        packed = gzip.compress(b"not json")
        for method, target in [("POST", "/v1/completions"), ("PUT", "/a%2Fb/../c//d?x=%20&x=+"), ("DELETE", "/x")]:
            headers = [("X-A", "1"), ("X-A", "é"), ("Content-Encoding", "gzip"), ("Host", "llm.example")]
            options = {"headers": headers, "data": packed, "allow_redirects": False}
            skipped = ("User-Agent", "Accept", "Accept-Encoding", "Content-Type")
            url = URL(r.url + target, encoded=True)
            async with r.session.request(method, url, skip_auto_headers=skipped, **options) as answer:
                seen = await answer.json()
            assert (answer.status, answer.headers.getall("Set-Cookie")) == (307, ["a=1", "b=2"])
            assert (seen["method"], seen["target"]) == (method, target)
            assert seen["sha"] == hashlib.sha256(packed).hexdigest()
            added = [
                ("Content-Length", str(len(packed))),
                ("X-Forwarded-For", "127.0.0.1"),
                ("X-Forwarded-Proto", "http"),
            ]
            assert sorted(tuple(pair) for pair in seen["headers"] if pair[0] != "Connection") == sorted(headers + added)

        answer = await r.ask(path="/x", method="HEAD", allow_redirects=False)
        assert (answer.status, answer.data, answer.content_length > 0) == (307, b"", True)
        answer = await r.ask(data=b"x" * 2000, expect100=True, allow_redirects=False)
        assert hashlib.sha256(b"x" * 2000).hexdigest().encode() in answer.data
        reader, writer = await r.connect(b"GET /x HTTP/1.0\r\nX-Latin: \xe9\r\n\r\n")
        assert b" 307 " in await reader.read()
        writer.close()
        assert set(r.shield.counts.values()) == {0}


@in_loop
async def test_a_stream_to_an_http_1_0_client_ends_though_it_asked_for_keep_alive():
    body = b'{"prompt": "a", "stream": true}'
    async with rig() as r:
        head = b"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: %d\r\n\r\n" % len(body)
        reader, writer = await r.connect(head + body)
        # Less than the time after which an idle connection is closed anyway.
        assert (await asyncio.wait_for(reader.read(), 60)).endswith(b"data: [DONE]\n\n")
        writer.close()


@in_loop
async def test_an_upload_far_over_the_limit_streams_through_in_bounded_memory():
    async def upload():
        for _ in range(200):
            yield bytes(MIB)

    async with rig(echo, limits=ShieldLimits(body_bytes=MIB)) as r:
        before = peak_memory(r.shield.pid)
        answer = await r.ask(path="/v1/audio/transcriptions", data=upload(), allow_redirects=False)
        assert hashlib.sha256(bytes(200 * MIB)).hexdigest().encode() in answer.data
        assert peak_memory(r.shield.pid) - before < 20 * MIB


@in_loop
async def test_events_arrive_one_by_one_and_a_client_that_leaves_cancels_its_request():
    running = set()

    async def wait_for_ever(request):
        body = await request.json()
        running.add(id(request))
        try:
            if body["stream"]:
                await send_events(request, [next(toy_model.events(body))])
            await asyncio.Event().wait()
        finally:
            running.remove(id(request))

    async with rig(wait_for_ever) as r:
        whole = r.ask({"prompt": "a", "stream": False})
        answer = await r.session.post(r.url + "/v1/completions", json={"prompt": "a", "stream": True})
        assert (await answer.content.readuntil(b"\n\n")).startswith(b"data: ")
        await until(lambda: len(running) == 2, "both to arrive")
        answer.close()
        whole.cancel()
        await until(lambda: not running, "both to be cancelled")


@in_loop
async def test_clients_that_never_read_or_never_send_are_dropped_in_bounded_memory():
    dropped = []

    async def flood(request):
        await request.read()
        try:
            response = web.StreamResponse(headers=SSE)
            await response.prepare(request)
            while True:
                await response.write(b"data: " + b"x" * 60000 + b"\n\n")
        except (ConnectionError, asyncio.CancelledError):
            dropped.append(request.path)
            return response

    async with rig(flood, limits=ShieldLimits(stall_seconds=2, unread_seconds=2, idle_seconds=2)) as r:
        before = peak_memory(r.shield.pid)
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"
        deaf = [await r.connect(head + b"{}") for _ in range(10)]
        mute = [await r.connect(data) for data in (b"", b"POST /v1/comp", head + b"{")]
        await until(lambda: len(dropped) == 10, "the deaf clients to be dropped")
        for reader, _ in mute:
            assert await reader.read() == b""
        assert peak_memory(r.shield.pid) - before < 30 * MIB
        for _, writer in deaf + mute:
            writer.transport.abort()


@in_loop
async def test_websockets_wait_for_vllm_pass_both_ways_and_close_when_it_dies():
    closes = []

    async def realtime(request):
        if "X-Welcome" not in request.headers:
            return web.Response(status=403)
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        while (message := await socket.receive()).type in (web.WSMsgType.TEXT, web.WSMsgType.BINARY):
            if message.data == "bye":
                await socket.close(code=4001, message=b"so long")
            else:
                await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data * 2)
        closes.append(message.data)
        return socket

    async with rig(None) as r:

        async def connect():
            return await r.session.ws_connect(
                r.url + "/v1/realtime", protocols=["x", "realtime"], headers={"X-Welcome": "1"}
            )

        held = asyncio.create_task(connect())
        await r.until_count("held", 1)
        await r.up(realtime)
        socket = await held
        await socket.send_str("é")
        await socket.send_bytes(b"\xff")
        assert (socket.protocol, await socket.receive_str(), await socket.receive_bytes()) == (
            "realtime",
            "éé",
            b"\xff\xff",
        )
        await socket.close(code=4000)
        await until(lambda: closes == [4000], "the client's close code")

        socket = await connect()
        await socket.send_str("bye")
        assert tuple(await socket.receive())[1:] == (4001, "so long")
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await r.session.ws_connect(r.url + "/v1/realtime")

        socket = await connect()
        await r.die()
        assert (await socket.receive()).data == aiohttp.WSCloseCode.SERVICE_RESTART


@in_loop
async def test_tls_with_client_certificates_and_a_renewed_certificate(tmp_path):
    authority, later = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")

    def context(trusted, certified=True):
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.configure_trust(made)
        if certified:
            authority.issue_cert("client.example").configure_cert(made)
        return made

    tls = TlsConfig(str(tmp_path / "server.pem"), ca_certs=str(tmp_path / "ca.pem"), cert_reqs=2, refresh=True)
    async with rig(echo, context(authority), tls=tls) as r:
        assert b'["X-Forwarded-Proto", "https"]' in (await r.ask({}, allow_redirects=False)).data
        with pytest.raises(aiohttp.ClientError):
            await r.ask({}, ssl=context(authority, certified=False))
        assert len(r.paths) == 1

        later.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "new.pem")
        (tmp_path / "new.pem").replace(tmp_path / "server.pem")
        renewed = context(later)

        async def is_renewed():
            (answer,) = await asyncio.gather(r.ask(path="/health", method="GET", ssl=renewed), return_exceptions=True)
            return not isinstance(answer, Exception)

        await until(is_renewed, "the new certificate")


@in_loop
async def test_a_restart_of_vllm_takes_up_a_renewed_certificate(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    renewed = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(renewed)
    async with rig(client_tls=False, tls=TlsConfig(str(pem))) as r:
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        await r.die()
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await r.ask({}, "/tokenize", ssl=renewed)
        await r.up()
        assert (await r.ask({}, "/tokenize", ssl=renewed)).status == 200
