"""Brings vguard/releases/ up to a new release of vLLM, and lists what a person must then look at.

It writes flags.json from the release's own parser and raises NEWEST. Then it compares the release's source with that
of the one before. Either is installed for the CPU in .venv-vllm-VERSION unless its environment is named.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.new_release import review
from scripts.new_release.source import Source
from scripts.refresh_flags import numbers

ROOT = Path(__file__).resolve().parents[2]
CPU_VLLM = ROOT / "tests/cpu_vllm"


def release_number(text):
    if not re.fullmatch(r"\d+\.\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release: write it like 0.36.0")
    return text


def options():
    parser = argparse.ArgumentParser(prog="python -m scripts.new_release", description=__doc__)
    parser.add_argument("version", type=release_number, metavar="VERSION")
    parser.add_argument("--env", type=Path, metavar="DIR", help="an environment that has this release")
    parser.add_argument(
        "--previous",
        type=release_number,
        metavar="VERSION",
        help="the release to compare with; by default the last before it in tests/cpu_vllm/releases.txt",
    )
    parser.add_argument("--previous-env", type=Path, metavar="DIR", help="an environment that has that release")
    parser.add_argument("--dry-run", action="store_true", help="list, but change nothing in the checkout")
    parser.add_argument("--releases", type=Path, default=ROOT / "vguard/releases", help=argparse.SUPPRESS)
    return parser.parse_args()


def installed(version):
    home = ROOT / f".venv-vllm-{version}"
    if subprocess.run([CPU_VLLM / "install.sh", home, version]).returncode:
        sys.exit(f"vLLM {version} could not be installed. Mend tests/cpu_vllm/install.sh, or name an environment.")
    return home


def source_in(home, version):
    for info in home.glob("lib/python*/site-packages/vllm-*.dist-info"):
        if re.match(rf"vllm-{re.escape(version)}(?!\d)", info.name):
            return Source(info.with_name("vllm"))
    sys.exit(f"{home} is not an environment with vLLM {version}. Name one that is, or none to have it installed.")


def refreshed_table(home, table):
    """The text of `table` after a refresh by the parser of the vLLM in `home`."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(table, folder))
        refresh = [home / "bin/python", ROOT / "scripts/refresh_flags.py", "--table", copy]
        command = ["bash", "-c", '. "$0" && exec "$@"', CPU_VLLM / "settings.sh", *refresh]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr[-2000:]}\nvLLM's parser could not be read. Mend scripts/refresh_flags.py.")
        return copy.read_text()


def raise_newest(known, version):
    line = f"NEWEST = Version{numbers(version)}"
    known.write_text(re.sub(r"^NEWEST = .*", line, known.read_text(), flags=re.MULTILINE))


def main():
    args = options()
    version, table = args.version, args.releases / "flags.json"
    tested = (CPU_VLLM / "releases.txt").read_text().split()
    previous = args.previous or next((each for each in reversed(tested) if numbers(each) < numbers(version)), None)
    if previous is None:
        sys.exit(f"No tested release is older than {version}. Name one with --previous.")
    home = args.env or installed(version)
    after, before = source_in(home, version), source_in(args.previous_env or installed(previous), previous)

    sections = {}
    old = json.loads(table.read_text())
    if numbers(version) < numbers(old["release"]):
        print(f"vguard knows {old['release']} already, so the flags are not compared and nothing is written.")
    else:
        text = refreshed_table(home, table)
        heading = f"Flags since {old['release']} (successors of removed ones go in releases/hints.py)"
        sections[heading] = list(review.flags(old["flags"], json.loads(text)["flags"]))
        if not args.dry_run:
            table.write_text(text)
            raise_newest(args.releases / "known.py", version)
            print(f"Wrote flags.json, and made {version} NEWEST in known.py.")
    sections |= review.review(before, after, version)

    print(f"vLLM {version} against {previous}")
    for heading, lines in sections.items():
        print(f"\n{heading}", *(f"  {line}" for line in lines or ["nothing"]), sep="\n")
