"""Plug-in: the toy model for thousands of clients, with large bodies, large answers and a busy API loop.

busy          from the first request, nothing is accepted or answered for this many seconds
backlog       of the listening socket
short_of      an ending, played at request `short_at` until the launch has had `remedies` different changes
fault         an ending, played at request `fault_at`
"""

import itertools
import json
import threading
import time
import zlib

from tests.standin import toy_model

TOKEN_SECONDS = 0.01
MAX_NUM_SEQS = 32  # the others wait with their connections open


def remedies_in_force(server):
    """How many other launches came before the first start with this one. A remedy that is undone counts no more."""
    launches = [json.loads(line)["argv"] for line in server.read("starts.jsonl").splitlines()]
    return len({tuple(each) for each in launches[: launches.index(server.words)]})


def setup(server):
    step, numbers, free = server.step, itertools.count(1), threading.Event()
    endings = {step.get("fault_at"): step.get("fault")}
    if remedies_in_force(server) < step.get("remedies", 0):
        endings[step["short_at"]] = step["short_of"]
    batch = threading.Semaphore(MAX_NUM_SEQS)
    free.set()

    def arrive():
        number = next(numbers)
        if number == 1 and "busy" in step:
            free.clear()
            threading.Timer(step["busy"], free.set).start()
        free.wait()
        if number in endings:
            server.end(endings[number])

    def complete(request):
        body = json.loads(request.body)
        if body.get("max_tokens") != 1:  # not vguard's own probe
            arrive()
        server.next_token()
        if not body.get("stream"):
            request.reply(200, toy_model.answer(body))
            return
        request.start_stream()
        with batch:
            for event in toy_model.events(body):
                request.send_chunk(event)
                time.sleep(TOKEN_SECONDS)
        request.send_chunk(b"")

    def embed(request):
        arrive()
        body = json.loads(request.body)
        request.reply(200, {"crc": zlib.crc32(body["input"].encode()), "data": "0" * body.get("dimensions", 0)})

    def lookup(request):
        request.reply(200, toy_model.lookup(request.path, json.loads(request.body or "{}")))

    def accept(usual=server.listener.get_request):
        free.wait()
        try:
            return usual()
        except OSError:  # out of descriptors: asyncio pauses too
            time.sleep(0.1)
            raise

    server.listener.get_request = accept
    server.listener.request_queue_size = step.get("backlog", 1024)
    server.routes["POST", "/v1/completions"] = server.routes["POST", "/v1/chat/completions"] = complete
    server.routes["POST", "/detokenize"] = server.routes["GET", "/v1/models"] = lookup
    server.routes["POST", "/v1/embeddings"] = embed
