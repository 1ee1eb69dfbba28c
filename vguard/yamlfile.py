"""Reads a YAML file of `key: value` entries, with their lines, in bounded time and memory."""

import json
import os
import re
import stat
from dataclasses import dataclass
from typing import Any

import yaml

MAX_BYTES = 256 * 1024
MAX_NODES = 5000
MAX_EXPANDED = 4 * MAX_BYTES  # characters, with every alias written out


class YamlError(Exception):
    """Names the file and the line. Never quotes the file, which may hold secrets."""


class YamlBeyondLimits(YamlError):
    """We will not read the file, though a reader without limits might."""


@dataclass(frozen=True)
class YamlEntry:
    key: Any
    value: Any
    line: int
    typed: str | None  # a scalar as it was typed: YAML would make 0.1 of `0.10`, and False of `off`


@dataclass(frozen=True)
class YamlDocument:
    entries: tuple[YamlEntry, ...]  # in order, repeats included
    encoding: str
    empty: bool = False  # nothing but blanks and comments, which is not the same as `{}`


class _Loader(yaml.SafeLoader):
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise OverflowError
        return super().compose_node(parent, index)


def read_yaml(path: str, *, ours: bool = False) -> YamlDocument:
    """A file that is not `ours` is read as strictly as PyYAML does, and never from a pipe, which we would drain."""
    data = _read(path, pipe_ok=ours)
    if ours:  # a comment in another encoding does no harm
        data = data.decode(json.detect_encoding(data), errors="replace").encode()
    text, encoding = _decode(path, data)
    if ours:  # PyYAML rejects a no-break space, and a tab even where YAML allows it
        text = re.sub(r"(?<=\S)[ \t]+", lambda gap: gap[0].replace("\t", " "), text.replace("\u00a0", " "))
    try:
        document = _parse(path, text, encoding)
    except (OverflowError, RecursionError):
        raise YamlBeyondLimits(f"{path} has too many entries, levels or aliases to be a file of options") from None
    except yaml.MarkedYAMLError as error:
        raise YamlError(_explain(path, text, error)) from None
    if ours and (garbled := next((entry for entry in document.entries if "\ufffd" in str(entry)), None)):
        raise YamlError(f"{path}:{garbled.line}: this line is not UTF-8 (save the file as UTF-8)")
    return document


def _read(path: str, pipe_ok: bool) -> bytes:
    try:
        mode = os.stat(path).st_mode
        if not (pipe_ok or stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise YamlBeyondLimits(f"{path} is not a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise YamlError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise YamlBeyondLimits(f"{path} is over {MAX_BYTES // 1024} KiB, too large to be a file of options")
    return data


def _decode(path: str, data: bytes) -> tuple[str, str]:
    """The text and its encoding. PyYAML reads UTF-8, and UTF-16 with a byte-order mark."""
    try:
        reader = yaml.reader.Reader(data)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        if error.encoding == "utf-8" and b"\0" not in data:  # vLLM reads it if the locale has this 8-bit encoding
            raise YamlBeyondLimits(f"{path}:{line}: this line is not UTF-8 (save the file as UTF-8)") from None
        problem = "it holds binary data or a control character; save it as plain text in UTF-8"
        raise YamlError(f"{path}:{line}: not valid YAML: {problem}") from None
    return reader.prefix(len(data)).rstrip("\0"), "UTF-8" if reader.encoding == "utf-8" else "UTF-16"


def _parse(path: str, text: str, encoding: str) -> YamlDocument:
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None or root.tag.endswith(":null"):
        return YamlDocument((), encoding, empty=True)
    if not isinstance(root, yaml.MappingNode):
        if message := _no_break_space(path, text):
            raise YamlError(message)
        raise YamlError(f"{path}:{root.start_mark.line + 1}: expected `key: value` lines, with a space after the colon")
    _expanded_size(root, {})
    loader.flatten_mapping(root)
    entries = []
    for key, value in root.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise YamlError(f"{path}:{line}: a key must be a single word")
        try:
            built = [loader.construct_object(node, deep=True) for node in (key, value)]
        except (ValueError, TypeError, LookupError, AttributeError):  # PyYAML's, for 2024-13-45 or `!!int x`
            raise YamlError(f"{path}:{line}: YAML cannot read this value; put it in quotes") from None
        entries.append(YamlEntry(built[0], built[1], line, value.value if isinstance(value, yaml.ScalarNode) else None))
    return YamlDocument(tuple(entries), encoding)


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Raises OverflowError on an alias bomb, and RecursionError on a loop, before either is built."""
    if id(node) not in sizes:
        if isinstance(node, yaml.ScalarNode):
            size = len(node.value)
        else:
            children = [part for pair in node.value for part in pair] if node.id == "mapping" else node.value  # type: ignore[attr-defined]
            size = sum(_expanded_size(child, sizes) for child in children)
        sizes[id(node)] = size + 16
    if sizes[id(node)] > MAX_EXPANDED:
        raise OverflowError
    return sizes[id(node)]


def _explain(path: str, text: str, error: yaml.MarkedYAMLError) -> str:
    # An unclosed quote or a missing colon is noticed lines after it was made.
    began_earlier = (error.context or "").startswith(("while scanning a", "while parsing a flow"))
    mark = (error.context_mark if began_earlier else None) or error.problem_mark
    where = f"{path}:{mark.line + 1}" if mark else path
    problem = error.problem or "it cannot be parsed"
    if mark and text[mark.index : mark.index + 1] == "\t":
        problem = "it has a tab; use spaces"
    elif message := _no_break_space(path, text):
        return message
    elif "alias" in problem or "tag" in problem:  # PyYAML would quote the value
        problem = "a value starts with * or !; put it in quotes"
    elif "another document" in problem:
        problem = "a second document starts here; keep one"
    return f"{where}: not valid YAML: {problem}"


def _no_break_space(path: str, text: str) -> str | None:
    """The message for a no-break space that stands where YAML needs a plain one, if there is any."""
    gap = re.search(r"^[ -]*\u00a0|:\u00a0", text, re.MULTILINE)
    if gap is None:
        return None
    line = text.count("\n", 0, gap.start()) + 1
    return f"{path}:{line}: not valid YAML: it has a no-break space, as text from a web page does; retype it"
