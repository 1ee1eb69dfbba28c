"""Telling a lost rank from everything else that opens and closes connections."""

import asyncio
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import wait_for
from vguard.cluster.rank_links import read_links
from vguard.core.samples import RankLink
from vguard.launch.read import read_serve
from vguard.policy.ranks import LOOKS_AFTER_RENDEZVOUS, PeerRanks, Rendezvous, find_rendezvous
from vguard.releases.known import NEWEST
from vguard.watchers.base import Observations, WatchContext
from vguard.watchers.ranks import RankAnnouncer, outlive_leader

HTTP, STORE, HANDSHAKE = 8000, 29501, 29550
LEADER, FOLLOWER = Rendezvous(True, STORE, None, 2), Rendezvous(False, STORE, None, 2)


def inbound(host, *ports):
    return [RankLink(port, host, 50000 + number) for number, port in enumerate(ports)]


ONE, TWO = inbound("10.0.0.1", STORE, 40001, 40002), inbound("10.0.0.2", STORE, 40001, 40002)


def verdicts(rendezvous, starting, serving):
    peers = PeerRanks(rendezvous, HTTP)
    return [peers.look(links, False) for links in starting] + [peers.look(links, True) for links in serving]


@pytest.mark.parametrize(
    ("words", "rendezvous"),
    [
        ("-tp 8", None),
        ("-dp 4", None),
        ("-dp 4 -dpl 4", None),
        ("-tp 16 --nnodes 2", Rendezvous(True, STORE, None, 1)),
        ("-tp 24 --nnodes 3 --node-rank 2 --headless --master-port 7", Rendezvous(False, 7, None, 2)),
        ("-dp 4 -dpl 2", Rendezvous(True, None, HANDSHAKE)),
        ("-dp 4 -dpl 0 -dpp 9", Rendezvous(True, None, 9)),
        ("-dp 4 -dpl 2 -dpr 2 --headless", Rendezvous(False, None, HANDSHAKE)),
        ("-dp 2 -tp 8 --nnodes 2", Rendezvous(True, STORE, HANDSHAKE, 1)),
        ("-dp 4 -dpl 2 --data-parallel-backend ray", None),
        ("-dp 4 -dpl 2 --data-parallel-hybrid-lb", None),
        ("-dp 4 -dpl 1 --data-parallel-rank 1", None),
        ("-dp 4 --nnodes 2 --enable-fault-tolerance", None),
        ("-dp 4 --nnodes 2 --fault-tolerance-config.engine_recovery_timeout_sec 600", None),
    ],
)
def test_where_the_ranks_meet(words, rendezvous):
    assert find_rendezvous(read_serve("vllm", ["m", *words.split()], {}, NEWEST)) == rendezvous


def test_the_leader_names_the_rank_that_is_gone_on_the_third_look():
    assert verdicts(LEADER, [ONE + TWO] * 2, [ONE] * 3) == [None] * 4 + ["10.0.0.2"]


def test_a_rank_that_joined_just_before_the_leader_served_is_known():
    assert verdicts(LEADER, [[]], [ONE] * 2 + [[]] * 3)[-1] == "10.0.0.1"


def test_a_rank_that_dies_during_the_start_is_noticed():
    assert verdicts(LEADER, [ONE] * 2 + [[]] * 3, [])[-1] == "10.0.0.1"


def test_a_restarted_rank_that_knocks_at_the_old_store_does_not_hide_its_death():
    assert verdicts(LEADER, [ONE] * 2, [[RankLink(STORE, "10.0.0.1", 60000)]] * 3)[-1] == "10.0.0.1"


@pytest.mark.parametrize(
    ("rendezvous", "store", "passing"),
    [
        (LEADER, ONE[:1], ONE[1:]),
        (FOLLOWER, [RankLink(50000, "10.0.0.1", STORE)], [RankLink(port, "10.0.0.1", 9000) for port in (50001, 50002)]),
    ],
)
def test_a_rank_lives_while_its_own_connection_to_the_store_stands(rendezvous, store, passing):
    """The ranks work over another network, and the model came from a mirror on the other one's machine."""
    assert verdicts(rendezvous, [store + passing] * 5, [store] * 20 + [[]] * 3) == [None] * 27 + ["10.0.0.1"]


def test_clients_on_the_dead_ranks_machine_do_not_hide_its_death():
    assert verdicts(LEADER, [ONE] * 2, [inbound("10.0.0.1", HTTP, HTTP)] * 3)[-1] == "10.0.0.1"


def test_a_follower_finds_its_leader_however_late_it_comes():
    links = [RankLink(50000 + port % 7, "10.0.0.9", port) for port in (STORE, 40001, 40002)]
    assert verdicts(FOLLOWER, [[]] * 30, [[]] * 30 + [links] * 2 + [[]] * 3) == [None] * 64 + ["10.0.0.9"]


