"""Two ranks of real vLLM, each under its own vguard."""

import subprocess
import sys

import pytest

from tests.support import free_port
from tests.support.real import START_TIMEOUT, titled

pytestmark = pytest.mark.real

# On a network of its own. A socket in repair mode closes without a packet, as if its machine had rebooted.
LOSE_POWER = """
import asyncio, socket, subprocess, sys
from vguard.watchers.ranks import outlive_leader

async def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    store = socket.create_server(("127.0.0.1", 0))
    tether = asyncio.create_task(outlive_leader(*store.getsockname(), count=2, seconds=1))
    connection, _ = await asyncio.to_thread(store.accept)
    if sys.argv[1] == "reboots":
        connection.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR := 19, 1)
        connection.close()
    else:
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
    print(await tether)

asyncio.run(main())
"""


def start_pair(real, real_guard, both, leader, follower):
    """The follower starts first."""
    return [
        real_guard.serve(*real.ARGS, *both, *own, options=["--name", name], model=real.gpt2, env=real.QUICK)
        for name, own in (("follower", [*follower, "--headless"]), ("leader", leader))
    ][::-1]


def wait_for_pair(leader, follower, starts):
    for rank in (leader, follower):
        rank.wait_for_line("vguard: joined", starts, START_TIMEOUT)
    leader.wait_until_serving(starts, START_TIMEOUT)
    assert leader.complete().json()["usage"]["completion_tokens"] == 4


def blames(*ranks):
    return [len(rank.said("another rank failed first")) for rank in ranks]


def test_killing_either_rank_of_multi_node_mp_brings_the_pair_back(real, real_guard):
    both = ["-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    leader, follower = start_pair(real, real_guard, both, ["--node-rank", 0], ["--node-rank", 1])
    wait_for_pair(leader, follower, 1)

    titled(follower, "Worker")[0].kill()
    wait_for_pair(leader, follower, 2)
    assert blames(leader, follower) == [1, 0]

    titled(leader, "EngineCore")[0].kill()
    wait_for_pair(leader, follower, 3)
    assert blames(leader, follower) == [1, 1]

    for name, rank in (("leader", leader), ("follower", follower)):
        status = rank.status("--name", name)
        assert (status["restarts"], status["degraded"]) == (2, {})
    assert (leader.stop(), follower.stop()) == (0, 0)


@pytest.mark.thorough
def test_killing_a_headless_data_parallel_engine_brings_the_pair_back(real, real_guard):
    both = ["-dp", 2, "-dpl", 1, "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    leader, follower = start_pair(real, real_guard, both, ["--api-server-count", 1], ["--data-parallel-start-rank", 1])
    wait_for_pair(leader, follower, 1)

    titled(follower, "EngineCore")[0].kill()
    wait_for_pair(leader, follower, 2)
    assert blames(leader, follower) == [1, 0]

    assert leader.stop() == 0
    follower.wait_for_line("the connections to the leading rank at 127.0.0.1 have closed")


@pytest.mark.parametrize(("machine", "verdict"), [("reboots", "has reset its"), ("stays off", "has not answered for")])
def test_a_follower_notices_a_leader_that_closed_nothing(real, machine, verdict):
    command = ["unshare", "--net", sys.executable, "-c", LOSE_POWER, machine]
    assert verdict in subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout
