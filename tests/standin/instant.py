"""instant.py SOCKET: answers chat requests at once, with the events of a hooked vLLM. For timing the shield."""

import asyncio
import json
import sys
from typing import Any

from aiohttp import web


async def serve(path: str) -> None:
    def event(choice: dict[str, Any], **more: Any) -> bytes:
        head = {"id": "chatcmpl-9d4f0c7e5b2a4c31", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        choice = {"index": 0, "logprobs": None, "finish_reason": None, **choice}
        return b"data: %s\n\n" % json.dumps({**head, "choices": [choice], **more}, separators=(",", ":")).encode()

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json() if request.body_exists else {}
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": {"content": " word" * 50}, "finish_reason": "length"}]})
        entries = b': vguard [0,0,[0,[1234]," text"]]\n' if "X-Vguard-Resume" in request.headers else b""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"delta": {"role": "assistant"}}, prompt_token_ids=None))
        token = entries + event({"delta": {"content": " word"}, "token_ids": None})
        for _ in range(body["max_tokens"]):
            await response.write(token)
            await asyncio.sleep(0)  # as an engine does, a token for every stream in turn
        await response.write(b"data: [DONE]\n\n")
        return response

    await asyncio.get_running_loop().create_unix_server(web.Server(handle, access_log=None), path)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
