"""Ranks that meet over TCP as vLLM's do: once in each life of the leader, and with no eye on each other afterwards."""

import contextlib
import queue
import socket
import threading
import time

from tests.standin.server import fork, sleep_for_ever

LOST_STORE = {
    "stderr": ["torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed."],
    "ends": "exit 1",
}


def setup(server):
    address = (server.arg("--master-addr"), int(server.arg("--master-port")))
    rank = int(server.arg("--node-rank"))
    if not rank:
        server.rank_links = lead(address, int(server.arg("--nnodes")) - 1)
        return
    # A worker holds a follower's connections, and the top process outlives it.
    links = follow(server, address, rank)
    server.record("link_holders.jsonl", fork(sleep_for_ever))
    for link in links:
        link.close()


def lead(address, followers):
    store, data = socket.create_server(address), socket.create_server((address[0], 0))
    arrivals = queue.Queue()

    def attend(connection):
        with connection, contextlib.suppress(OSError):
            while connection.recv(1):
                arrivals.put(connection)

    def accept():
        while True:
            threading.Thread(target=attend, args=(store.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    for connection in [arrivals.get() for _ in range(followers)]:
        connection.sendall(b"%d" % data.getsockname()[1])
    links = [data.accept()[0] for _ in range(2 * followers)]
    for link in links:
        link.sendall(b"!")
    return links


def follow(server, address, rank):
    own = (f"127.0.0.{rank + 1}", 0)  # as if on a machine of its own
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            store = socket.create_connection(address, source_address=own)
            break
        time.sleep(0.02)
    try:
        store.sendall(b"?")
        port = int(store.recv(5))
        links = [socket.create_connection((address[0], port), source_address=own) for _ in range(2)]
        if all(link.recv(1) for link in links):
            return [store, *links]
    except (OSError, ValueError):
        pass
    return server.end(LOST_STORE)
