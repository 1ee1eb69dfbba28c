"""What the source of one release of vLLM declares. It is read, never imported."""

import ast
import re
from functools import cached_property
from pathlib import Path

_ROUTE = re.compile(r"""^ *@\w+\.(get|post|put|patch|delete|api_route|websocket)\(\s*["'](/[^"']*)""", re.MULTILINE)
_METRIC = re.compile(r"""["']vllm:(\w+)["']""")
# Between two string literals that Python joins into one.
_SEAM = re.compile(r"""["'] *(?:[+\\] *)?\n\s*(?:\+ *)?[rf]?["']""")
_SETTINGS = re.compile(r"config(/.*)?\.py|envs\.py|engine/arg_utils\.py|entrypoints/.*cli_args\.py")


class Source:
    def __init__(self, package):
        self.package = Path(package)

    @cached_property
    def files(self):
        paths = sorted(self.package.rglob("*.py"))
        return {str(path.relative_to(self.package)): path.read_text("utf-8", "replace") for path in paths}

    @cached_property
    def _joined(self):
        return {name: _SEAM.sub("", text) for name, text in self.files.items()}

    @cached_property
    def _whole(self):
        return "\n".join(self._joined.values())

    def holds(self, text):
        return text in self._whole

    def lines_not_in(self, other):
        return set(self._whole.split("\n")) - set(other._whole.split("\n"))

    def files_with(self, text):
        return [name for name, joined in self._joined.items() if text in joined]

    def has_module(self, name):
        return name.removeprefix("vllm.").replace(".", "/") + ".py" in self.files

    @cached_property
    def routes(self):
        """Pairs of method and path."""
        texts = (text for name, text in self.files.items() if name.startswith("entrypoints/"))
        return {(method.upper(), path) for text in texts for method, path in _ROUTE.findall(text)}

    @cached_property
    def metrics(self):
        """Without `_total`, which a counter has whether it is declared with it or not."""
        return {metric.removesuffix("_total") for text in self.files.values() for metric in _METRIC.findall(text)}

    @cached_property
    def defaults(self):
        """As written: `Class.field` of the config and argument classes, and each variable by its name."""
        found = {}
        for name in filter(_SETTINGS.fullmatch, self.files):
            for block in ast.parse(self.files[name]).body:
                if isinstance(block, ast.ClassDef | ast.If):  # envs.py declares them under `if TYPE_CHECKING`
                    prefix = f"{block.name}." if isinstance(block, ast.ClassDef) else ""
                    fields = (line for line in block.body if isinstance(line, ast.AnnAssign) and line.value)
                    named = ((ast.unparse(field.target), ast.unparse(field.value)) for field in fields)
                    found |= {prefix + field: value for field, value in named if not field.startswith("_")}
        return found

    def code_of(self, file, symbol):
        """The functions and constants of that name in a file, without layout and comments."""
        found = []
        for node in ast.walk(ast.parse(self.files[file])):
            names = [ast.unparse(target) for target in node.targets] if isinstance(node, ast.Assign) else []
            if (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == symbol) or (
                symbol.isupper() and symbol in names
            ):
                found.append(ast.unparse(node))
        return found
