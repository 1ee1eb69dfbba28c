"""Adjustments that lengthen a timeout, or trade a feature of vLLM or NCCL for a plainer path."""

from vguard.core.launch import Value
from vguard.recovery import names
from vguard.recovery.remedies.batches import can_starve_encoder
from vguard.recovery.situation import ProposedChange, Situation
from vguard.releases import defaults, features
from vguard.releases.known import may_be_older

_NCCL_WATCHDOG = 600  # torch ends a collective after this, whatever vLLM's step timeout is


def longer_ray_timeouts(s: Situation) -> list[ProposedChange]:
    if not may_be_older(s.launch.version) and not features.RAY_COMPILED_GRAPH.holds_for(s.launch.version):
        return longer_step_timeout(s)
    in_force = defaults.ray_timeouts(s.launch)
    wanted = max(defaults.STEP_TIMEOUT, 2 * (in_force.get(names.RAY_GET) or 0))
    moves: list[ProposedChange] = []
    for name in (names.RAY_GET, names.RAY_SUBMIT):
        old = in_force.get(name)
        if old is None or 0 <= old < wanted:  # Ray takes -1 for no timeout
            moves += s.move(name, None if old is None else str(old), str(wanted), "Ray waits longer for a step")
    return moves


def mp_backend(s: Situation) -> list[ProposedChange]:
    """A private cluster is one node, so the same GPUs can be driven without Ray."""
    pipelined = (s.launch.integer("--pipeline-parallel-size") or 1) > 1
    if (
        not s.context.private_ray
        or s.launch.get("--data-parallel-backend") == "ray"
        or s.launch.get(names.BACKEND) not in (None, "ray")
        or 0 < len(s.gpus) < defaults.world_size(s.launch)
        or (pipelined and features.PIPELINES_NEED_RAY.holds_for(s.launch.version))
    ):
        return []
    return s.move(names.BACKEND, "ray", "mp", "one node holds the model, so Ray is not needed")


def longer_step_timeout(s: Situation) -> list[ProposedChange]:
    ignored = not s.launch.opaque and defaults.backend(s.launch, len(s.gpus) or None) == "uni"
    old = s.launch.integer(names.STEP_TIMEOUT) or defaults.STEP_TIMEOUT
    if ignored or not features.STEP_TIMEOUT_VARIABLE.holds_for(s.launch.version) or old >= _NCCL_WATCHDOG:
        return []
    new = min(_NCCL_WATCHDOG, max(defaults.STEP_TIMEOUT, 2 * old))
    return s.move(names.STEP_TIMEOUT, str(old), str(new), "a slow step gets longer")


def longer_ready_timeout(s: Situation) -> list[ProposedChange]:
    if not features.READY_TIMEOUT_VARIABLE.holds_for(s.launch.version):
        return []
    old = s.launch.integer(names.READY_TIMEOUT) or defaults.READY_TIMEOUT
    return s.move(names.READY_TIMEOUT, str(old), str(max(1800, 3 * old)), "a slow start gets longer")


def v0_engine(s: Situation) -> list[ProposedChange]:
    if not can_starve_encoder(s) or not features.V0_ENGINE.holds_for(s.launch.version) or s.launch.opaque:
        return []
    moves = _variable(s, names.USE_V1, "0", "the V0 engine does not stall on multimodal items")
    least = s.lowest(names.SEQUENCES, s.sequences)
    if moves and s.after(moves).sequences < least:  # V0 has a smaller default
        moves += s.move(names.SEQUENCES, s.sequences, least, "V0 would run fewer requests than this by default")
    given = s.launch.integer(names.BATCH)
    if not moves or given is None or s.launch.switch("--enable-chunked-prefill") or given >= (s.length or given + 1):
        return moves
    # V0 does not chunk a multimodal prefill, and then refuses --max-num-batched-tokens below --max-model-len.
    whole = s.move(names.BATCH, given, s.length, "V0 takes a prompt in one step") if s.length else []
    return moves + whole if whole else []


