"""Files of many blocks and batches."""

import json
import os
import random
import threading
import tracemalloc
from fractions import Fraction

import pytest

from kvplane.common.errors import UserError
from kvplane.tools.traces import csv_file, source
from kvplane.tools.traces.trace_file import read_trace

KEYS = ("timestamp_ms", "input_length", "output_length")
FORMS = {
    "CSV": lambda rows: "\n".join(",".join(map(str, row)) for row in [KEYS, *rows]),
    "JSON lines": lambda rows: "".join(f"{json.dumps(each)}\n" for each in objects(rows)),
    "a list on one line": lambda rows: json.dumps(objects(rows)),
    "an indented list": lambda rows: json.dumps(objects(rows), indent=1),
}
SECOND_FIFTH = (Fraction(1, 5), Fraction(2, 5))


def objects(rows):
    return [dict(zip(KEYS, row, strict=True)) for row in rows]


def rows_in(order, count=100):
    """Three arrive at a time, and the prompt's length tells which is which."""
    rows = [(index // 3 * 10, index + 1, 1) for index in range(count)]
    if order == "shuffled":
        random.Random(0).shuffle(rows)
    return rows[::-1] if order == "newest first" else rows


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(csv_file, "BATCH_ROWS", 7)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled"])
def test_a_part_is_cut_from_the_order_of_arrival(read, form, order):
    rows = rows_in(order)
    arrivals = sorted(rows[::-1] if order == "newest first" else rows, key=lambda row: row[0])
    expected = [(n, (arrivals[n][0] - 60) * 10**6, *arrivals[n][1:]) for n in range(20, 40)]
    assert [row[:4] for row in read(FORMS[form](rows), SECOND_FIFTH)] == expected
    assert [row[:4] for row in read(FORMS[form](rows), SECOND_FIFTH, most=5)] == expected[:5]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mistake", ["-98", "9x8"])
def test_a_mistake_far_down_has_its_line_even_outside_the_part(read, form, mistake):
    content = FORMS[form](rows_in("oldest first")).replace("98", mistake)
    line = content.count("\n", 0, content.index(mistake)) + 1
    if form == "an indented list" and mistake == "-98":
        line -= 2  # where its object begins
    with pytest.raises(UserError, match=rf"line {line}\b"):
        read(content, SECOND_FIFTH)


def test_lines_are_counted_past_comments_and_cells_of_several_lines(read):
    rows = ['0,1,1,"two\nlines"', "# a comment", "", "1,1,1,"] * 5
    with pytest.raises(UserError, match="line 27: input_length"):
        read("\n".join([",".join([*KEYS, "note"]), *rows, "2,x,1,"]))


def test_the_last_row_can_settle_the_first(read):
    rows = [(0, 1, 1), ('"1,250"', 1, 1), *[(2000, 1, 1)] * 20, ('"1,000,000"', 1, 1)]
    assert read(FORMS["CSV"](rows))[1].arrival_ns == 1250 * 10**6


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=[FORMS["CSV"](rows_in("shuffled"))])
    writer.start()
    assert len(read_trace(pipe)) == 100
    writer.join()


@pytest.mark.parametrize("form", ["CSV", "JSON lines", "a list on one line"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, form):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 4000)
    monkeypatch.setattr(csv_file, "BATCH_ROWS", 100)

    def peak(count):
        (path := tmp_path / "trace").write_text(FORMS[form](rows_in("shuffled", count)))
        tracemalloc.start()
        try:
            assert len(read_trace(path, part=(Fraction(0), Fraction(10, count)))) == 10
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(500)
    assert peak(5000) < 2 * small
