"""What real engines recorded, through `audit export`, as a trace."""

import json
import shutil

import pytest

from kvplane.app.cli import main
from kvplane.common.errors import UserError
from kvplane.dataplane.protocol.limits import QueueBounds
from support.needs import REPOSITORY
from support.recording import RecordedWorld


@pytest.fixture
def db(tmp_path):
    return f"sqlite:///{tmp_path}/audit.db"


@pytest.fixture
def export(db, capsys):
    def export():
        assert main.run(["audit", "export", "--db", db]) == 0
        return capsys.readouterr().out

    return export


def sharers(folder, **options):
    """The second has the first's first 8 tokens. So has the third, but it is another tenant's."""
    world = RecordedWorld(folder, kv_blocks=32, **options)
    for tail, tenant, priority in (([1, 1, 1], "a", 7), ([2, 2], "a", 0), ([2], "b", 7)):
        world.submit(
            [0, 1] * 4 + tail, 3, id=f"{folder.name}{tail}", tenant=tenant, priority=priority
        )
        world.drain()
    return world


def test_a_simulation_has_the_recorded_classes_and_cache_hits(tmp_path, db, export, capsys):
    world = sharers(tmp_path / "spool").ship(db)
    (path := tmp_path / "export.jsonl").write_text(export())
    (cost := tmp_path / "cost.json").write_text('{"base_ps": 1000}')
    assert main.run(["simulate", str(path), "--json", "--block-size=2", f"--cost={cost}"]) == 0
    out, err = capsys.readouterr()
    facts = json.loads(out)
    assert facts["cached_tokens"] == sum(request.cached_tokens for request in world.requests) == 8
    assert (facts["prompt_tokens"], facts["output_tokens"], err) == (30, 9, "")
    counts = {name: report["requests"] for name, report in facts["classes"].items()}
    assert counts == {"interactive": 1, "standard": 0, "batch": 2}


def test_nodes_are_merged_in_time_and_keep_their_block_sizes(tmp_path, db, export, read, capsys):
    sharers(tmp_path / "later", node="one", age_s=50).ship(db)
    sharers(tmp_path / "earlier", node="two", age_s=60, block_size=4).ship(db)
    trace = read(export() * 2)  # as two exports that overlap
    assert [row.piece_tokens for row in trace] == [4, 4, 4, 2, 2, 2]
    assert [(row.tenant, row.priority) for row in trace] == [("a", 7), ("a", 0), ("b", 7)] * 2
    assert trace[0].arrival_ns == 0 < 9 * 10**9 < trace[3].arrival_ns
    assert "2 nodes are taken together" in capsys.readouterr().err


def test_requests_that_never_ran_are_demand_unless_they_never_could(
    tmp_path, db, export, read, capsys
):
    world = RecordedWorld(tmp_path / "spool", bounds=QueueBounds(max_num_queued_reqs=1))
    world.submit([0] * 3, 4)
    world.submit([1] * 2, 9)
    world.submit([1] * 99, 2)
    world.drain()
    world.submit([2], 2)
    world.step()
    world.ship(db, seal=False)
    assert [request.outcome for request in world.requests] == ["length", "shed", "refused", None]
    assert sorted(row[2:4] for row in read(export())) == [(1, 2), (2, 4), (3, 4)]
    notes = capsys.readouterr().err
    assert "Left out 1 request that could never run" in notes
    assert "2 requests that never finished is taken to be the others' median of 4" in notes


def test_an_export_without_hashes_says_what_is_lost(tmp_path, db, export, read, capsys):
    sharers(tmp_path / "spool").ship(db)
    rows = [line for line in export().splitlines() if '"type": "request"' in line]
    assert len({row.pieces[0] for row in read("\n".join(rows))}) == 3
    assert "hashes of 1 request that hit the cache are not in the export" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 1: .*`prompt_tokens`"):
        read(rows[0].replace("prompt_tokens", "prompt"))


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_every_stored_format_gives_a_trace(tmp_path, export, read, stored):
    shutil.copy(REPOSITORY / "tests/stored" / stored / "audit.db", tmp_path)
    text = export()
    lines = [line for line in map(json.loads, text.splitlines()) if line["type"] == "request"]
    prompts = [line["prompt_tokens"] for line in lines if line["outcome"] != "refused"]
    assert [len(row.prompt()) for row in read(text)] == prompts
