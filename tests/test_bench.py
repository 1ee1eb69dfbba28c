"""The benchmarks' command line and their places in the docs. Nothing here is timed."""

import json

import pytest

from scripts.bench import command, explain, output
from scripts.bench.tables import PLACE, with_tables
from vguard.core.failure import HostEvidence
from vguard.engine.output.backlog import CAPACITY
from vguard.engine.output.live_log import LiveLog

IDLE = {"launches": [{"added": 0.25, "start": 25}], "memory": 66, "peer memory": 44, "cpu": 0.004}


def places(page):
    return {place[1]: place[0] for place in PLACE.finditer(page)}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command with --write on a copy of the page, and returns the places that changed."""
    before, page = command.PAGE.read_text(), tmp_path / "page.md"
    page.write_text(before)
    monkeypatch.setattr(command, "PAGE", page)
    monkeypatch.setattr(command.compileall, "compile_dir", lambda *_, **__: None)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(*words):
        command.main([*words, "--write", "--json", str(tmp_path / "kept.json")])
        after = page.read_text()
        assert PLACE.sub("", after) == PLACE.sub("", before)
        return {name: text for name, text in places(after).items() if text != places(before)[name]}

    return run


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("--trials 1 --write", "idle busy output outage"),
        ("--only faults", "outage"),
        ("--only overhead", "idle busy output"),
        ("check --rounds 1 overhead idle", "check idle busy"),
    ],
)
def test_the_parts_that_a_command_runs(words, parts):
    assert command.parse(words.split()).parts == parts.split()


@pytest.mark.parametrize(
    ("words", "error"), [("chek", "no part 'chek'"), ("--trials 0", "above 0"), ("idle --only faults", "either")]
)
def test_a_wrong_command_is_refused(words, error, capsys):
    with pytest.raises(SystemExit):
        command.parse(words.split())
    assert error in capsys.readouterr().err


def test_each_place_on_the_page_belongs_to_one_part():
    made = [place for part in command.PARTS.values() for place in part.TABLES]
    assert sorted(made) == sorted(PLACE.findall(command.PAGE.read_text()))


def test_a_table_without_a_place_is_an_error():
    with pytest.raises(SystemExit, match="<!-- new -->"):
        with_tables("<!-- old -->\n<!-- end -->", {"new": "|"})


def test_a_part_writes_only_its_own_tables_and_keeps_the_trials_of_others(run, tmp_path, monkeypatch):
    (tmp_path / "kept.json").write_text('{"busy": {}}')
    monkeypatch.setattr(command.idle, "measure", lambda _: IDLE)
    changed = run("idle")
    assert list(changed) == ["idle"]
    assert "| 1.50 (66 MB) | at most 65 MB | **no** |" in changed["idle"]
    assert json.loads((tmp_path / "kept.json").read_text()) == {"busy": {}, "idle": IDLE}


def test_explain_fails_the_run_if_it_misses_a_target(run, monkeypatch):
    slow = {"speed": 19, "memory": 30, "loop speed": 500, "loop memory": 10}
    monkeypatch.setattr(explain, "measure", lambda _: {"A log": [slow]})
    with pytest.raises(SystemExit, match="missed in: explain"):
        run("explain")


def test_the_output_benchmark_knows_the_warning_of_skipped_output(caplog):
    log = LiveLog()
    log.feed(b"\n".join([b"a" * 1000] * (CAPACITY // 500)), 1)
    log.close()
    log.diagnose(HostEvidence("serving"), ended=True)
    assert output.NOT_ALL_SCANNED in caplog.text
