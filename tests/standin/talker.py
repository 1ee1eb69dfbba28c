"""Plug-in: the stand-in answers with the toy model.

pause_after  no answer gets past this many events, so a test can cut them all at a known place
poison       an ending, played when a request holds `poison_text` ("POISON")
crowd        no request is answered, and no poison acts, until this many have arrived
meet         requests are answered in groups of this many
"""

import json
import threading

from tests.standin import toy_model
from tests.standin.server import sleep_for_ever

DEAD = {"error": {"message": "The server had an error while processing your request.", "code": 500}}


def setup(server):
    crowd = threading.Barrier(server.step.get("crowd") or server.step.get("meet", 1))
    pause_after = server.step.get("pause_after")

    def complete(request):
        body = json.loads(request.body)
        if body.get("max_tokens") == 1:  # vguard's own probe
            request.reply(*((200, toy_model.answer(body)) if server.next_token() else (500, DEAD)))
            return
        server.record("requests.jsonl", {"path": request.path, "body": body, "headers": dict(request.headers)})
        crowd.wait()
        if "poison" in server.step and server.step.get("poison_text", "POISON").encode() in request.body:
            server.end(server.step["poison"])
        if "crowd" in server.step or (pause_after and not body.get("stream")):
            sleep_for_ever()
        if not server.next_token():
            request.reply(500, DEAD)
        elif not body.get("stream"):
            request.reply(200, toy_model.answer(body))
        else:
            request.start_stream()
            for number, event in enumerate(toy_model.events(body)):
                if number == pause_after:
                    sleep_for_ever()
                request.send_chunk(event)
            request.send_chunk(b"")

    def lookup(request):
        request.reply(200, toy_model.lookup(request.path, json.loads(request.body or "{}")))

    server.routes["POST", "/v1/completions"] = server.routes["POST", "/v1/chat/completions"] = complete
    server.routes["POST", "/detokenize"] = server.routes["GET", "/v1/models"] = lookup
