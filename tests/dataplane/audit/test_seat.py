import shutil

from kvplane.dataplane.audit.seat import take_seat


def test_live_nodes_have_different_seats_and_a_restart_gets_its_own_back(tmp_path):
    with take_seat(tmp_path, "host") as first:
        with take_seat(tmp_path, "host") as second:
            assert second != first
        with take_seat(tmp_path, "host") as again:
            assert again == second
    assert list(tmp_path.iterdir()) == []


def test_a_dead_nodes_seat_passes_on_with_its_spool(tmp_path):
    (tmp_path / "old").mkdir()
    with take_seat(tmp_path / "old", "pod-1") as dead:
        shutil.copytree(tmp_path / "old", tmp_path / "new")  # as a kill leaves it
    with take_seat(tmp_path / "new", "pod-2") as successor:
        assert successor == dead


def test_a_node_starts_even_if_it_cannot_write_a_seat(tmp_path, caplog):
    with take_seat(tmp_path / "gone", "host") as seat:
        assert len(seat) == 8
    assert "Cannot take a seat" in caplog.text
