"""Format 1. The sample is what a released vguard wrote: it is never regenerated, and every later one must open it."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.recovery.support import launch_of
from tests.store.support import CUT, HISTORY, INCIDENT, STATUS
from tests.support import ROOT
from vguard.cli.views.incidents import incident_markdown
from vguard.cli.views.status import status_text
from vguard.core.documents import incident_document, plain, status_document
from vguard.core.history import History
from vguard.core.status import Incident
from vguard.recovery.history_updates import resumed
from vguard.store import codec, discovery

SAMPLE = ROOT / "tests/fixtures/state-format-1"


def holds(new, old):
    """Whether `new` has all that `old` has; it may have more fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_sample_opens_whole(tmp_path, open_store, warnings):
    shutil.copytree(SAMPLE, tmp_path / "state")
    ended = discovery.look(tmp_path / "state/8000")
    assert (ended.summary.state, ended.summary.restarts, ended.running) == ("stopped", 1, False)
    assert ended.document["degraded"][CUT.name]["to"] == 0.85
    store = open_store()
    history = store.load_history()
    assert replace(history, fingerprint="") == HISTORY
    assert store.recent_incidents(9) == [INCIDENT]
    assert warnings == []
    # The same command still has the same fingerprint, so an upgrade of vguard drops no remedy.
    assert resumed(history, launch_of("--max-model-len auto"), "safe")[0].degraded == (CUT,)


def test_what_is_written_today_has_every_field_of_the_sample(open_store):
    store = open_store()
    store.save_history(
        replace(HISTORY, fingerprint=json.loads((SAMPLE / "8000/history.json").read_text())["fingerprint"])
    )
    store.save_incident(INCIDENT)
    store.save_status(replace(STATUS, state="stopped", exit_status=0))
    samples = sorted((SAMPLE / "8000").rglob("*.json"))
    assert len(samples) == 3
    for path in samples:
        written = store.folder / path.relative_to(SAMPLE / "8000")
        assert holds(json.loads(written.read_text()), json.loads(path.read_text())), path.name


def test_unknown_fields_are_skipped_and_a_newer_format_is_not_guessed_at():
    assert codec.build(History, {"fingerprint": "f", "later": 1}) == History("f")
    with pytest.raises(codec.UnreadableFile, match="newer vguard"):
        codec.parse(b'{"format": 2}')


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([10**400, 1e300]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def damaged(document, data):
    """`document` as a file, with one value anywhere in it replaced."""
    root = node = json.loads(json.dumps(document))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
            node[key] = data.draw(json_values)
            return codec.dump(root)
        node = node[key]


@given(st.data())
def test_a_damaged_file_is_either_unreadable_or_usable(data):
    base = launch_of()
    history = replace(HISTORY, fingerprint=resumed(None, base, "all")[0].fingerprint)
    uses = [
        (History, plain(history), lambda value: resumed(value, base, "safe")),
        (Incident, incident_document(INCIDENT), incident_markdown),
        (
            discovery.StatusSummary,
            status_document(STATUS),
            lambda value: status_text(discovery.Instance(ROOT, True, {}, value), 0),
        ),
    ]
    for kind, document, use in uses:
        try:
            value = codec.build(kind, codec.parse(damaged(document, data)))
        except codec.UnreadableFile:
            continue
        assert use(value)


def test_text_and_json_values_survive_unchanged():
    like_a_change = {"name": "n", "from": 1, "to": [2, {"\udcff": None}], "reason": "r"}
    values = ["caf\udce9", True, 1, 1.0, 10**25, None, [like_a_change], like_a_change]
    changes = tuple(replace(CUT, old=value, new=value) for value in values)
    incident = replace(INCIDENT, summary="\ud800 \udcff", details=("\udc80",), changes=changes)
    data = codec.dump(incident_document(incident))
    read = codec.build(Incident, codec.parse(data))
    assert read == incident
    assert codec.dump(incident_document(read)) == data


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"cause": "hunter2"}, "has a bad value for cause"),
        ({"cause": "a` - at `$.hunter2`"}, "has a bad value for cause"),
        ({"phase": "hunter2\udcff"}, "has a bad value( for phase)?"),
        ({"hunter2\udcff": 1, "time": None}, "has a bad value( for time)?"),
        ({"time": "1"}, "has a bad value for time"),
        ({"details": ["a", 1]}, "has a bad value for details"),
        ({"evidence": [{"line": True, "text": "hunter2"}]}, "has a bad value for line"),
        ({"changes": [{"name": "hunter2", "to": 1, "reason": ""}]}, "lacks from"),
    ],
)
def test_a_damaged_file_is_described_without_its_content(damage, complaint):
    with pytest.raises(codec.UnreadableFile, match=f"^{complaint}$"):
        codec.build(Incident, incident_document(INCIDENT) | damage)
