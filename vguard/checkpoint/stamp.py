"""Tells whether a launch's model is still the same one."""

import contextlib
import os

from vguard.checkpoint.location import ModelUnknown, locate, model_name
from vguard.core.launch import Launch

_OF_A_MODEL = (".json", ".safetensors", ".bin", ".pt", ".gguf", ".model", ".jinja", ".tiktoken", ".py")


def model_stamp(launch: Launch) -> list[tuple[str, int, int]]:
    """Changes when one of its files does, or a link leads elsewhere. Empty where the files cannot be seen."""
    name, stamps = model_name(launch), []
    paths = [name] if name and os.path.isfile(name) else []
    with contextlib.suppress(ModelUnknown, OSError):
        if folder := locate(launch, name).folder:
            paths = [str(folder / each) for each in sorted(os.listdir(folder)) if each.endswith(_OF_A_MODEL)]
    for path in paths:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            stamps.append((os.path.realpath(path), found.st_size, found.st_mtime_ns))
    return stamps
