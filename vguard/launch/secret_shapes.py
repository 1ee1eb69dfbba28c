"""Finds the secrets that a text gives away by itself: after a telling name, in a URL, or by their look."""

import re
from collections.abc import Iterator

from vguard.launch.secret_names import (
    MASK,
    Secrecy,
    is_placeholder,
    is_secret,
    looks_like_a_key,
    looks_random,
    secrecy,
)

Span = tuple[int, int]

# The closing quote or bracket is optional, since a line may have been cut short.
QUOTED = r"""\\"(?:(?!\\").)*|"(?:[^"\\\n]|\\.)*|'(?:[^'\\\n]|\\.)*"""
LIST = r"""\[(?:\\"(?:(?!\\").)*\\"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[^\]\n])*"""
BARE = r"""[^\s'"\\,;&(){}\[\]]+"""
SCHEME = r"(?:(?:Bearer|Basic|Token) +)?"
_PROSE = r"(?:a|and|as|belongs|flag|for|has|if|in|is|must|needs|on|option|or|takes|the|to|was|when|with)(?!\S)"
# --api-key takes several; the further ones are told from prose by a digit, dash or underscore.
FLAG_VALUES = rf"{QUOTED}|(?!-|{_PROSE}){BARE}(?: +(?=[A-Za-z]*[0-9]|[A-Za-z]+[-_])\w[\w.=+-]*(?!\S))*"
WATERMARK = r"""(?P<name>watermark_config['"]?[=:] ?\w*[({][^)}\n]{0,200}?key['"]?[=:] ?)(?P<value>[^,)}\n]+)"""

# api_key='x' and HF_TOKEN=x; 'api_key': ['x']; api-key: x; --api-key x; ['--api-key', 'x'].
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<flag>--[\w.-]*\w)(?: +|['"], )|(?P<name>[\w.-]+)"""
    rf"""(?:=| = (?=['"])|\\*['"] ?: ?|: +(?!{_PROSE})))"""
)
_VALUE = re.compile(rf"""{LIST}|\{{[^}}\n]*|b?(?:{QUOTED})|\\+"[^"\\\n]*|{SCHEME}{BARE}""")
_FLAG_VALUES = re.compile(FLAG_VALUES)
_QUERY_VALUE = re.compile(r"""[^\s&'"\\]+""")
_OPENING = re.compile(r"""\{|\[?(?P<quote>b?\\*['"])?""")

# A password may hold any character, so the last @ before what is surely a host ends it. Else the first host does.
_PASSWORD = r"""(?:(?!://|['"][,:})\]])\S){0,512}"""
_HOST_AND_PORT = r"(?:localhost|[\w-]*\.[\w.-]*):\d{1,5}[/?#]"
_USER = rf"(?!{_HOST_AND_PORT})[^\s/:]{{0,128}}:"
_IN_URL = (
    rf"://(?P<value>{_USER}{_PASSWORD})@(?=[\w-]+[.:]\w|\[)",
    r"""://(?P<value>[^\s/?#"]{1,512})@""",
    rf"://(?P<value>{_USER}(?!\d{{1,5}}/){_PASSWORD})@(?![^@]{{0,512}}?{re.escape(MASK)}@)",
)
_ISSUED = (
    r"hf_[A-Za-z0-9]{20,}|(?:sk|nvapi|glpat|xox[abeprs])-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|(?:gh[pousr]|github_pat)_\w{30,}|ya29\.[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
)
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        WATERMARK,
        r"""(?i)\bCookie: +(?P<value>[^\s=]+=[^\s;]*(?:; [^\s=]+=[^\s;]*)*)""",
        r"(?i)%3A%2F%2F(?P<value>[\w.-]{0,128}%3A[\w.%+~-]{1,512})%40",  # a URL within a URL
        r"\bBearer +(?P<value>[\w.~+/=-]{8,})",
        rf"(?<![\w-])(?P<value>{_ISSUED})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<value>[\w\s+/=\\]+)",
        r"//(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<value>[\w/-]+)",
    )
]
_URL_SHAPES = [re.compile(pattern) for pattern in _IN_URL]
# A word of its own: not part of a path, a file name or a C++ symbol.
_LONG_WORD = re.compile(r"(?<![\w/.+-])[A-Za-z0-9]{20,}={0,2}(?![\w/+-]|\.\w)")


def mask_shapes(text: str) -> str:
    pieces, done = [], 0
    for start, end in sorted(secret_spans(text)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def secret_spans(text: str) -> Iterator[Span]:
    yield from _after_names(text)
    for url in re.finditer("://", text) if "@" in text else ():
        if found := next(filter(None, (shape.match(text, url.start()) for shape in _URL_SHAPES)), None):
            yield found.span("value")
    for shape in _SHAPES:
        yield from (match.span("value") for match in shape.finditer(text) if not is_placeholder(match["value"]))
    yield from (match.span() for match in _LONG_WORD.finditer(text) if looks_random(match[0]))


def _after_names(text: str) -> Iterator[Span]:
    done = 0
    for named in _NAME.finditer(text):
        name, in_query = named["flag"] or named["name"], text[named.start() - 1 : named.start()] in ("?", "&")
        if named.start() < done or not (secrecy(name) or in_query):
            continue
        found = (_FLAG_VALUES if named["flag"] else _QUERY_VALUE if in_query else _VALUE).match(text, named.end())
        if found is None:
            continue
        start, end = _without_quotes(found)
        value = text[start:end]
        if (is_secret(name, value) or looks_like_a_key(value)) if in_query else _is_secret_in_prose(named, value):
            yield start, end
        if not in_query:
            done = end if secrecy(name) is Secrecy.CERTAIN or found[0].startswith("[") else done


def _without_quotes(found: re.Match[str]) -> Span:
    """Of a list, all between the first and the last quote, so that JSON stays JSON."""
    opening = _OPENING.match(found[0])
    assert opening
    closing = opening["quote"].lstrip("b") if opening["quote"] and found[0].startswith("[") else ""
    return found.start() + opening.end(), found.start() + max(opening.end(), len(found[0].removesuffix(closing)))


def _is_secret_in_prose(named: re.Match[str], value: str) -> bool:
    """A log is full of other keys and tokens: `Missing key: lm_head.weight`, `unexpected token: x`."""
    name = named["flag"] or named["name"]
    if not is_secret(name, value):
        return False
    if secrecy(name) is Secrecy.CERTAIN:
        return not named[0].lower().startswith("token: ") or looks_like_a_key(value)
    if named[0].startswith(f"{name}: ") and not name.lower().startswith("x-"):
        return looks_like_a_key(value)
    is_setting = name.isupper() or name.startswith("--") or name.lower().startswith("x-")
    is_password = re.search(r"(?i)(?:pass|pw|auth)\Z", name) is not None
    return is_setting or is_password or looks_like_a_key(value)
