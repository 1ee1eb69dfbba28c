"""Adjustments to the use of GPU and host memory."""

import math
from dataclasses import replace

from vguard.core.launch import Change, Value
from vguard.recovery import guesses, names
from vguard.recovery.situation import ProposedChange, Situation
from vguard.releases import defaults, features
from vguard.releases.table import has_flag

FLOOR = 2 / 3  # of the user's utilization or cache size
NEAR_FULL = 0.95

_MARGIN = 1.05  # the cache comes out a little different at each start
_SURE_CUT = 2  # hundredths below the lowest default that may be in force
_HEADROOM = "leaves more GPU memory free"
_FEWER_GRAPHS = "captures fewer CUDA graphs"
_BEYOND_BUDGET = 0.03  # of a GPU: more than the CUDA context and NCCL's buffers add to a healthy vLLM's share
# Keys of --compilation-config, a list and its maximum, that win over the sizes for all graphs.
_SPLIT_GRAPH_SIZES = (
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
)


def less_gpu_memory(s: Situation) -> list[ProposedChange]:
    return _cut(s, points=5, share=0.10)


def slightly_less_gpu_memory(s: Situation) -> list[ProposedChange]:
    return _cut(s, points=2, share=0.04)


def less_gpu_memory_if_full(s: Situation) -> list[ProposedChange]:
    """A GPU that vLLM was told to fill, or fills by default, is full without any lack of memory."""
    share = max(NEAR_FULL, defaults.utilization(s.launch) + _BEYOND_BUDGET)
    full = any(gpu.total and gpu.used and gpu.used >= share * gpu.total for gpu in s.gpus)
    return less_gpu_memory(s) if full else less_unified_memory(s)


def less_unified_memory(s: Situation) -> list[ProposedChange]:
    """Where the GPU's memory is the host's, the KV cache would grow into whatever else is freed."""
    return less_gpu_memory(s) if defaults.has_unified_memory(s.gpus) else []


def room_for_graphs(s: Situation) -> list[ProposedChange]:
    """The extensible cache is at its smallest while graphs are captured, whatever the utilization."""
    return [] if defaults.extensible_kv_cache(s.launch) else slightly_less_gpu_memory(s)


def _cut(s: Situation, points: int, share: float) -> list[ProposedChange]:
    """Lower utilization by `points` hundredths, or a fixed cache by `share`, but keep room for the longest request."""
    if s.launch.get("--num-gpu-blocks-override"):
        return []  # the cache keeps its size whatever these say
    if s.launch.integer(names.LENGTH) == -1 and s.history.has_served:
        return []  # an automatic length that is not pinned would shrink with the cache
    if size := s.launch.integer(names.KV_BYTES):
        floor = math.ceil(_first(s, names.KV_BYTES, size) * FLOOR)
        smaller = max(int(size * (1 - min(share, _spare_share(s)))), floor)
        return s.move(names.KV_BYTES, size, smaller, _HEADROOM) if smaller <= size * 0.99 else []
    now, least = defaults.utilization(s.launch), _least_utilization(s)
    doubt = round((now - least) * 100)
    first = _first(s, names.UTILIZATION, defaults.utilization(replace(s.launch, changes=())))
    room = min(now - first * FLOOR, _spare_utilization(s, now))
    points = min(max(points, doubt + _SURE_CUT), math.floor(room * 100 + 1e-6))
    if points <= doubt:
        return []
    return s.move(names.UTILIZATION, None if doubt else now, round(now - points / 100, 6), _HEADROOM)


def _least_utilization(s: Situation) -> float:
    """The lowest that the utilization in force can be. Only a value below that is sure to be a cut."""
    assumed = defaults.utilization(s.launch)
    if s.launch.number(names.UTILIZATION) is not None:
        return assumed
    # The default is 1.0 only with the extensible cache, which vLLM drops by itself for some drivers and connectors.
    least = min(assumed, defaults.assured_utilization(s.launch))
    taken = (s.figures.kv_gib or 0) + (s.figures.weights_gib or 0)
    return assumed if s.gpu_gib and taken > 0.92 * s.gpu_gib else least


def _first(s: Situation, name: str, in_force: float) -> float:
    olds = (change.old for change in s.history.degraded if change.name == name)
    return next((old for old in olds if isinstance(old, int | float)), in_force)


def _spare_share(s: Situation) -> float:
    """How much of the cache may go: what one request of --max-model-len tokens does not need."""
    tokens, length = s.figures.kv_tokens, s.length
    if not tokens or not length or tokens < length:  # with sliding windows, the count can be below the length
        return 0.5
    return max(0.0, 1 - max(length * _MARGIN / tokens, guesses.LEAST_SHARE if s.guessing else 0))


def _spare_utilization(s: Situation, utilization: float) -> float:
    cache, weights, gpu = s.figures.kv_gib, s.figures.weights_gib, s.gpu_gib
    if gpu is None and cache is not None and weights is not None and utilization > 0:
        gpu = (cache + weights) / utilization * 1.15  # activations and graphs take the rest
    if cache is None and gpu and weights is not None:
        cache = gpu * utilization * 0.95 - weights  # old releases do not log it
    if cache is None or not gpu or gpu <= 0:
        return utilization * _spare_share(s)  # the cache is no larger than the whole budget
    return cache * _spare_share(s) / gpu


def eager(s: Situation) -> list[ProposedChange]:
    return s.move(names.EAGER, bool(s.launch.switch(names.EAGER)), True, "no compiling and no CUDA graphs")


