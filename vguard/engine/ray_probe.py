"""Asks a Ray cluster what it has. A script for vLLM's interpreter: vguard runs it and never imports Ray itself.

`python ray_probe.py ADDRESS SECONDS` prints MARK and one JSON object. It reads the cluster's state as `ray status`
does and does not become a driver, because each driver leaves a job record and log files on a cluster that is not
ours. Those calls are not public, so `ray.init` is the fallback for a release that has moved them.
"""

import importlib
import json
import os
import signal
import sys
from typing import Any

MARK = "vguard-ray-probe:"


def look(address: str) -> dict[str, Any]:
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        return {"trouble": "package", "detail": str(error)}
    if not hasattr(ray, "init"):  # a folder named ray, such as Ray's own temp folder, on the path
        return {"trouble": "package", "detail": "No module named 'ray'"}
    if not address:
        return {}
    try:
        if "://" not in address:
            try:
                return look_from_outside(ray, address)
            except (AttributeError, ImportError, TypeError):
                pass
        ray.init(address=address, log_to_driver=False)
        return count(ray.nodes(), ray.available_resources())
    except Exception as error:
        return {"trouble": kind_of(error), "detail": str(error) or type(error).__name__}


def look_from_outside(ray: Any, address: str) -> dict[str, Any]:
    address = importlib.import_module("ray._private.services").canonicalize_bootstrap_address(address)
    # Unlike the state reader below, this client raises when it is refused.
    client = ray._raylet.GcsClient(address=address)
    status = client.internal_kv_get(b"__autoscaling_status", None, timeout=10)
    state = importlib.import_module("ray._private.state").GlobalState()
    state._initialize_global_state(
        ray._raylet.GcsClientOptions.create(address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
    )
    nodes = state.node_table()
    # A driver attaches to its node through this socket.
    has_local_node = any(os.path.exists(node["RayletSocketName"]) for node in nodes if node["Alive"])
    return {
        **count(nodes, state.available_resources()),
        "has_local_node": has_local_node,
        "autoscales": autoscales(state, status),
    }


def count(nodes: list[dict[str, Any]], available: dict[str, float]) -> dict[str, Any]:
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    return {
        "nodes": len(alive),
        "gpus": int(sum(resources.get("GPU", 0) for resources in alive)),
        "free_gpus": int(available.get("GPU", 0) + 1e-6),
        "other_devices": any(kind in resources for resources in alive for kind in ("TPU", "NPU", "HPU")),
    }


def autoscales(state: Any, status: bytes | None) -> bool:
    """Whether something can add nodes. Every cluster has an autoscaler, but one that cannot names its types by node."""
    types = list((json.loads(status or "{}").get("autoscaler_report") or {}).get("active_nodes") or ())
    config = state.get_cluster_config() if hasattr(state, "get_cluster_config") else None
    types += [group.name for group in getattr(config, "node_group_configs", ())]
    return any(not name.startswith("node_") for name in types)


def kind_of(error: Exception) -> str:
    if type(error).__name__ == "AuthenticationError":
        return "token"
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__name__ in ("RpcError", "GetTimeoutError"):
        return "unreachable"
    return "other"


def main() -> None:
    signal.alarm(int(sys.argv[2]))  # ends this process even if vguard is gone and Ray blocks in compiled code
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    print(f"\n{MARK}{json.dumps(look(sys.argv[1]))}", flush=True)
    os._exit(0)  # Ray's own exit handlers can wait for the cluster


if __name__ == "__main__":
    main()
