"""A server that is alive but wrong. It reads how from the file that `become` writes, each time that it is asked:

canary     "nan": NaN logits. "nan in decoding": the first token is sound. "other": as after a weight update.
           "waits": it stands in the queue. "stalls": it gets its first token and no more
embeds     the model's embedding, in place of completions; null stands for NaN
rates      how much each of these metrics grows between two readings of /metrics
gauges     further metrics, with their values

The step's key `state` gives a start its first state.
"""

import array
import base64
import collections
import json
import math

from tests.standin.server import CANARY_ROUTE, sleep_for_ever

ANSWERS = {
    None: {},
    "nan": {"pieces": "!" * 8, "logprob": None},
    "nan in decoding": {"pieces": [" 5", *"!" * 7]},
    "other": {"pieces": [" and", " so", " on", ".", " The", " end", ".", "\n"]},
}


def become(home, **state):
    (home / "next.json").write_text(json.dumps(state))
    (home / "next.json").replace(home / "state.json")


def setup(server):
    become(server.home, **server.step.get("state", {}))
    answer_canary, counters = server.answer_canary, collections.Counter()

    def state():
        return json.loads(server.read("state.json"))

    def canary(request, body):
        if (how := state().get("canary")) in ANSWERS:
            return answer_canary(request, body, **ANSWERS[how])
        server.record("canaries.jsonl", body)
        request.start_stream()
        if how == "stalls":
            request.send_event({"choices": [{"text": " 5"}]})
        return sleep_for_ever()

    def embed(request):
        server.record("canaries.jsonl", json.loads(request.body))
        vector = array.array("f", [math.nan if value is None else value for value in state()["embeds"]])
        request.reply(200, {"data": [{"embedding": base64.b64encode(vector).decode()}]})

    def metrics(request):
        counters.update(state().get("rates", {}))
        values = {**counters, **state().get("gauges", {})}
        values["generation_tokens_total"] = server.tokens + counters["generation_tokens_total"]
        request.reply(200, "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()))

    server.answer_canary, server.routes["GET", "/metrics"] = canary, metrics
    if "embeds" in state():
        del server.routes["POST", "/v1/completions"], server.routes[CANARY_ROUTE]
        server.routes["POST", "/v1/embeddings"] = embed
