"""A new release in the table takes nothing from the one before it."""

import pytest

from vguard.core.version import Version
from vguard.releases import known, table

BEFORE, AFTER = Version(0, 35, 0), Version(0, 36, 0)


@pytest.fixture
def refreshed(monkeypatch):
    """The table as it will be when a release that changes two flags has become the newest known one."""
    entries = dict(table.entries())
    entries["--seed"] = {"since": "0.8.1", "takes": "one", "type": "text", "earlier": {"0.36.0": entries["--seed"]}}
    entries["--dtype"] = entries["--dtype"] | {"choices": ["fp6"], "earlier": {"0.36.0": entries["--dtype"]}}
    monkeypatch.setattr(table, "entries", lambda: entries)
    for module in (known, table):
        monkeypatch.setattr(module, "NEWEST", AFTER)
    known.treated_as.cache_clear()
    yield table.spellings.__wrapped__
    known.treated_as.cache_clear()


def test_the_release_before_keeps_every_type_choice_and_certainty(request):
    now = table.spellings(BEFORE)
    spellings = request.getfixturevalue("refreshed")
    assert spellings(BEFORE) == now
    assert (spellings(AFTER)["--seed"].flag.type, spellings(AFTER)["--dtype"].flag.choices) == ("text", ("fp6",))
