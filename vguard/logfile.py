"""The bytes of a saved log as UTF-8, whatever it was compressed with or encoded in."""

import bz2
import codecs
import gzip
import io
import itertools
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from vguard.core.exits import Refusal

log = logging.getLogger(__name__)

_CHUNK = 2**18
_SNIFF = 4096
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PACKED: tuple[tuple[bytes, Callable[[BinaryIO], io.BufferedIOBase]], ...] = (
    (rb"\x1f\x8b", lambda file: gzip.GzipFile(fileobj=file)),
    (rb"\xfd7zXZ", lzma.LZMAFile),
    (rb"BZh[1-9](?:1A|\x17r)", bz2.BZ2File),
)
_NOT_LOGS = (
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd. Use `zstdcat FILE | vguard explain -`"),
    (b"\x04\x22\x4d\x18", "is compressed with lz4. Use `lz4cat FILE | vguard explain -`"),
    (b"PK\x03\x04", "is a zip archive. Use `unzip -p FILE MEMBER | vguard explain -`"),
    (b"LPKSHHRH", "is a binary journal. Use `journalctl --file FILE | vguard explain -`"),
)
_CONTROLS = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))


def read_log(path: str) -> Iterator[bytes]:
    """Chunks of the log at `path`; `-` is standard input. Reads once, so a pipe will do."""
    name = "standard input" if path == "-" else path
    try:
        if path != "-":
            with open(path, "rb") as file:
                yield from _text(_unpacked(file, name), name)
        elif sys.stdin is None:
            raise Refusal("standard input is closed. Name a file, or pipe a log in.")
        else:
            yield from _text(_unpacked(sys.stdin.buffer, name), name)
    except OSError as error:
        raise Refusal(f"cannot read {name}: {error.strerror or error}. Name a readable log file, or `-`.") from error


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were already taken."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        data = data or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _unpacked(file: BinaryIO, name: str) -> Iterator[bytes]:
    head = file.read(6)
    whole = io.BufferedReader(_Rewound(head, file), _CHUNK)
    opener = next((opener for magic, opener in _PACKED if re.match(magic, head)), None)
    if opener is None:
        yield from iter(lambda: whole.read(_CHUNK), b"")
        return
    packed = opener(whole)
    read_any = False
    try:
        while chunk := packed.read1(_CHUNK):
            read_any = True
            yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not read_any:
            raise Refusal(f"cannot unpack {name}: {error}. Copy it again.") from error
        log.warning(f"{name} is cut off or damaged ({error}). Only the part before that was read.")


def _text(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    head = b""
    while len(head) < _SNIFF and (chunk := next(chunks, b"")):
        head += chunk
    if not head:
        log.warning("The log is empty. Save both of vLLM's streams: `vllm serve ... > FILE 2>&1`.")
    encoding = _wide_encoding(head[:_SNIFF])
    if encoding is None:
        _require_text(head[:_SNIFF], name)
        # Elsewhere a lone carriage return redraws a progress bar, and does not count as a line.
        ends_with_cr = b"\r" in head and b"\n" not in head and b"%" not in head.partition(b"\r")[2][:100]
        for chunk in itertools.chain((head,), chunks):
            yield chunk.replace(b"\r", b"\n") if ends_with_cr else chunk
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    for chunk in itertools.chain((head,), chunks):
        yield decoder.decode(chunk).encode(errors="replace")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    # Without a mark, every other byte of mostly ASCII text is zero.
    half = max(len(head) // 2, 1)
    even, odd = head[0::2].count(0) / half, head[1::2].count(0) / half
    if odd > 0.6 and even < 0.1:
        return "utf-16-le"
    return "utf-16-be" if even > 0.6 and odd < 0.1 else None


def _require_text(head: bytes, name: str) -> None:
    for magic, what in _NOT_LOGS:
        if head.startswith(magic):
            raise Refusal(f"{name} {what}.")
    if head[257:262] == b"ustar":
        raise Refusal(f"{name} is a tar archive. Use `tar -xOf FILE MEMBER | vguard explain -`.")
    # Zeros are let through: rotation by truncating leaves a run of them at the start of a real log.
    if len(head) - len(head.translate(None, _CONTROLS)) > max(len(head) // 20, 2):
        raise Refusal(f"{name} is not text. Name a log of vLLM's output.")
