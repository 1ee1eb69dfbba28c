#!/usr/bin/env python3
"""Brings vguard/releases/flags.json up to a new vLLM release. It is the first step of `python -m scripts.new_release`.

It runs with the Python of an environment that has that release:

    /path/to/vllm-env/bin/python scripts/refresh_flags.py [--check]

It builds vLLM's own parser and records what each flag takes. Flags that are gone keep their entry and gain `removed`.
An entry that changes is kept under `earlier`, for the releases before.
"""

import argparse
import importlib
import importlib.metadata
import json
import re
import sys
from pathlib import Path

TABLE = Path(__file__).resolve().parent.parent / "vguard" / "releases" / "flags.json"
REJECTED = object()


def first_import(name, *modules):
    for module in modules:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            continue
    sys.exit(f"cannot find vLLM's {name} in {', '.join(modules)}: is vLLM installed for {sys.executable}?")


def serve_parser():
    parser = first_import("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")
    fill = first_import("make_arg_parser", "vllm.entrypoints.common.cli_args", "vllm.entrypoints.openai.cli_args")
    return fill(parser())


def value_type(action):
    """The type of a flag and whether `None` unsets it, found by trying values, since the converters are closures."""

    def attempt(text):
        try:
            return (action.type or str)(text)
        except Exception:
            return REJECTED

    nullable = attempt("None") is None
    if attempt("7") == 7 and attempt("{}") is REJECTED and attempt("[]") is REJECTED:
        if attempt("0.5") == 0.5:
            return "float", nullable
        if attempt("1K") == 1024:
            return ("length" if attempt("auto") == -1 else "size"), nullable
        return "int", nullable
    if attempt("some word") == "some word":
        return ("json-or-text" if attempt("{}") == {} else "text"), nullable
    if attempt('{"a": 1}') == {"a": 1}:
        return "json", nullable
    # A config class: JSON in which sizes such as 80m may stand bare.
    return ("config" if "parse_dataclass" in converter_names(action.type) else "other"), nullable


def converter_names(function):
    inner = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return {getattr(function, "__name__", "")}.union(*(converter_names(f) for f in inner if callable(f)))


def describe(action):
    if isinstance(action, argparse.BooleanOptionalAction):
        return {"takes": "toggle"} if action.default is False else {"takes": "toggle", "may_be_on": True}
    if action.nargs == 0:
        return {"takes": "nothing"}
    takes = {None: "one", "?": "maybe"}.get(action.nargs, "many")
    kind, nullable = value_type(action)
    entry = {"takes": "repeated" if type(action).__name__ == "_AppendAction" else takes, "type": kind}
    if nullable:
        entry["nullable"] = True
    if action.choices:
        entry["choices"] = [choice for choice in action.choices if choice is not None]
    return entry


def refreshed(table, parser, release):
    old = table["flags"]
    flags = {}
    for action in parser._actions:
        longs = [name for name in action.option_strings if name.startswith("--")]
        if not longs or action.dest == "help":
            continue
        negative = getattr(action, "negative_option_strings", {name for name in longs[1:] if name.startswith("--no-")})
        longs = [name for name in longs if name not in negative]
        # The oldest spelling names the value, so that vguard's code need not follow a renaming.
        longs.sort(key=lambda name: numbers(old.get(name, {}).get("since", release)))
        for name in longs:
            before = old.get(name, {})
            entry = {"since": before.get("since", release), **describe(action)}
            if name != longs[0]:
                entry["same_as"] = longs[0]
            elif shorts := [name for name in action.option_strings if not name.startswith("--")]:
                entry["short"] = {short: before.get("short", {}).get(short, release) for short in shorts}
            earlier, replaced = before.get("earlier", {}), {key: before[key] for key in before if key != "earlier"}
            if replaced and replaced != entry and release != table["release"]:
                earlier = earlier | {release: replaced}
            flags[name] = entry | ({"earlier": earlier} if earlier else {})
    for name, entry in old.items():
        flags.setdefault(name, {**entry, "removed": entry.get("removed", release)})
    return {"release": release, "flags": dict(sorted(flags.items()))}


def numbers(release):
    return tuple(map(int, release.split(".")))


def dumps(table):
    """One flag a line, so that a refresh reads well as a diff."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in table["flags"].items())
    return f'{{"release": "{table["release"]}", "flags": {{\n{lines}\n}}}}\n'


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--check", action="store_true", help="write nothing; exit 1 if the table would change")
    options.add_argument("--table", type=Path, default=TABLE, help="the file to refresh")
    args = options.parse_args()
    table = json.loads(args.table.read_text())
    parser = serve_parser()
    release = re.match(r"\d+\.\d+\.\d+", importlib.metadata.version("vllm")).group()
    if numbers(release) < numbers(table["release"]):
        sys.exit(f"the table is at vLLM {table['release']}, and this is the older {release}")
    new = refreshed(table, parser, release)
    changed = [name for name, entry in new["flags"].items() if entry != table["flags"].get(name)]
    for name in changed:
        verb = "added" if name not in table["flags"] else "removed" if "removed" in new["flags"][name] else "changed"
        print(verb, name)
    print(f"vLLM {release}: {len(changed)} of {len(new['flags'])} flags differ")
    if args.check:
        sys.exit(new != table)
    args.table.write_text(dumps(new))


if __name__ == "__main__":
    main()