def test_a_data_parallel_engine_is_known_though_its_handshake_closes_first():
    handshake, working = inbound("10.0.0.1", HANDSHAKE), inbound("10.0.0.1", 40001, 40002)
    looks = verdicts(Rendezvous(True, None, HANDSHAKE), [handshake] * 50, [working] * 50 + [[]] * 3)
    assert looks == [None] * 102 + ["10.0.0.1"]


@pytest.mark.parametrize(
    ("starting", "serving"),
    [
        pytest.param([ONE] * 2, [[], [], ONE] * 5, id="the table misses lines"),
        pytest.param([ONE] * 2, [ONE[2:]] * 9, id="a proxy closes the idle connections"),
        pytest.param([ONE] * 2, [ONE] + [ONE + TWO] * 9 + [ONE] * 9, id="a port scan while it serves"),
        pytest.param([inbound("10.0.0.7", STORE)] * 9, [[]] * 9, id="a health check of the store"),
        pytest.param([inbound("10.0.0.7", STORE, HTTP, HTTP)] * 9, [[]] * 9, id="the same, from a client"),
        pytest.param([inbound("10.0.0.7", 5600, 5600)] * 9, [[]] * 9, id="a KV cache peer leaves"),
        pytest.param([TWO, []], [[]] * 9, id="a short scan during the start"),
        pytest.param(
            [TWO[:1]] + [[]] * LOOKS_AFTER_RENDEZVOUS, [TWO[1:]] * 9 + [[]] * 9, id="a scanner that comes back later"
        ),
    ],
)
def test_a_healthy_leader_is_left_alone(starting, serving):
    assert set(verdicts(LEADER, starting, serving)) == {None}


def test_no_more_peers_are_trusted_than_the_launch_has():
    assert set(verdicts(Rendezvous(True, STORE, None, 1), [ONE] * 2 + [ONE + TWO] * 5, [ONE] * 9)) == {None}


strangers = st.builds(
    RankLink, st.sampled_from([HTTP, STORE, 40001]), st.sampled_from(["10.0.0.1", "10.0.0.7"]), st.just(1)
)


@given(st.lists(st.lists(strangers, max_size=6), max_size=30))
def test_nothing_that_strangers_do_while_it_serves_ends_a_whole_launch(noise):
    assert set(verdicts(LEADER, [ONE] * 2, [ONE] + [ONE + links for links in noise])) == {None}


@pytest.mark.parametrize("dual", [False, True], ids=["IPv4", "IPv4 on an IPv6 socket"])
def test_links_are_the_open_connections_that_leave_the_processes(dual):
    if dual and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    family, host = (socket.AF_INET6, "::ffff:127.0.0.1") if dual else (socket.AF_INET, "127.0.0.1")
    with socket.create_server((host, 0), family=family, dualstack_ipv6=dual) as server:
        port = server.getsockname()[1]

        def links(*pids):
            return [link for link in read_links(pids) if port in (link.local_port, link.port)]

        code = f"import socket; s = socket.create_connection(('127.0.0.1', {port})); input()"
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as peer:
            connection, (_, far, *_) = server.accept()
            with connection:
                wait_for(
                    lambda: links(os.getpid()) == [RankLink(port, "127.0.0.1", far, os.getpid())], "the inbound link"
                )
                wait_for(lambda: links(peer.pid) == [RankLink(far, "127.0.0.1", port, peer.pid)], "the outbound link")
                wait_for(lambda: links(os.getpid(), peer.pid) == [], "no link within one tree")
                peer.kill()
                peer.wait()
                wait_for(lambda: links(os.getpid(), peer.pid) == [], "no link to the dead peer")


def tether_verdict(attend):
    """What `outlive_leader` says of a store that treats its connections as `attend` does."""

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as store:
            tether = asyncio.create_task(outlive_leader(*store.getsockname()))
            await asyncio.to_thread(attend, store, tether)
            return await tether

    return asyncio.run(run())


def test_the_tether_outlasts_a_closed_connection_but_not_a_closed_store():
    def attend(store, tether):
        store.accept()[0].close()
        with store.accept()[0]:
            assert not tether.done()
            store.close()

    assert "no longer listens" in tether_verdict(attend)


@pytest.mark.parametrize(("rendezvous", "whom"), [(FOLLOWER, "the leading rank"), (LEADER, "the other ranks")])
def test_a_rank_says_whom_it_waits_for_and_whom_it_has_joined(rendezvous, whom, said):
    lines, now = said, 0
    watch = WatchContext(None, None, None, Observations(), lambda: now, None)
    announcer = RankAnnouncer(watch, rendezvous)
    while now <= 130:
        announcer.tell(set(), alone=True)
        now += 1
    assert lines == [f"waiting for {whom}: no connection on port 29501 yet"]
    assert watch.seen.awaits == (None if rendezvous.leads else whom)

    for now in (500, 1000):  # noqa: B007
        announcer.tell({"10.0.0.1"}, alone=False)
    assert lines[1:] == [f"joined {announcer.other} at 10.0.0.1, and watching the connections to it"]
    assert watch.seen.awaits is None
