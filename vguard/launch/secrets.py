"""Keeps secrets out of what vguard writes: those that the launch holds, and whatever has the shape of one."""

import base64
import html
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from vguard.core.launch import Change, Launch
from vguard.core.status import Incident
from vguard.launch.edit import changed_variables, command_line
from vguard.launch.secret_names import MASK, is_placeholder, is_secret
from vguard.launch.secret_shapes import mask_shapes
from vguard.launch.secret_values import member_name, secret_words, secrets_of, with_parts

# A shorter value is masked only where its place gives it away, or a key of `1` would garble every number.
_SHORTEST = 4
# A shorter value is masked only as a whole word, and not when it is cut short.
_DISTINCTIVE = 8
_BACKSLASHES = r"(?:\\|%(?:25)*5[Cc]){0,32}"


class Scrubber:
    """Call it on text before that is written anywhere, and before it is cut short or turned into JSON."""

    def __init__(self, launch: Launch | None, extra: Iterable[str] = ()) -> None:
        self._given = {part for text in extra for part in with_parts(text)}
        self.learn(launch)

    def learn(self, launch: Launch | None) -> None:
        """From now on, this launch's secrets are masked too."""
        self._given.update(secrets_of(launch) if launch else ())
        secrets = {form for secret in self._given for form in (secret, secret.strip(), unquote(secret))}
        secrets = {secret for secret in secrets if len(secret.strip()) >= _SHORTEST and not is_placeholder(secret)}
        self._long = [secret for secret in secrets if len(secret) >= _DISTINCTIVE]
        secrets |= {base64.b64encode(secret.encode(errors="replace")).decode().rstrip("=") for secret in self._long}
        # Each comes with a piece that all its spellings share, so that a pattern is compiled only once it may match.
        self._secrets = [
            (secret, max(re.findall("[A-Za-z0-9]*", secret), key=len))
            for secret in sorted(secrets, key=lambda secret: (-len(secret), secret))
        ]

    def __call__(self, text: str) -> str:
        for secret, piece in self._secrets:
            if piece in text:
                text = re.sub(_any_spelling(secret), MASK, text)
        if "..." in text:
            text = self._without_cut_secrets(text)
        return mask_shapes(text)

    def _without_cut_secrets(self, text: str) -> str:
        """pydantic and reprlib shorten a long value to `start...end`."""
        parts = text.split("...")
        for secret in self._long:
            head, tail = secret[:_DISTINCTIVE], secret[-_DISTINCTIVE:]
            for at in range(len(parts) - 1):
                before, after = parts[at], parts[at + 1]
                if (start := before.rfind(head)) >= 0 and secret.startswith(before[start:]):
                    parts[at] = before[:start] + MASK
                if (end := after.find(tail)) >= 0 and secret.endswith(after[: end + len(tail)]):
                    parts[at + 1] = MASK + after[end + len(tail) :]
        return "...".join(parts)

    def value(self, value: Any, name: str = "") -> Any:
        """A flag's value with the same structure, and a mask in place of each secret."""
        if isinstance(value, dict):
            return {self(key): self.value(item, member_name(name, value, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if is_secret(name, str(value)):
            return MASK
        return self(value) if isinstance(value, str) else value

    def change(self, change: Change) -> Change:
        return replace(change, old=self.value(change.old), new=self.value(change.new), reason=self(change.reason))

    def incident(self, incident: Incident) -> Incident:
        return replace(
            incident,
            summary=self(incident.summary),
            action=self(incident.action),
            advice=self(incident.advice),
            evidence=tuple(replace(evidence, text=self(evidence.text)) for evidence in incident.evidence),
            details=tuple(map(self, incident.details)),
            changes=tuple(map(self.change, incident.changes)),
            command=self(incident.command),
        )


def _any_spelling(secret: str) -> str:
    """A pattern for the secret as it stands, or as reprs, JSON, URLs, HTML and shells quote it, one within another."""
    pattern = ""
    for backslashes, plain, other in re.findall(r"(\\*)(?:([A-Za-z0-9]+)|([^\\]))", secret):
        pattern += (_BACKSLASHES if backslashes or other else "") + (plain or _any_escape(other))
    if len(secret) < _DISTINCTIVE:
        return rf"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{{2}})){pattern or re.escape(secret)}(?![A-Za-z0-9])"
    return pattern or re.escape(secret)


def _any_escape(character: str) -> str:
    data, code = character.encode(errors="surrogatepass"), ord(character)
    escapes = {json.dumps(character)[1:-1], ascii(character)[1:-1], repr(data)[2:-1], f"\\u{code:04x}"}
    spellings = {_BACKSLASHES.join(map(re.escape, escape.lstrip("\\").split("\\"))) for escape in escapes}
    spellings |= {re.escape(character), re.escape(html.escape(character)), f"&#{code};"}
    spellings.add("".join(f"%(?:25)*{byte:02x}" for byte in data))
    if character == " ":
        spellings.add(r"\+|%2B")
    if character == "'":
        quote = rf"""{_BACKSLASHES}(?:['"]|%(?:25)*2[27])"""
        spellings.add(f"(?:{quote}){{2,5}}")  # a shell's '"'"' and '\''
    return f"(?i:{'|'.join(sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))})"


def masked_command(launch: Launch, behind: Sequence[str] = ()) -> str:
    """The command as a shell would take it, with all changes, and the changed variables in front."""
    scrub = Scrubber(launch)
    variables = changed_variables(launch)
    unset = [word for name, value in variables.items() if value is None for word in ("-u", name)]
    front = [shlex.join(["env", *unset])] if unset else []
    front += [f"{name}={shell_word(scrub.value(text, name))}" for name, text in variables.items() if text is not None]
    words = [*behind, *command_line(launch)]
    secret = dict(secret_words(words))
    shown = [word.removesuffix(secret[at]) + MASK if secret.get(at) else scrub(word) for at, word in enumerate(words)]
    return " ".join([*front, *map(shell_word, shown)])


def shell_word(word: str) -> str:
    """Quoted, on one line that is safe to show. A line break or a control character needs bash's `$'...'`."""
    if word.isprintable():
        return shlex.quote(word)
    errors = "surrogatepass" if re.search("[\ud800-\udc7f\udd00-\udfff]", word) else "surrogateescape"
    escaped = word.encode(errors=errors).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\x27") + "'"
