"""Tells from the TCP connections between the ranks of one launch when one of the ranks is gone.

vLLM's ranks do not watch each other. When one dies, an idle leader keeps answering /health and a headless rank waits
for ever, and neither can take the restarted rank back. But the kernel closes the dead rank's connections.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vguard.core.launch import Launch
from vguard.core.samples import RankLink
from vguard.releases.defaults import local_engines
from vguard.releases.long_work import is_fault_tolerant

MASTER_PORT = 29501
DATA_PARALLEL_PORT = 29550

# Counts of looks. /proc/net/tcp is not read at one instant and can miss a line, so one look proves nothing.
LOOKS_TO_TRUST = 2
LOOKS_TO_LOSE = 3
LOOKS_AFTER_RENDEZVOUS = 10  # a data-parallel engine closes its handshake as it opens its other connections


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a launch find each other."""

    leads: bool  # the others connect to this rank
    store_port: int | None  # torch's store, open for the leader's whole life
    handshake_port: int | None  # of data-parallel engines, open only during the start
    most_peers: int | None = None

    def is_at(self, link: RankLink) -> bool:
        return (link.local_port if self.leads else link.port) in (self.store_port, self.handshake_port)


def find_rendezvous(launch: Launch) -> Rendezvous | None:
    """None if this launch has no other rank, or is built to outlive one."""
    if is_fault_tolerant(launch) or launch.switch("--enable-elastic-ep"):
        return None
    if launch.text("--data-parallel-backend") == "ray":
        return None
    nodes = launch.integer("--nnodes") or 1
    size = launch.integer("--data-parallel-size") or 1
    headless = bool(launch.switch("--headless"))
    # Behind an outside balancer each node has its own server, and may well go on without the others.
    balanced_outside = launch.get("--data-parallel-rank") is not None or any(
        launch.switch(f"--data-parallel-{kind}-lb") for kind in ("hybrid", "external", "multi-port-external")
    )
    handshake_port = None
    if size > 1 and not balanced_outside:
        handshake_port = launch.integer("--data-parallel-rpc-port") or DATA_PARALLEL_PORT
    if nodes > 1:
        store_port = launch.integer("--master-port") or MASTER_PORT
        return Rendezvous(not launch.integer("--node-rank"), store_port, handshake_port, nodes - 1)
    if handshake_port and (headless or local_engines(launch) < size):
        return Rendezvous(not headless, None, handshake_port)
    return None


class PeerRanks:
    """Tells from a series of looks which hosts are other ranks, and when one of them is gone.

    Strangers connect too: clients, port scanners, health checks. So a peer is a host that came to the rendezvous before
    vLLM served and then held several other connections. It is gone only when all of those are, and so are
    the ones that it had at the rendezvous: the ranks may work over another network, and the rest be a mere download.
    """

    def __init__(self, rendezvous: Rendezvous, http_port: int | None) -> None:
        self._rendezvous, self._http_port = rendezvous, http_port
        self._looks = 0
        self._admits = True
        self._met: dict[str, int] = {}  # host: the last look that saw it at the rendezvous
        self._present: dict[str, int] = {}  # host: looks in a row with its connections
        self._anchors: set[tuple[int, str, int]] = set()  # connections to the rendezvous, seen while their host worked
        self.holders: set[int] = set()  # our processes that have worked with a peer
        self.absent: dict[str, int] = {}  # every known peer: looks in a row without them

    def look(self, links: Sequence[RankLink], has_served: bool) -> str | None:
        """The host of a rank that is gone, if any."""
        self._looks += 1
        if self._admits:
            self._met.update((link.host, self._looks) for link in links if self._rendezvous.is_at(link))
        at_rendezvous = {(link.local_port, link.host, link.port) for link in links if self._rendezvous.is_at(link)}
        links = [link for link in links if not self._rendezvous.is_at(link) and link.local_port != self._http_port]
        working = Counter(link.host for link in links)
        # A restarted rank knocks at the old store too, but with a new connection.
        self._anchors.update(ends for ends in at_rendezvous if ends[1] in working and ends[1] in self._met)
        alive = {*working, *(host for _, host, _ in self._anchors & at_rendezvous)}
        # A serving leader takes no new ranks. That begins with the next look, since a quick start can fall wholly
        # between two looks. A follower always takes them: its connections are ones that it opened itself.
        self._admits = not (has_served and self._rendezvous.leads)
        self._met = {host: look for host, look in self._met.items() if self._looks - look <= LOOKS_AFTER_RENDEZVOUS}
        self._present = {host: self._present.get(host, 0) + 1 for host in self._met if working[host] > 1}
        for host, looks in self._present.items():
            if looks >= LOOKS_TO_TRUST and len(self.absent) != self._rendezvous.most_peers:
                self.absent.setdefault(host, 0)
        self.holders.update(link.pid for link in links if link.host in self.absent)
        self.absent = {host: 0 if host in alive else looks + 1 for host, looks in self.absent.items()}
        return next((host for host, looks in self.absent.items() if looks >= LOOKS_TO_LOSE), None)
