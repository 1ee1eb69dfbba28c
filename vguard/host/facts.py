"""Gathers what preflight's rules need. A dead mount or driver costs a few seconds and a note, never the launch."""

import resource
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vguard.checkpoint.files import read_model
from vguard.core.facts import Facts, SpareFacts
from vguard.core.launch import Launch
from vguard.host import memory, obstacles
from vguard.host.files import missing_files
from vguard.host.gpu.nvml import read_gpus
from vguard.host.gpu.selection import GpusUnknown, used_gpus
from vguard.launch.edit import on_gpus
from vguard.launch.endpoint import endpoint
from vguard.launch.install import Install
from vguard.launch.support import platform, read_support

Fields = dict[str, Any]  # the fields of `Facts` that a probe found
Probe = Callable[[Launch, Install], Fields]


def gather_facts(launch: Launch, install: Install, timeout: float = 5.0, spare_gpus: tuple[str, ...] = ()) -> Facts:
    # Each probe, with the field that says why its facts are absent.
    probes: dict[Probe, str | None] = {_gpus: "gpus_unknown", _model: "model_unknown", _limits: None}
    if not launch.opaque:
        probes |= {_address: None, _paths: None}
    if spare_gpus:
        probes[partial(_spare, spare_gpus)] = None
    results: dict[Probe, Fields] = {}

    def run(probe: Probe) -> None:
        try:
            results[probe] = probe(launch, install)
        except Exception as error:
            results[probe] = _absent(probes[probe], f"vguard failed to look ({error!r})")

    # Daemon threads, because one that is stuck in the kernel must not hold up the exit.
    threads = [threading.Thread(target=run, args=(probe,), daemon=True) for probe in probes]
    deadline = time.monotonic() + timeout
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # at the limit of processes
            thread.run()
    for thread in threads:
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
    fields: Fields = {"spare": SpareFacts(spare_gpus) if spare_gpus else None}
    for probe, reason in probes.items():
        fields |= results.get(probe, _absent(reason, f"no answer came within {timeout:g} s"))
    return Facts(**fields)


def _absent(field: str | None, reason: str) -> Fields:
    return {field: reason} if field else {}


def _gpus(launch: Launch, install: Install) -> Fields:
    kind = platform(launch, install)
    if kind != "cuda":
        return {"platform": kind, "gpus_unknown": f"this vLLM runs on {kind}, and vguard reads only NVIDIA's GPUs"}
    try:
        visible = read_gpus(launch)
    except GpusUnknown as reason:
        return {"gpus_unknown": str(reason)}
    used = used_gpus(launch, visible)
    return {"gpus": visible, "used_gpus": used, "gpu_obstacle": obstacles.gpu_obstacle(launch, used)}


def _spare(ids: tuple[str, ...], launch: Launch, install: Install) -> Fields:
    found = _gpus(on_gpus(launch, ids), install)
    return {"spare": SpareFacts(ids, found.get("gpus"), found.get("gpu_obstacle"))}


def _model(launch: Launch, install: Install) -> Fields:
    files = read_model(launch)
    return {
        "model": files.model,
        "model_unknown": files.unknown,
        "model_damage": files.damage,
        "download": files.download,
        "model_obstacle": obstacles.model_obstacle(launch),
        "support": read_support(launch, install, files.model.architecture if files.model else None),
    }


def _limits(launch: Launch, install: Install) -> Fields:
    free, total = memory.shm_space() or (None, None)
    soft, hard = (limit if limit >= 0 else 2**63 for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    return {"shm_free": free, "shm_total": total, "memory_limit": memory.memory_limit(), "open_files": (soft, hard)}


def _address(launch: Launch, install: Install) -> Fields:
    address = endpoint(launch)
    fields: Fields = {"port_obstacle": obstacles.port_obstacle(address)}
    if address.listens and address.uds:
        fields["stale_socket"] = address.uds if obstacles.stale_socket(address.uds) else None
        fields["socket_blocked"] = obstacles.socket_blocked(address.uds)
    return fields


def _paths(launch: Launch, install: Install) -> Fields:
    return {"missing_files": missing_files(launch, install)}