def fewer_graphs(s: Situation) -> list[ProposedChange]:
    """The largest graphs take the most memory, so they go."""
    if s.launch.switch(names.EAGER):
        return []
    split = _fewer_split_graphs(s)
    shared = _fewer_shared_graphs(s.after(split))
    if split and any(move.change.name == names.COMPILATION for move in shared):  # that change holds both
        split, shared = [], [move._replace(change=_from(s, move.change)) for move in shared]
    return split + shared


def _from(s: Situation, change: Change) -> Change:
    return replace(change, old=s.launch.get(change.name))


def _fewer_split_graphs(s: Situation) -> list[ProposedChange]:
    given = s.launch.get(names.COMPILATION)
    if not isinstance(given, dict):
        return []
    # A quarter of each keeps every list within its maximum.
    limits = {key: max(_sizes(given.get(key)), default=0) // 4 for key in _SPLIT_GRAPH_SIZES}
    smaller = {key: _capped(given[key], limit) for key, limit in limits.items() if limit > 0}
    return s.move(names.COMPILATION, given, given | smaller, _FEWER_GRAPHS)


def _fewer_shared_graphs(s: Situation) -> list[ProposedChange]:
    """The sizes for prefill and decoding alike. vLLM takes them from one place only."""
    given = s.launch.get(names.COMPILATION)
    config = given if isinstance(given, dict) else {}
    gain = _FEWER_GRAPHS
    keys = ("max_cudagraph_capture_size", "cudagraph_capture_sizes")
    flags = (names.GRAPH_MAX, names.GRAPH_SIZES, names.OLD_GRAPH_SIZES)
    in_config = {key: config[key] for key in keys if config.get(key)}
    in_flags = {flag: s.launch.get(flag) for flag in flags if s.launch.get(flag)}
    sizes = [size for value in (*in_config.values(), *in_flags.values()) for size in _sizes(value)]
    largest = max(sizes, default=min(512, 2 * s.sequences))
    limit = max(8, largest // 4)
    if limit >= largest:
        return []
    if sizes:
        # A list and a maximum must agree.
        lists = [value for value in (*in_config.values(), *in_flags.values()) if isinstance(value, list)]
        limit = max((size for size in _sizes(lists[0]) if size <= limit), default=limit) if lists else limit
        wanted: dict[str, Value] = {flag: _capped(value, limit) for flag, value in in_flags.items()}
        if in_config:
            wanted[names.COMPILATION] = config | {key: _capped(value, limit) for key, value in in_config.items()}
        return [move for name, new in wanted.items() for move in s.move(name, s.launch.get(name), new, gain)]
    if has_flag(s.launch.version, names.GRAPH_MAX):
        return s.move(names.GRAPH_MAX, None, limit, gain)
    if has_flag(s.launch.version, names.OLD_GRAPH_SIZES):
        return s.move(names.OLD_GRAPH_SIZES, None, [limit], gain)  # one value is a maximum
    if given is not None and not config:
        return []  # a bare level cannot be merged
    powers = [2**power for power in range(limit.bit_length())]
    return s.move(names.COMPILATION, given, config | {"cudagraph_capture_sizes": powers}, gain)


def _sizes(value: Value) -> list[int]:
    return [size for size in (value if isinstance(value, list) else [value]) if isinstance(size, int)]


def _capped(value: Value, limit: int) -> Value:
    return ([size for size in _sizes(value) if size <= limit] or [limit]) if isinstance(value, list) else limit


def smaller_mm_cache(s: Situation) -> list[ProposedChange]:
    """Whole GiB, which every release takes. Each API server and engine holds a cache of this size."""
    if not s.multimodal or s.launch.switch(names.NO_MM_CACHE):
        return []
    gain = "a smaller multimodal cache in host memory"
    version = s.launch.version
    if has_flag(version, names.MM_CACHE):
        old = _amount(s, names.MM_CACHE, 4)
        new = max(1, int(old // 4), s.lowest(names.MM_CACHE, old))
        return s.move(names.MM_CACHE, old, new, gain) if new < old else []
    size = s.launch.integer(names.OLD_MM_CACHE) or 4
    new = max(1, size // 4, s.lowest(names.OLD_MM_CACHE, size))
    if features.MM_CACHE_SIZE_VARIABLE.holds_for(version) and new < size:
        return s.move(names.OLD_MM_CACHE, s.launch.get(names.OLD_MM_CACHE), str(new), gain)
    return []


def no_mm_cache(s: Situation) -> list[ProposedChange]:
    if s.launch.switch(names.NO_MM_CACHE):
        return []
    gain = "each multimodal item is processed afresh"
    if has_flag(s.launch.version, names.MM_CACHE):
        return s.move(names.MM_CACHE, _amount(s, names.MM_CACHE, 4), 0, gain)
    return s.move(names.NO_MM_CACHE, False, True, gain)


def less_swap(s: Situation) -> list[ProposedChange]:
    """Only V0 uses swap space, and vLLM may fall back to V0 unasked. It aborts when it has to swap and has no room."""
    old = _amount(s, names.SWAP, 4)
    if old <= 1 or not features.V0_ENGINE.holds_for(s.launch.version):
        return []
    return s.move(names.SWAP, old, max(1, int(old // 4)), "the V0 engine, if in use, pins less host memory")


def fewer_compile_jobs(s: Situation) -> list[ProposedChange]:
    jobs = s.launch.integer(names.COMPILE_JOBS)
    new = 2 if jobs is None else max(1, jobs // 4)  # unset, there is one for each core
    if jobs is not None and new >= jobs:
        return []
    return s.move(names.COMPILE_JOBS, s.launch.get(names.COMPILE_JOBS), str(new), "fewer kernels compile at once")


def _amount(s: Situation, flag: str, default: int) -> float:
    value = s.launch.number(flag)
    if value is None or not math.isfinite(value):
        return default
    return int(value) if value.is_integer() else value
