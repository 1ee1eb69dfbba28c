"""What to write in place of a flag or value that vLLM does not know."""

import difflib
from collections.abc import Iterable

from vguard.core.version import Version
from vguard.releases.known import treated_as
from vguard.releases.table import entries, entry_of, is_removed, is_yet_to_come, spellings

_SPECULATION = "--speculative-config"
_STRUCTURED = "--structured-outputs-config"

# By the start of the removed flag's name. The first match counts; a flag with none is simply dropped.
_SUCCESSORS = {
    "--cuda-graph-sizes": "--cudagraph-capture-sizes or --max-cudagraph-capture-size",
    "--disable-logprobs-during-spec-decoding": _SPECULATION,
    "--disable-mm-preprocessor-cache": "--mm-processor-cache-gb 0",
    "--enable-multimodal-encoder-data-parallel": "--mm-encoder-tp-mode data",
    "--enable-reasoning": "--reasoning-parser alone",
    "--eplb-": "--eplb-config",
    "--guided-decoding-backend": f"{_STRUCTURED}.backend",
    "--guided-decoding-": _STRUCTURED,
    "--log-config-file": "--logging-config",
    "--ngram-prompt-lookup-": _SPECULATION,
    "--num-redundant-experts": "--eplb-config.num_redundant_experts",
    "--num-speculative-tokens": _SPECULATION,
    "--override-pooler-config": "--pooler-config",
    "--rope-": "--hf-overrides",
    "--spec-decoding-": _SPECULATION,
    "--speculative-": _SPECULATION,
    "--task": "--runner and --convert",
    "--typical-acceptance-": _SPECULATION,
}


def successor(flag: str) -> str | None:
    """What took over from a removed flag."""
    if "removed" not in entries().get(flag, {}):
        return None
    return next((new for start, new in _SUCCESSORS.items() if flag.startswith(start)), None)


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    word = word[:80].lower()
    close = difflib.get_close_matches(word, list(valid), n=3, cutoff=cutoff)
    return next((each for each in close if each.startswith(word)), close[0] if close else None)


def nearest_flag(version: Version | None, word: str) -> str | None:
    known = spellings(version)
    bare = word.lstrip("-").lower().replace("_", "-")
    for slip in (f"--{bare}", f"-{bare}"):  # --tp, -port
        if slip in known:
            return slip
    long = [name[2:] for name in known if name.startswith("--")]
    near = nearest(bare, long, cutoff=0.75)
    # Words left out in front or in the middle: --eager, --gpu-utilization.
    parts = set(bare.split("-"))
    near = near or min((name for name in long if parts <= set(name.split("-"))), key=len, default=None)
    return near and f"--{near}"


def is_flag_of_any_release(word: str) -> bool:
    return word in entries() or word.replace("--no-", "--", 1) in entries()


def about_unknown(version: Version | None, word: str) -> tuple[str, str]:
    """Why this release has no such flag, and what to do."""
    version = treated_as(version)
    name = word if word in entries() else word.replace("--no-", "--", 1)
    entry = entry_of(name, version)
    if entry and is_yet_to_come(entry, version):
        return f"{word} came with vLLM {entry['since']}, after {version}", f"Upgrade vLLM, or drop {word}."
    if is_removed(entry, version):
        new = successor(name)
        return f"{word} was removed in vLLM {entry['removed']}", f"Use {new}." if new else f"Drop {word}."
    message = f"vLLM {version} has no flag {word}"
    short = word.rstrip("0123456789")
    if short != word and short in spellings(version):
        return message, f"Write {short} {word[len(short) :]}."
    near = nearest_flag(version, word)
    return message, f"Did you mean {near}?" if near else "Drop it, unless a plugin adds it."
