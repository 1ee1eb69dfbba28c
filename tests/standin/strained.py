"""A server under strain.

`POST /strain` sets the figures of `/metrics`: `running`, `waiting`, `cache`, `preempts` (a second).
`POST /take` makes it take `mib` of host memory, `per_second` at a time. With `file`, that goes to the page cache.
"""

import json
import mmap
import threading
import time
from pathlib import Path

MIB = 2**20


def setup(server):
    figures = {"running": 0, "waiting": 0, "cache": 0, "preempts": 0}
    totals = {"at": time.monotonic(), "tokens": 0, "preemptions": 0}

    def metrics(request):
        passed = time.monotonic() - totals["at"]
        totals["at"] += passed
        totals["tokens"] += passed * 50 * figures["running"]
        totals["preemptions"] += passed * figures["preempts"]
        values = {
            "generation_tokens_total": server.tokens + int(totals["tokens"]),
            "num_requests_running": figures["running"],
            "num_requests_waiting": figures["waiting"],
            "kv_cache_usage_perc": figures["cache"],
            "num_preemptions_total": int(totals["preemptions"]),
        }
        request.reply(200, "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()))

    def strain(request):
        figures.update(json.loads(request.body))
        request.reply(200)

    def take(request):
        threading.Thread(target=take_memory, args=(server,), kwargs=json.loads(request.body), daemon=True).start()
        request.reply(200)

    server.held = []
    server.routes["GET", "/metrics"], server.routes["POST", "/take"] = metrics, take
    server.routes["POST", "/strain"] = strain


def take_memory(server, mib, per_second, file=False):
    Path("/proc/self/oom_score_adj").write_text("1000")
    began = time.monotonic()
    if file:
        with open(server.home / "adapter", "w+b") as sparse:
            sparse.truncate(mib * MIB)
            mapped = mmap.mmap(sparse.fileno(), 0, prot=mmap.PROT_READ)
        server.held.append(mapped)
    for taken in range(mib):
        time.sleep(max(0, began + taken / per_second - time.monotonic()))
        server.held.append(len(mapped[taken * MIB : (taken + 1) * MIB]) if file else b"x" * MIB)
    server.record("taken.jsonl", mib)
