#!/usr/bin/env python3
"""Writes docs/settings.md from the options in vguard/settings.py."""

from pathlib import Path

from vguard.settings import FILE_VARIABLE, OPTIONS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"

TEMPLATE = """\
<!-- Written by scripts/gen_settings_doc.py from vguard/settings.py. -->
# Settings

Each option is a flag, a variable and a key of the settings file. Flags beat variables, which beat the file.
vguard's flags stand before the subcommand, because every word after `serve` or `check` is [vLLM's](arguments.md).

```sh
vguard --max-restarts 10 serve MODEL
VGUARD_MAX_RESTARTS=10 vguard serve MODEL
vguard --settings vguard.yaml serve MODEL    # the file holds `max-restarts: 10`
```

| Flag | Variable | Default | Meaning |
|---|---|---|---|
{rows}

## Values

| Kind | Written as |
|---|---|
| Duration | Seconds, or `90s`, `10m`, `2h`, `1h30m` |
| Switch | `--shield` or `--no-shield`; in a variable or the file, `true`, `on`, `yes`, `1` or their opposites |
| Rules | [Rule ids](rules.md) joined by commas. The flag may be repeated, and the file also takes a list |
| `HOST:PORT` | `0.0.0.0:9100` or `[::1]:9100`. `:9100` means every IPv4 address, and `9100` alone means 127.0.0.1 |
| Path | A relative path starts at the working folder. `~` is expanded |

An empty value counts as not given. `off` turns off an `--admin` or `--webhook` that a lower source set.
Unknown `VGUARD_*` variables are ignored, because Kubernetes sets `VGUARD_PORT` and the like for a service named vguard.

## The settings file

`--settings FILE` or `{file_variable}` names a YAML file of up to 256 KiB. vguard reads none unless told to.
A key is a flag without its dashes, with `-` or `_` between the words.
[configs/vguard.yaml](../configs/vguard.yaml) lists them all.

A byte-order mark, Windows line ends, UTF-16, quoted numbers and an empty file are all fine.
A wrong key or value ends vguard with status 2:

```
vguard: vguard.yaml:3: degrade: 'save' is not a choice. Did you mean safe?
```
"""


def page() -> str:
    rows = []
    for option in OPTIONS:
        flag = f"{option.flag} {option.metavar or ''}".strip().replace("|", "\\|")
        rows.append(f"| `{flag}` | `{option.variable}` | {option.default} | {option.help} |")
    return TEMPLATE.format(rows="\n".join(rows), file_variable=FILE_VARIABLE)


if __name__ == "__main__":
    PAGE.write_text(page())
