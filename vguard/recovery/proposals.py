"""Words for a remedy that vguard may not take by itself."""

import json
import math
import shlex
from collections.abc import Sequence

from vguard.core.launch import Change, Launch
from vguard.core.text import printable
from vguard.recovery import names
from vguard.recovery.situation import ProposedChange, Situation
from vguard.releases import defaults, features


def propose(moves: Sequence[ProposedChange], launch: Launch, degrade: str) -> str:
    """Completes a sentence that says what vguard does instead."""
    changes = [move.change for move in moves]
    if launch.opaque and (degrade != "off" or any(change.is_flag for change in changes)):
        listed = ", ".join(change.name for change in changes)  # the values rest on arguments that were not seen
        return f"vguard cannot see vLLM's arguments in this command, so change {listed} yourself"
    words = printable(" ".join(_spell(change, launch) for change in changes))
    gains = "; ".join(dict.fromkeys(move.gain for move in moves))
    if defaults.is_multi_node(launch):
        return f"all ranks must agree, so set this on every one of them: {words}"
    level = "all" if any(move.lossy for move in moves) else "safe"
    return f"use {words} ({printable(gains)}), or let vguard do that with --degrade {level} in place of {degrade}"


def _spell(change: Change, launch: Launch) -> str:
    name, value = change.name, change.new
    if value is None:
        return f"no {name}"
    if isinstance(value, bool):
        return name if value else f"--no-{name[2:]}"
    if isinstance(value, list):
        return " ".join([name, *map(str, value)])
    if isinstance(value, dict) and name == names.MM_LIMIT and features.MM_LIMIT_TAKES_PAIRS.holds_for(launch.version):
        value = ",".join(f"{modality}={count}" for modality, count in value.items())
    text = shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))
    return f"{name} {text}" if change.is_flag else f"{name}={text}"


def what_would_fit(s: Situation) -> str:
    """For weights that do not fit: no step of vguard's may change the model or its GPUs."""
    gpus, gpu_gib = defaults.world_size(s.launch), s.gpu_gib
    weights = s.context.model.weights if s.context.model else None
    ways = "a quantized checkpoint or --cpu-offload-gb"
    if gpu_gib is None or gpu_gib <= 0:
        return f"use more GPUs (--tensor-parallel-size {2 * gpus}), {ways}"
    usable = 0.8 * gpu_gib  # the rest is for activations and some cache
    needed = 2 * gpus
    if weights:
        needed = max(needed, 2 ** math.ceil(math.log2(max(1.0, weights.size / 2**30 / usable))))
    return (
        f"about {usable * gpus:.0f} GiB of weights would fit {gpus} x {gpu_gib:.0f} GiB; "
        f"use {needed} GPUs (--tensor-parallel-size), {ways}"
    )
