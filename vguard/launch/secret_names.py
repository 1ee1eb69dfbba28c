"""Which names hold secrets."""

import re

from vguard.releases.hints import nearest
from vguard.releases.table import entries

# How the name of a flag, variable or JSON key ends. Plurals count things: --max-num-batched-tokens.
SECRET_ENDING = (
    r"(?:api[-_]?keys?|(?:access|account|auth|license|master|private|secret|signing)[-_]?key(?:[-_]?id)?"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!per_)(?<!first_)(?<!adapter-)token"
    r"|secret|passw(?:or)?d|passphrase|credentials|authorization|connection[-_]?string)"
)
DASHES = "-\u2013\u2014\u2212"  # word processors turn the first into the others

_SECRET_NAME = re.compile(rf"(?:{SECRET_ENDING}|(?:\A|[-_.])(?:key|pass|auth))\Z", re.IGNORECASE)
_SECRET_FLAGS = ("api-key", "hf-token", "watermark-config")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-40:]))


def is_secret_flag(word: str) -> bool:
    """Also for an abbreviation, a dotted key, a plugin's flag, and a misspelling, which is sure to be reported."""
    if not word.startswith(tuple(DASHES)):
        return False
    path = word.partition("=")[0].partition(" ")[0].lstrip(DASHES).removesuffix("+")
    if "." in path:
        return is_secret_name(path)
    name = path.lower().replace("_", "-").removeprefix("no-")
    if f"--{name}" in entries():
        return name in _SECRET_FLAGS
    if longer := [flag[2:] for flag in entries() if flag.startswith(f"--{name}")]:
        return is_secret_name(name) or (len(name) > 2 and any(flag in _SECRET_FLAGS for flag in longer))
    return is_secret_name(name) or nearest(name, _SECRET_FLAGS, cutoff=0.7) is not None
