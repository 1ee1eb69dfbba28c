"""Puts errors together from lines. Ranks print at the same time, so each writer has a traceback of its own."""

import re
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from vguard.diagnosis import markers
from vguard.diagnosis.lines import Line
from vguard.diagnosis.signature import Signature, first_match
from vguard.diagnosis.signatures import BARE, SIGNATURES

# Whose error it is. `fatal` is the engine's too, and ended its process.
Scope = Literal["harmless", "request", "other", "engine", "fatal"]
Key = TypeVar("Key")
Item = TypeVar("Item")

_TRACEBACK = re.compile(r"(?:\+ Exception Group )?Traceback \(most recent call last\):$")
_FRAME = re.compile(r'[\s|]*File "([^"]{1,400})", line \d+(?:,? in (\S{1,100}))?')
_CHAIN = re.compile(r"[\s|]*(?:During handling of the above|The above exception was the direct)")
_TYPE = r"(?:[A-Za-z_]\w{0,60}\.){0,8}"
_EXCEPTION = re.compile(rf"{_TYPE}(?:[A-Z_]\w{{0,60}})?(?:Error|Exception)(?:_\w+|\(\w+\))?(?::|$|\([\'\"])|what\(\): ")
_AFTER_FRAMES = re.compile(rf"{_TYPE}(?:_?[A-Z]\w*|\w*error|timeout)(?:\(\w+\))?(?:: |:?$)")
_ENGINE_PROCESS = re.compile(r"EngineCore|Worker|rank\d")
_MAX_TEXT = 3000
_MAX_FRAMES = 200
_MAX_WRITERS = 64
_MAX_MESSAGE_LINES = 80
_MAX_GAP = 500  # lines of other writers, after which a writer's next line begins something new


@dataclass(frozen=True)
class Clue:
    """A line that says what went wrong."""

    line: int
    text: str
    signature: Signature | None
    frame: tuple[int, str] | None = None  # the innermost frame, as it was printed


@dataclass(eq=False)
class Error:
    """One traceback with those chained to it, or one error line."""

    process: str
    scope: Scope
    stage: str | None
    last_line: int
    frames: list[str] = field(default_factory=list)  # as `path:function`, outermost first
    clues: list[Clue] = field(default_factory=list)
    doubted: bool = False  # the server seemed to work after it
    requests_since: int = 0
    proofs: dict[str, int] = field(default_factory=dict)  # that the engine worked after it, by witness
    # While it is being read:
    expects: Literal["traceback", "frames", "message"] = "traceback"
    frame: tuple[int, str] | None = None
    margin: int = 0  # the width of a prefix that no known collector explains
    message_lines: int = 0

    @property
    def in_engine(self) -> bool:
        return self.scope in ("engine", "fatal")

    def runs_through(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self.frames))


