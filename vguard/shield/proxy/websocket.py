"""A WebSocket waits for vLLM like any request. Once open, it holds state that a restart loses, so it just closes."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.exchange import Exchange
from vguard.shield.proxy.upstream import BROKEN, Upstream

_MAX_MESSAGE = 16 * 2**20  # uvicorn's

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_websocket(request: web.BaseRequest) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket"


class WebSocketExchange(Exchange):
    def for_admission(self) -> ClientRequest:
        """Its messages may crash the engine, so no suspect runs beside it. Having no digest, it is never banned."""
        return ClientRequest(RequestKind.INFERENCE, self.client.route, None)

    async def send(self, upstream: Upstream) -> web.StreamResponse:
        request = self.client.request
        if not web.WebSocketResponse().can_prepare(request):
            return web.Response(status=400, text="Invalid WebSocket handshake")
        offered = ",".join(request.headers.getall("Sec-WebSocket-Protocol", ())).split(",")
        try:
            engine = await upstream.fresh.ws_connect(
                upstream.url(request.rel_url.raw_path, request.rel_url.raw_query_string),
                headers=[pair for pair in self.client.headers if not pair[0].lower().startswith("sec-websocket-")],
                protocols=[name.strip() for name in offered if name.strip()],
                max_msg_size=_MAX_MESSAGE,
            )
        except aiohttp.WSServerHandshakeError as refusal:
            return web.Response(status=refusal.status if refusal.status >= 400 else 502)
        # Pings are answered on each side, so the shield has to notice a vanished client itself.
        client = web.WebSocketResponse(
            protocols=[engine.protocol] if engine.protocol else [], max_msg_size=_MAX_MESSAGE, heartbeat=40
        )
        pumps: list[asyncio.Task[None]] = []
        try:
            with contextlib.suppress(*BROKEN):
                await client.prepare(request)
                pumps += [
                    asyncio.create_task(_pump(client, engine, WSCloseCode.GOING_AWAY)),
                    asyncio.create_task(_pump(engine, client, WSCloseCode.SERVICE_RESTART)),
                ]
                await asyncio.wait(pumps)
        finally:
            for pump in pumps:
                pump.cancel()
            await engine.close(code=_sendable(client.close_code, WSCloseCode.GOING_AWAY))
        return client


def _sendable(code: int | None, otherwise: int) -> int:
    """Some close codes only describe a connection's end, and may not stand in a frame."""
    return code if code and code not in (1005, 1006, 1015) else otherwise


async def _pump(source: _Socket, sink: _Socket, code_if_lost: int) -> None:
    with contextlib.suppress(*BROKEN):
        while True:
            message = await source.receive()
            if message.type is WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is WSMsgType.BINARY:
                await sink.send_bytes(message.data)
            elif message.type is WSMsgType.CLOSE:
                await sink.close(code=_sendable(message.data, WSCloseCode.OK), message=(message.extra or "").encode())
                return
            else:
                await sink.close(code=code_if_lost)
                return
