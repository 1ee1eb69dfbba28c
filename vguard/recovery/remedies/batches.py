"""Adjustments to how much vLLM takes on at once: sequences, batched tokens, context length and multimodal items."""

import math

from vguard.core.failure import Cause
from vguard.recovery.names import BATCH, KV_BYTES, LENGTH, MM_LIMIT, SEQUENCES
from vguard.recovery.situation import ProposedChange, Situation, raises
from vguard.releases import defaults, features

MIN_SEQUENCES = 8
MIN_BATCH = 512  # below this, prefill slows a great deal and frees next to nothing
MIN_LENGTH = 128  # for a length that vLLM itself says will fit
MIN_HALVED_LENGTH = 1024  # for a guess

_SMALLEST_DEFAULT_SEQUENCES = 128  # the CPU build's
_LARGEST_DEFAULT_SEQUENCES = 1024
# Generous: a 70B model's activations take about half of this. It only rules out steps that cannot work.
_ACTIVATION_GIB_PER_TOKEN = 0.5 / 1024


def fewer_sequences(s: Situation) -> list[ProposedChange]:
    if s.guessing and not s.knows_sequences:
        return []  # no value is sure to be a cut and to leave half
    # Warm-up runs the limit itself. Under load, a limit above the peak would change nothing.
    peak = s.figures.peak_seqs if s.serving else None
    limit = _least_sequences(s)
    return _sequences(s, limit, min(limit, peak or limit) // 2, "fewer requests run at once")


def _least_sequences(s: Situation) -> int:
    """The lowest that the limit in force can be. Only a value below that is sure to be a cut."""
    if s.knows_sequences:
        return s.sequences
    seen = max(s.figures.peak_seqs or 0, s.history.first_peak or 0)
    return min(s.sequences, max(_SMALLEST_DEFAULT_SEQUENCES, seen))


def mamba_sequences(s: Situation) -> list[ProposedChange]:
    limit = s.figures.mamba_max_seqs
    if limit is None or limit < _sequence_floor(s):
        return []
    old = s.launch.integer(SEQUENCES)
    if old is None and limit >= s.sequences:  # the default is larger than was assumed
        return s.move(SEQUENCES, None, limit, "the Mamba cache holds no more") if limit <= s.batch else []
    return _sequences(s, s.sequences, limit, "the Mamba cache holds no more")


def _sequence_floor(s: Situation) -> int:
    active = s.launch.integer("--max-num-active-seqs") or 0  # vLLM refuses a limit below it
    return max(MIN_SEQUENCES, math.ceil((s.history.first_peak or 0) / 4), active)


def _sequences(s: Situation, in_force: int, wanted: int, gain: str) -> list[ProposedChange]:
    new = max(wanted, _sequence_floor(s), s.lowest(SEQUENCES, in_force))
    if new >= in_force:
        return []
    return s.move(SEQUENCES, s.sequences if s.knows_sequences else None, new, gain)


def smaller_batch(s: Situation) -> list[ProposedChange]:
    peak = s.figures.peak_batched_tokens if s.serving else None
    return _batch(s, min(s.batch, peak or s.batch) // 2, "fewer tokens in each step")


def batch_for_cache(s: Situation) -> list[ProposedChange]:
    """What a smaller step frees goes to the KV cache, unless the user has fixed the cache's size."""
    if s.launch.get(KV_BYTES) or s.launch.get("--num-gpu-blocks-override") or s.figures.mamba_max_seqs:
        return []
    tried = any(step.failure.cause is Cause.KV_CACHE_TOO_SMALL and not step.proven for step in s.history.steps)
    if tried and s.batch <= 2048:
        return []
    if _missing_gib(s) > (s.batch - _batch_floor(s)) * _ACTIVATION_GIB_PER_TOKEN:
        return []
    return _batch(s, s.batch // 4, "leaves more memory for the KV cache")


def _missing_gib(s: Situation) -> float:
    have, fits = s.figures.kv_gib, s.figures.estimated_max_len
    if have is None:
        return 0.0
    return have * (s.length / fits - 1) if have > 0 and fits and s.length else max(0.0, -have)


def _batch_floor(s: Situation) -> int:
    if _floor_is_unknown(s):
        return s.batch
    drafts = defaults.draft_tokens(s.launch)
    # Later releases cut their default to the batched tokens, but leave no room for drafts.
    fitted = features.BATCH_DEFAULTS_FIT_EACH_OTHER.holds_for(s.launch.version) and not drafts
    sequences = s.sequences if s.knows_sequences or fitted else _LARGEST_DEFAULT_SEQUENCES
    floors = [MIN_BATCH, sequences * (1 + drafts), s.launch.integer("--max-num-scheduled-tokens") or 0]
    floors.append(s.lowest(BATCH, s.batch))
    if not s.chunked_prefill:
        floors.append(s.length or 0)
    # Where a remedy raised --max-num-batched-tokens, less did not work.
    raised = (change for step in s.history.steps for change in step.changes if change.name == BATCH and raises(change))
    return max(floors + [change.new for change in raised if isinstance(change.new, int)])


def _floor_is_unknown(s: Situation) -> bool:
    """Whether a batch must hold something whose size vguard cannot tell: a prompt, a multimodal item or a block."""
    model = s.context.model
    # vLLM checks the batch against an automatic length before it shortens that length.
    whole_prompts = not s.chunked_prefill and (s.length is None or s.launch.integer(LENGTH) == -1)
    whole_items = s.launch.switch("--disable-chunked-mm-input") or (model and model.encoder == "with-decoder")
    mamba = (model and model.shape and model.shape.attention == "hybrid") or s.launch.get("--mamba-cache-mode")
    whole_blocks = (
        mamba
        and features.MAMBA_BLOCK_MUST_FIT_BATCH.holds_for(s.launch.version)
        and s.launch.switch("--enable-prefix-caching") is not False
    )
    return bool(whole_prompts or whole_items or whole_blocks or (s.guessing and not s.knows_batch))


def _batch(s: Situation, wanted: int, gain: str) -> list[ProposedChange]:
    # No step can be larger than every sequence at full length, and some models fail on a limit above that.
    new = max(min(wanted, s.sequences * (s.length or wanted)), _batch_floor(s))
    # A smaller batch can make a multimodal model hang, or reject large items.
    return s.move(BATCH, s.batch if s.knows_batch else None, new, gain, lossy=s.multimodal) if new < s.batch else []


def can_starve_encoder(s: Situation) -> bool:
    """Whether a multimodal item that is larger than the encoder budget would hang this launch."""
    return s.multimodal and features.LARGE_MM_ITEM_HANGS.holds_for(s.launch.version) and not defaults.runs_v0(s.launch)


def larger_batch(s: Situation) -> list[ProposedChange]:
    """No item exceeds a batch of --max-model-len tokens. That may not fit the GPU, so the batch grows in stages."""
    if not can_starve_encoder(s) or s.length is None or defaults.chunked_prefill(s.launch) is False:
        return []
    wanted = min(s.length, max(4 * s.batch, 8192))
    while wanted > s.batch:
        if moves := s.move(BATCH, s.batch, wanted, "a multimodal item larger than this stalls the scheduler"):
            return moves
        wanted //= 2
    return []


def batch_for_item(s: Situation) -> list[ProposedChange]:
    item = s.figures.item_tokens
    if item is None:
        return []
    new = (item // 256 + 1) * 256
    if new <= s.batch:
        return []
    return s.move(BATCH, s.batch, new, f"one multimodal item takes {item} tokens")


def fewer_items(s: Situation) -> list[ProposedChange]:
    found = s.figures.items_found
    given = s.launch.get(MM_LIMIT)
    limits = dict(given) if isinstance(given, dict) else {}
    modality = s.figures.item_modality or (next(iter(limits)) if len(limits) == 1 else "image")
    entry = limits.get(modality)
    count = entry.get("count") if isinstance(entry, dict) else entry
    if not found or found < 0 or (isinstance(count, int) and found >= count):
        return []
    limits[modality] = {**entry, "count": found} if isinstance(entry, dict) else found
    return s.move(MM_LIMIT, given, limits, f"a prompt holds at most {modality}={found}", lossy=True)


def length_that_fits(s: Situation) -> list[ProposedChange]:
    if s.figures.mamba_max_seqs or (s.figures.kv_gib is not None and s.figures.kv_gib <= 0 and s.chunked_prefill):
        return []  # a shorter --max-model-len would not help
    lossy = s.history.has_served or (s.launch.given(LENGTH) is not None)
    fits = s.figures.estimated_max_len or s.figures.kv_tokens
    if fits is None:  # the oldest releases log no estimate
        return _length(s, max((s.length or 0) // 2, MIN_HALVED_LENGTH), "a shorter context needs less cache", lossy)
    new = fits * 95 // 100
    return _length(s, new, f"the KV cache holds about {fits} tokens", lossy) if new >= MIN_LENGTH else []


def shorter_length(s: Situation) -> list[ProposedChange]:
    return _length(s, max((s.length or 0) // 2, MIN_HALVED_LENGTH), "longer requests are rejected", True)


def _length(s: Situation, new: int, gain: str, lossy: bool) -> list[ProposedChange]:
    old = s.length
    if old is None and not (s.figures.estimated_max_len or s.figures.kv_tokens):
        return []
    if (old is not None and new >= old) or new < (s.launch.integer("--long-prefill-token-threshold") or 0):
        return []
    return s.move(LENGTH, old, new, gain, lossy=lossy)
