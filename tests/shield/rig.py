"""The real proxy process, in front of a server that the test plays by hand."""

import asyncio
import contextlib
import functools
import inspect
import socket
import time

import aiohttp
import pytest
from aiohttp import web

from tests.standin import toy_model
from tests.support import console_lines
from vguard.core.launch import Endpoint
from vguard.shield.config import EngineCrash, ProxyConfig, ServerTraits
from vguard.shield.link import ProxyLink
from vguard.shield.proxy.process import remove
from vguard.shield.sockets import PrivateAddress, listen

SSE = {"Content-Type": "text/event-stream"}


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def until(condition, what):
    deadline = time.monotonic() + 90
    while not (await value if inspect.isawaitable(value := condition()) else value):
        if time.monotonic() > deadline:
            pytest.fail(f"waited in vain for {what}")
        await asyncio.sleep(0.02)


async def talk(request):
    """A healthy vLLM."""
    body = await request.json() if request.body_exists else {}
    if request.path in ("/detokenize", "/v1/models"):
        return web.json_response(toy_model.lookup(request.path, body))
    if "completions" not in request.path:
        return web.json_response({})
    if not body.get("stream"):
        return web.json_response(toy_model.answer(body))
    return await send_events(request, toy_model.events(body))


async def send_events(request, events):
    response = web.StreamResponse(headers=SSE)
    await response.prepare(request)
    for event in events:
        await response.write(event)
    return response


class Rig:
    def __init__(self, shield, address, url, session, said):
        self.shield, self.url, self.session, self.said = shield, url, session, said
        self.handler, self.health, self.paths, self.probes = talk, 200, [], 0
        self.address, self._server, self._listener = address, None, None

    async def _handle(self, request):
        if request.path == "/health":
            self.probes += 1
            return web.Response(status=self.health)
        self.paths.append(request.path)
        return await self.handler(request.clone(client_max_size=2**30))

    async def accept_on(self, bound):
        self._server = web.Server(self._handle, handler_cancellation=True, auto_decompress=False)
        self._listener = await asyncio.get_running_loop().create_unix_server(self._server, sock=bound, backlog=2048)

    async def up(self, handler=talk, traits=None):
        self.handler, self.health = handler, 200
        remove([self.address])
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(self.address)
        await self.accept_on(bound)
        self.shield.up(traits or ServerTraits())
        await self.until_health(200)

    def vanish(self):
        """The server's process ends, and the supervisor does not know yet."""
        if self._listener:
            self._listener.close()
            for connection in self._server.connections:
                if connection.transport:
                    connection.transport.abort()

    async def die(self):
        self.shield.down()
        self.vanish()
        await self.until_health(503)

    async def crash(self, number):
        """Dies with the same traceback each time. Gives the shield's verdict."""
        await self.die()
        return await self.shield.crashed(EngineCrash(str(number), "T", suspects_at_once=True))

    async def until_health(self, status):
        async def matches():
            async with self.session.get(self.url + "/health") as answer:
                return answer.status == status

        await until(matches, f"/health to give {status}")

    async def until_count(self, name, count):
        await until(lambda: self.shield.counts[name] == count, f"{count} {name}")

    def ask(self, body=None, path="/v1/completions", method="POST", **options):
        """A task that gives the response, with its body as `data`."""

        async def fetch():
            async with self.session.request(method, self.url + path, json=body, **options) as answer:
                answer.data = await answer.read()
                return answer

        return asyncio.create_task(fetch())

    async def connect(self, head=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(self.url.rpartition(":")[2]))
        writer.write(head)
        return reader, writer


@contextlib.asynccontextmanager
async def rig(handler=talk, client_tls=True, **config):
    """With `handler` None, vLLM is down at first."""
    private, said = PrivateAddress(as_file=True), []
    listener = listen(Endpoint(host="127.0.0.1", port=0))
    url = f"http{'s' if 'tls' in config else ''}://127.0.0.1:{listener.getsockname()[1]}"
    shield = ProxyLink(listener, ProxyConfig(**config), private.address)
    connector = aiohttp.TCPConnector(limit=0, ssl=client_tls)
    async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
        made = Rig(shield, private.address, url, session, said)
        listening = contextlib.ExitStack()
        listening.enter_context(console_lines(said))
        try:
            await shield.start()
            if handler:
                await made.up(handler)
            yield made
            assert not [line for line in said if line.startswith("shield:")]
        finally:
            print(*said, sep="\n")
            await shield.close()
            listening.close()
            made.vanish()
            remove(private.leftovers)
