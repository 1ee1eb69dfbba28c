"""The docs that are generated from the code. `python -m scripts.gen_docs` writes them."""

from pathlib import Path

from scripts.gen_docs import causes, rules, settings, state_diagram

DOCS = Path(__file__).resolve().parents[2] / "docs"


def stale_pages(docs: Path = DOCS) -> dict[Path, str]:
    """The pages that differ from the code, each with the text that it should have."""
    developing = docs / "developing.md"
    pages = {
        docs / "reference/settings.md": settings.page(),
        docs / "reference/rules.md": rules.page(),
        docs / "reference/causes.md": causes.page(),
        developing: state_diagram.redrawn(developing.read_text("utf-8")),
    }
    return {path: text for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text}
