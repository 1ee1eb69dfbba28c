"""Children that run under vLLM's interpreter, which has no vguard installed and may be Python 3.9."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from vguard import messages, run_child
from vguard.cluster import ray_probe
from vguard.engine.hooks import FOLDER


def test_a_child_imports_vguard_without_site_packages_and_is_left_with_no_trace_of_it(tmp_path):
    (tmp_path / "child.py").write_text(
        "import sys\nimport vguard.cluster.ray_probe\n"
        "def main(): print((sys.argv[1:], sys.path, [name for name in sys.modules if 'vguard' in name]))"
    )

    def output(*words):
        found = subprocess.check_output([sys.executable, "-S", *words], env={"PYTHONPATH": str(tmp_path)}, text=True)
        return ast.literal_eval(found)

    plain_path = output("-c", "import sys; print(sys.path[1:])")
    assert output(*run_child.child_command(sys.executable, "child", "a", "b")[1:]) == (["a", "b"], plain_path, [])


@pytest.mark.parametrize(
    "path",
    [*(Path(each.__file__) for each in (messages, run_child, ray_probe)), *sorted(FOLDER.rglob("*/*.py"))],
    ids=lambda path: path.name,
)
def test_the_syntax_is_that_of_python_3_9(path):
    assert ast.parse(path.read_text(), feature_version=(3, 9)).body
