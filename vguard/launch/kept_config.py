"""Keeps what a launch's --config file said, so that a later edit reaches vLLM only through a reload."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from vguard.core.launch import Launch


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else None
    except OSError:
        return None


class KeptConfig:
    """The file may hold secrets, so its copy stays in memory. Only a link to that is on disk: vLLM wants `.yaml`."""

    def __init__(self, launch: Launch) -> None:
        self.path = launch.text("--config")
        self._content = _content(self.path) if self.path else None
        self._copy: tuple[int, Path] | None = None  # the descriptor, and the link's folder

    def is_edited(self) -> bool:
        return self.path is not None and self._content is not None and _content(self.path) != self._content

    def as_it_was(self, launch: Launch) -> Launch:
        """`launch`, with the copy in place of the file."""
        if self._copy is None or not self._copy[1].is_dir():  # a cleaner of /tmp may have taken it
            self.close()
            folder, memory = Path(tempfile.mkdtemp(prefix="vguard-")), os.memfd_create("config")
            self._copy = memory, folder
            os.write(memory, self._content or b"")
            (folder / "config.yaml").symlink_to(f"/proc/{os.getpid()}/fd/{memory}")
        at = launch.words.index("--config") + 1
        return replace(launch, words=(*launch.words[:at], str(self._copy[1] / "config.yaml"), *launch.words[at + 1 :]))

    def close(self) -> None:
        if self._copy:
            os.close(self._copy[0])
            shutil.rmtree(self._copy[1], ignore_errors=True)
            self._copy = None
