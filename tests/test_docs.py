import re
import shutil

import pytest

from scripts.gen_docs import DOCS, stale_pages
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = sorted(DOCS.rglob("*.md"))


def without_code_blocks(path):
    return re.sub(r"^ *```.*?^ *```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code_blocks(page))
    return [link for link in links if not leads_somewhere(link)]


def test_the_generated_pages_are_current():
    assert list(stale_pages()) == [], "run `python -m scripts.gen_docs`"


def test_an_edited_or_missing_page_is_out_of_date(tmp_path):
    docs = shutil.copytree(DOCS, tmp_path / "docs")
    edited, missing = docs / "developing.md", docs / "reference/rules.md"
    edited.write_text(edited.read_text().replace("[*] -->", "[*] --> elsewhere"))
    missing.unlink()
    assert {edited, missing} <= stale_pages(docs).keys()


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_file_or_heading_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `a` flag, again\n[1](#the-a-flag-again) [2](page.md#b) [3](gone.md)\n```sh\n# b\n```\n")
    assert broken_links(page) == ["page.md#b", "gone.md"]


def test_the_readme_lists_every_page():
    readme = README.read_text()
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in readme] == []
