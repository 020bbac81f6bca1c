"""`make faults` takes too long to run here, but it must still fit the source."""

import plant_faults


def test_each_fault_has_one_place_in_the_source():
    assert plant_faults.misplaced() == []


def test_nothing_counts_as_caught_while_a_test_fails_by_itself(monkeypatch, capsys):
    monkeypatch.setattr(plant_faults, "run_tests", lambda fault=None: (1, "test_broken"))
    assert "no fault planted" in plant_faults.main()
    assert "caught" not in capsys.readouterr().out
