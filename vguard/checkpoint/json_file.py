"""Bounded reading of the JSON in a model's folder."""

import json
import os
import stat
from pathlib import Path
from typing import Any

_LARGEST = 64 * 2**20  # the index of a model with a trillion parameters is about 15 MiB


class DamagedFile(Exception):
    """The file is there but cannot be used. The text names it and says why."""


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in the file, or None if there is no such file."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedFile(f"{path} is not a regular file")
        if status.st_size > _LARGEST:
            raise DamagedFile(f"{path} is far too large")
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DamagedFile(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise DamagedFile(f"{path} is a Git LFS pointer, not the file itself")
    # As strict as transformers, so that a file which it would reject is reported and not silently understood.
    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise DamagedFile(f"{path} starts with a byte order mark")
    try:
        document = json.loads(data.decode())
    except json.JSONDecodeError as error:
        raise DamagedFile(f"{path} is not valid JSON at line {error.lineno}, column {error.colno}") from None
    except UnicodeDecodeError:
        raise DamagedFile(f"{path} is not UTF-8") from None
    except (ValueError, RecursionError):
        raise DamagedFile(f"{path} is not valid JSON") from None
    if not isinstance(document, dict):
        raise DamagedFile(f"{path} does not hold a JSON object")
    return document


def read_tensor_header(path: Path) -> dict[str, Any]:
    """The table of tensors at the start of a safetensors file; empty for any other file."""
    try:
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length <= _LARGEST else None
    except (OSError, ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}
