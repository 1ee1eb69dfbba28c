"""Which names hold secrets."""

import re

# How the name of a flag, variable or JSON key ends. Plurals count things: --max-num-batched-tokens.
SECRET_ENDING = (
    r"(?:api[-_]?keys?|(?:access|account|auth|license|master|private|secret|signing)[-_]?key(?:[-_]?id)?"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!per_)(?<!first_)(?<!adapter-)token"
    r"|secret|passw(?:or)?d|passphrase|credentials|authorization|connection[-_]?string)"
)
_SECRET_NAME = re.compile(rf"(?:{SECRET_ENDING}|(?:\A|[-_.])(?:key|pass|pwd_?hash|auth))\Z", re.IGNORECASE)
_SECRET_FLAGS = ("--api-key", "--hf-token", "--watermark-config")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-40:]))


def is_secret_flag(word: str) -> bool:
    """Also for an abbreviation, a dotted key, or a plugin's flag."""
    name = word.partition("=")[0].replace("_", "-")
    if not name.startswith("--") or name.endswith("allow-credentials"):
        return False
    if len(name) >= len("--api-k") - 1 and any(flag.startswith(name) for flag in _SECRET_FLAGS):
        return name not in ("--watermark", "--api-")
    return is_secret_name(word.partition("=")[0].removesuffix("+"))