def no_speculation(s: Situation) -> list[ProposedChange]:
    given = [flag for flag in defaults.SPECULATION_FLAGS if s.launch.get(flag) is not None]
    # The old value is left out: it can name a draft model by a URL with credentials.
    moves = [move for flag in given for move in s.move(flag, True, None, "no speculative decoding")]
    if not given or len(moves) < len(given):
        return []
    if metrics := s.launch.text(names.SPECULATION_METRICS):
        moves += s.move(names.SPECULATION_METRICS, metrics, "none", "vLLM refuses these metrics without speculation")
    return moves


def no_async_scheduling(s: Situation) -> list[ProposedChange]:
    given = s.launch.switch(names.ASYNC)
    on = features.ASYNC_SCHEDULING_BY_DEFAULT.holds_for(s.launch.version) if given is None else given
    return s.move(names.ASYNC, True, False, "steps no longer overlap") if on else []


def no_prefix_caching(s: Situation) -> list[ProposedChange]:
    """It is on by default. A block that once holds NaN is then handed to each request with that prefix."""
    return s.move(names.PREFIX_CACHING, True, False, "no request reuses another's cache")


def no_multicast(s: Situation) -> list[ProposedChange]:
    return _nccl_variable(s, names.NVLS, "0", "NCCL does without NVLink multicast")


def no_custom_all_reduce(s: Situation) -> list[ProposedChange]:
    """Leaves the all-reduce to NCCL. The flag turns off only one of the ways around it."""
    if (s.launch.integer("--tensor-parallel-size") or 1) < 2:
        return []  # only tensor parallelism uses them
    old = bool(s.launch.switch(names.NO_CUSTOM_ALL_REDUCE))
    moves = s.move(names.NO_CUSTOM_ALL_REDUCE, old, True, "vLLM's own all-reduce kernel is off")
    if s.context.host.platform != "cuda":
        return moves
    for name, by_default, owner in (
        (names.SYMM_MEM, features.SYMMETRIC_MEMORY_ALL_REDUCE.holds_for(s.launch.version), "torch's"),
        (names.FLASHINFER, features.FLASHINFER_ALL_REDUCE.holds_for(s.launch.version), "FlashInfer's"),
        (names.FLASHINFER_PCIE, False, "FlashInfer's PCIe"),
    ):
        if by_default if s.launch.get(name) is None else s.launch.integer(name):
            moves += _variable(s, name, "0", f"{owner} all-reduce is off")
    return moves + _no_fused_all_reduce(s)


def _no_fused_all_reduce(s: Situation) -> list[ProposedChange]:
    given = s.launch.get(names.COMPILATION)
    config = given if isinstance(given, dict) else {}
    passes = config.get("pass_config") or {}
    if not isinstance(passes, dict) or s.launch.switch(names.EAGER):
        return []
    # A release from before this key would reject it.
    by_default = features.FUSED_ALL_REDUCE.holds_for(s.launch.version) and not may_be_older(s.launch.version)
    if not passes.get("fuse_allreduce_rms", by_default):
        return []
    new = config | {"pass_config": passes | {"fuse_allreduce_rms": False}}
    return s.move(names.COMPILATION, given, new, "no all-reduce is fused into a compiled kernel")


def no_peer_to_peer(s: Situation) -> list[ProposedChange]:
    return _nccl_variable(s, names.NO_P2P, "1", "NCCL sends through host memory")


def _nccl_variable(s: Situation, name: str, new: str, gain: str) -> list[ProposedChange]:
    """The workers of a Ray cluster that was already running have only the variables that vLLM copies to them."""
    on_other_cluster = defaults.uses_ray(s.launch, len(s.gpus) or None) and not s.context.private_ray
    if on_other_cluster and not features.RAY_WORKERS_GET_NCCL_VARIABLES.holds_for(s.launch.version):
        return []
    return _variable(s, name, new, gain)


def no_compile_cache(s: Situation) -> list[ProposedChange]:
    return _variable(s, names.NO_COMPILE_CACHE, "1", "a damaged compile cache is not read")


def _variable(s: Situation, name: str, new: Value, gain: str) -> list[ProposedChange]:
    return s.move(name, s.launch.get(name), new, gain)
