"""Follows the Dockerfile without a Docker engine: a Python environment plays the base image."""

import json
import re
import shutil

from tests.deploy.tools import succeed
from tests.support import ROOT

PREFIX = "/opt/vguard"


def instructions(keyword):
    text = re.sub(r"\\\n", "", (ROOT / "Dockerfile").read_text())
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


class Image:
    """The Dockerfile's COPY steps, with `folder` in place of /opt/vguard."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for line in instructions("COPY"):
            *sources, target = self._moved(line).split()
            for source in (ROOT / source for source in sources):
                if source.is_dir():
                    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(source, target)
        self.entrypoint = json.loads(self._moved(*instructions("ENTRYPOINT")))
        self.healthcheck = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])

    def _moved(self, text):
        return text.replace(PREFIX, str(self.folder))

    def install(self, env):
        """The RUN steps, in the Python environment that is first on `env`'s PATH."""
        for line in instructions("RUN"):
            succeed("sh", "-c", self._moved(line), env=env, cwd=self.folder.parent)
