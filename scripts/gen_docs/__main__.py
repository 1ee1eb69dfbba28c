"""Writes the reference pages on settings, rules and causes, and the state diagram in docs/developing.md."""

import argparse
import sys

from scripts.gen_docs import DOCS, stale_pages

parser = argparse.ArgumentParser(prog="python -m scripts.gen_docs", description=__doc__)
parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a page is out of date")
check = parser.parse_args().check

stale = stale_pages()
for path, text in stale.items():
    if not check:
        path.write_text(text, "utf-8")
    print(path.relative_to(DOCS.parent), "is out of date" if check else "was written")
if check and stale:
    sys.exit(f"Run `{parser.prog}`.")
