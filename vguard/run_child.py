"""Runs the `main` of one of vguard's modules under any interpreter: `python run_child.py MODULE ARGUMENT...`.

The interpreter may be vLLM's, which can be Python 3.9 and need not have vguard installed. So the package is loaded
by its location. The folder around it never goes on `sys.path`, where its other packages could replace vLLM's.
When `main` is called, neither `sys.path` nor `sys.modules` holds anything of vguard's, so MODULE must import all that
it needs of vguard at its top.
"""

import importlib
import importlib.util
import os
import sys


def child_command(python: str, module: str, *arguments: str) -> list[str]:
    return [python, os.path.abspath(__file__), module, *arguments]


def main() -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]  # this script's folder
    spec = importlib.util.spec_from_file_location("vguard", os.path.join(os.path.dirname(__file__), "__init__.py"))
    assert spec and spec.loader
    sys.modules["vguard"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vguard"])
    child = importlib.import_module(sys.argv.pop(1))
    for name in [name for name in sys.modules if name.partition(".")[0] == "vguard"]:
        del sys.modules[name]
    child.main()


if __name__ == "__main__":
    main()
