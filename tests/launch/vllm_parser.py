"""vLLM's own parser as a service, run by vLLM's Python: a command line in, what it parsed out, a JSON line each."""

import argparse
import contextlib
import dataclasses
import enum
import io
import json
import os
import sys
from pathlib import Path


def plain(value):
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name, None)) for each in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # pydantic, in 0.8
        return plain(value.model_dump())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
    from refresh_flags import dumps, refreshed, serve_parser
    from vllm.entrypoints.cli.serve import ServeSubcommand

    module = serve_parser()
    # Nested as in vllm.entrypoints.cli.main, which matters: the outer parser is the one that reads --config.
    cli = type(module)()
    serve = ServeSubcommand().subparser_init(cli.add_subparsers(dest="subparser"))
    argparse.ArgumentParser.print_usage = lambda *_: None  # 50 ms each

    for line in sys.stdin:
        request = json.loads(line)
        complaints = io.StringIO()
        try:
            with contextlib.redirect_stderr(complaints):
                if "table" in request:
                    answer = {"table": dumps(refreshed(request["table"], module, request["release"]))}
                elif "spellings" in request:  # each with its choices
                    actions = serve._option_string_actions.items()
                    answer = {"spellings": {word: [*filter(None, action.choices or ())] for word, action in actions}}
                elif request["serve"]:
                    values = vars(cli.parse_args(["serve", *request["words"]]))
                    if values["model_tag"] is not None:
                        values["model"] = values["model_tag"]
                    answer = {"values": plain(values)}
                else:
                    answer = {"values": plain(vars(module.parse_args(request["words"])))}
        except (Exception, SystemExit) as error:
            answer = {"error": f"{error!r} {complaints.getvalue()[-300:]}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
