"""Each JSON file here is one claim about scheduling, and check.py judges it."""

import json
from pathlib import Path

import pytest

from kvplane.app.cli import main
from scenarios import check
from support.processes import KVPLANE

HERE = Path(__file__).parent
SCENARIOS = sorted(HERE.glob("*.json"))
EVICTION = HERE / "urgent-needs-a-slot.json"


def transcript(path, capsys):
    assert main.run(["scenario", str(path), "--json"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario_holds(path, capsys):
    assert check.judged(json.loads(path.read_text()), transcript(path, capsys)) == []


def test_the_judge_runs_the_command_too(monkeypatch, capsys):
    monkeypatch.setenv("KVPLANE", KVPLANE)
    assert check.main([EVICTION]) == 0
    assert capsys.readouterr().out == "1 of 1 scenarios hold\n"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda lines: [], "never ends"),
        (lambda lines: lines[1:], "tokens, not"),
        (lambda lines: [line | {"preempted": {}} for line in lines], "more requests hold KV"),
        (lambda lines: [line | {"deferred": {}} for line in lines], "but live are"),
    ],
)
def test_the_judge_refuses_a_wrong_transcript(spoil, complaint, capsys):
    lines = [json.loads(line) for line in transcript(EVICTION, capsys).splitlines()]
    spoilt = "\n".join(map(json.dumps, spoil(lines)))
    assert complaint in "; ".join(check.judged(json.loads(EVICTION.read_text()), spoilt))