class ErrorReader:
    def __init__(self) -> None:
        self._open: dict[tuple[int, str, str], Error] = {}
        self._heading: dict[str, tuple[int, Scope]] = {}  # by process: what its next traceback is about
        self.last_line = -_MAX_GAP

    def is_idle(self, number: int) -> bool:
        return number - self.last_line > _MAX_GAP

    def is_quoting(self, line: Line, stream: int) -> bool:
        """Whether this line goes on with the message of a request's error, which can hold what a client sent."""
        error = self._current(line, stream)
        return bool(
            error
            and line.source
            and error.scope == "request"
            and error.expects == "message"
            and line.number - error.last_line <= 1
            and not markers.DEATH.match(line.text)
        )

    def read(self, line: Line, stream: int, serving: bool, stage: str | None) -> Error | None:
        """The error that this line belongs to, if any."""
        error = self._current(line, stream)
        text = line.text[error.margin if error else 0 :][:_MAX_TEXT]
        bare = text.lstrip(" \t|")
        heading = _heading(bare)
        if heading:
            self._remember(self._heading, line.process, (line.number, heading))
            self.last_line = line.number

        if opening := _TRACEBACK.search(line.text[-200:]):
            if error is None or error.expects == "message" or heading:
                error = self._begin(line, stream, serving, stage)
            error.expects = "frames"
            margin = len(line.text) - len(opening[0])
            error.margin = 0 if heading or line.source or not line.text[:margin].strip(" |") else margin
        elif heading:
            error = self._begin(line, stream, serving, stage)
            self._add(error, line.number, bare, SIGNATURES, is_exception=False)
        elif frame := _FRAME.match(text):
            error = error or self._begin(line, stream, serving, stage)
            error.expects = "frames"
            error.frame = (line.number, bare)
            _add_frame(error, f"{frame[1]}:{frame[2]}")
        elif error and _CHAIN.match(text):
            error.expects = "traceback"
        elif error and error.expects == "frames":
            # The source lines are indented, and they quote messages that were never raised.
            if _EXCEPTION.match(bare) or _AFTER_FRAMES.match(text.removeprefix("    | ")):
                error.expects, error.message_lines = "message", 0
                self._add(error, line.number, bare, SIGNATURES, is_exception=True)
            elif not text.startswith((" ", "\t")) and first_match(BARE, bare, ()):
                return self._lone(line, bare, stream, serving, stage)
        elif error and _continues(error, line, bare):
            error.message_lines += 1
            is_exception = bool(_EXCEPTION.match(bare))
            if is_exception:
                error.expects = "message"
            if not bare.startswith(("frame #", "raise ", "^")):
                self._add(error, line.number, bare, SIGNATURES, is_exception)
        else:
            return self._lone(line, bare, stream, serving, stage)
        error.last_line = self.last_line = line.number
        return error

    def read_warning(self, line: Line, stream: int, serving: bool, stage: str | None) -> Error | None:
        """Ray reports a lost node or worker as a warning. vLLM's own warnings only ever quote errors."""
        if line.source or not line.text.startswith(("The node with", "A worker died", "Raylet is")):
            return None
        return self._lone(line, line.text[:_MAX_TEXT], stream, serving, stage)

    def _lone(self, line: Line, text: str, stream: int, serving: bool, stage: str | None) -> Error | None:
        is_exception = bool(_EXCEPTION.match(text))
        if text.startswith(("Dumping ", "vguard:")):
            return None
        signatures = SIGNATURES if is_exception or line.level == "error" else BARE
        if not is_exception and not first_match(signatures, text, ()):
            return None
        error = self._begin(line, stream, serving, stage)
        error.expects = "message"
        self._add(error, line.number, text, signatures, is_exception)
        return error

    def _current(self, line: Line, stream: int) -> Error | None:
        error = self._open.get((stream, line.process, line.source))
        return error if error and line.number - error.last_line <= _MAX_GAP else None

    def _begin(self, line: Line, stream: int, serving: bool, stage: str | None) -> Error:
        scope: Scope = "other"
        at, heading = self._heading.get(line.process, (-_MAX_GAP, scope))
        if line.number - at < _MAX_GAP and at >= 0:
            scope = heading
            if at < line.number or _TRACEBACK.search(line.text[-200:]):
                del self._heading[line.process]
        elif markers.REQUEST_SOURCE.search(line.source) or (serving and "apiserver" in line.process.lower()):
            scope = "request" if serving or stage is None else "other"
        elif _ENGINE_PROCESS.search(line.process):
            scope = "engine"
        error = Error(line.process, scope, stage, line.number)
        self._remember(self._open, (stream, line.process, line.source), error)
        self.last_line = line.number
        return error

    def _add(self, error: Error, number: int, text: str, signatures: tuple[Signature, ...], is_exception: bool) -> None:
        if is_exception:
            self._heading.pop(error.process, None)
        if error.scope == "request" and markers.DEATH.match(text):
            error.scope = "engine"  # the old engine's obituary quotes the error that killed it
            error.clues.clear()
        if error.scope == "harmless" or len(error.clues) >= 12:
            return
        signature = first_match(signatures, text, error.frames) if error.scope != "request" else None
        if signature and any(clue.signature is signature for clue in error.clues):
            return
        if signature or is_exception or text.startswith("Value error, "):
            error.clues.append(Clue(number, text, signature, error.frame))
        if signature and signature.fatal and error.scope != "request":
            error.scope = "fatal"

    @staticmethod
    def _remember(table: dict[Key, Item], key: Key, item: Item) -> None:
        table.pop(key, None)
        table[key] = item
        if len(table) > _MAX_WRITERS:
            del table[next(iter(table))]


def _heading(text: str) -> Scope | None:
    if markers.FATAL_HEADING.match(text):
        return "fatal"
    if markers.ENGINE_HEADING.match(text):
        return "engine"
    if markers.REQUEST_HEADING.match(text):
        return "request"
    return "harmless" if markers.HARMLESS.match(text) else None


def _continues(error: Error, line: Line, text: str) -> bool:
    """Whether a line is more of this error's message. Nothing marks the end of one, so go by what is near."""
    if error.message_lines >= _MAX_MESSAGE_LINES or error.doubted:
        return False
    if line.source:
        return True
    if error.scope in ("harmless", "request") or line.level != "raw":
        return False
    return line.number - error.last_line <= 20


def _add_frame(error: Error, frame: str) -> None:
    if len(error.frames) >= _MAX_FRAMES:
        del error.frames[_MAX_FRAMES // 2]
    error.frames.append(frame)
    if markers.FATAL_FRAME.search(frame):
        error.scope = "fatal"
    elif error.scope in ("fatal", "harmless"):
        return
    elif markers.HARMLESS_FRAME.search(frame):
        error.scope = "harmless"
    elif error.scope == "other" and markers.REQUEST_FRAME.search(frame):
        error.scope = "request"
    elif error.scope == "other" and markers.ENGINE_FRAME.search(frame):
        error.scope = "engine"
