"""Adjustments that lengthen a timeout, or trade a feature of vLLM or NCCL for a plainer path."""

from vguard.core.launch import Value
from vguard.recovery import names
from vguard.recovery.remedies.batches import can_starve_encoder
from vguard.recovery.situation import ProposedChange, Situation
from vguard.releases import defaults, features
from vguard.releases.known import is_known

_USUAL_TIMEOUT = 300
_NCCL_WATCHDOG = 600  # torch ends a collective after this, whatever vLLM's step timeout is


def longer_ray_timeouts(s: Situation) -> list[ProposedChange]:
    if is_known(s.launch.version) and not features.RAY_COMPILED_GRAPH.holds_for(s.launch.version):
        return longer_step_timeout(s)
    in_force = defaults.ray_timeouts(s.launch)
    wanted = max(_USUAL_TIMEOUT, 2 * (in_force.get(names.RAY_GET) or 0))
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
        or 0 < len(s.context.gpus) < defaults.world_size(s.launch)
        or (pipelined and features.PIPELINES_NEED_RAY.holds_for(s.launch.version))
    ):
        return []
    return s.move(names.BACKEND, "ray", "mp", "one node holds the model, so Ray is not needed")


def longer_step_timeout(s: Situation) -> list[ProposedChange]:
    ignored = not s.launch.opaque and defaults.backend(s.launch, len(s.context.gpus) or None) == "uni"
    old = s.launch.integer(names.STEP_TIMEOUT) or _USUAL_TIMEOUT
    if ignored or not features.STEP_TIMEOUT_VARIABLE.holds_for(s.launch.version) or old >= _NCCL_WATCHDOG:
        return []
    new = min(_NCCL_WATCHDOG, max(_USUAL_TIMEOUT, 2 * old))
    return s.move(names.STEP_TIMEOUT, str(old), str(new), "a slow step gets longer")


def longer_ready_timeout(s: Situation) -> list[ProposedChange]:
    if not features.READY_TIMEOUT_VARIABLE.holds_for(s.launch.version):
        return []
    old = s.launch.integer(names.READY_TIMEOUT) or 600
    return s.move(names.READY_TIMEOUT, str(old), str(max(1800, 3 * old)), "a slow start gets longer")


def v0_engine(s: Situation) -> list[ProposedChange]:
    if not can_starve_encoder(s) or not features.V0_ENGINE.holds_for(s.launch.version) or s.launch.opaque:
        return []
    moves = _variable(s, names.USE_V1, "0", "the V0 engine does not stall on multimodal items")
    given = s.launch.integer(names.BATCH)
    if not moves or given is None or s.launch.switch("--enable-chunked-prefill") or given >= (s.length or given + 1):
        return moves
    # V0 does not chunk a multimodal prefill, and then refuses --max-num-batched-tokens below --max-model-len.
    whole = s.move(names.BATCH, given, s.length, "V0 takes a prompt in one step") if s.length else []
    return moves + whole if whole else []


def no_speculation(s: Situation) -> list[ProposedChange]:
    given = [flag for flag in names.SPECULATION if s.launch.get(flag) is not None]
    # The old value is left out: it can name a draft model by a URL with credentials.
    moves = [move for flag in given for move in s.move(flag, True, None, "no speculative decoding")]
    return moves if len(moves) == len(given) else []


def no_async_scheduling(s: Situation) -> list[ProposedChange]:
    given = s.launch.switch(names.ASYNC)
    on = features.ASYNC_SCHEDULING_BY_DEFAULT.holds_for(s.launch.version) if given is None else given
    return s.move(names.ASYNC, True, False, "steps no longer overlap") if on else []


def no_multicast(s: Situation) -> list[ProposedChange]:
    return _variable(s, names.NVLS, "0", "NCCL does without NVLink multicast")


def no_custom_all_reduce(s: Situation) -> list[ProposedChange]:
    if (s.launch.integer("--tensor-parallel-size") or 1) < 2:
        return []  # only tensor parallelism uses it
    old = bool(s.launch.switch(names.NO_CUSTOM_ALL_REDUCE))
    return s.move(names.NO_CUSTOM_ALL_REDUCE, old, True, "NCCL does every all-reduce")


def no_peer_to_peer(s: Situation) -> list[ProposedChange]:
    return _variable(s, names.NO_P2P, "1", "GPUs talk through host memory")


def no_compile_cache(s: Situation) -> list[ProposedChange]:
    return _variable(s, names.NO_COMPILE_CACHE, "1", "a damaged compile cache is not read")


def _variable(s: Situation, name: str, new: Value, gain: str) -> list[ProposedChange]:
    return s.move(name, s.launch.get(name), new, gain)
