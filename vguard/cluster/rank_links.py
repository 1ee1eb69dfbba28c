"""Reads the TCP connections of vLLM's processes from /proc, for `policy.ranks` to judge."""

import ipaddress
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from vguard.core.samples import RankLink

Address = tuple[str, int]

ESTABLISHED = "01"


def read_links(pids: Sequence[int]) -> list[RankLink] | None:
    """The links of these processes, given oldest first; None if some of them, or the kernel's table, cannot be read."""
    try:
        inodes = {inode: pid for pid in reversed(pids) for inode in _sockets(pid)}
        ends = dict(_connections("/proc/net/tcp", inodes))
        with suppress(FileNotFoundError):  # no IPv6
            ends.update(_connections("/proc/net/tcp6", inodes))
    except OSError:
        return None
    return [RankLink(near[1], *far, pid) for (near, far), pid in ends.items() if (far, near) not in ends]


def _sockets(pid: int) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield target[8:-1]


def _connections(table: str, inodes: Mapping[str, int]) -> Iterator[tuple[tuple[Address, Address], int]]:
    # psutil would parse this table once for each process, and it is long on a busy server.
    with open(table) as file:
        for words in map(str.split, file):
            if len(words) > 9 and words[3] == ESTABLISHED and words[9] in inodes:
                yield (_address(words[1]), _address(words[2])), inodes[words[9]]


def _address(text: str) -> Address:
    digits, _, port = text.partition(":")
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    host = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    # torch listens on IPv6 and ZeroMQ on IPv4, and both must name a peer alike.
    return str(getattr(host, "ipv4_mapped", None) or host), int(port, 16)
