"""Work lists for random steps at real sizes, which would take the emulator too long."""

import random

import numpy as np
import pytest

from kvplane.kernels.cuda.plan import Capacity, Planner, Shape
from kvplane.kernels.interface import Heads
from kvplane.kernels.layout import Layout, first_seen

BLOCK_SIZE = 256


def planned(shape, starts, lengths, bucket=0):
    """The lists of the first window, from buffers with no room to spare."""
    tables = [
        [0] * (1 + (start + n) // BLOCK_SIZE) for start, n in zip(starts, lengths, strict=True)
    ]
    layout = Layout.of([0] * sum(lengths), starts, lengths, tables, [], BLOCK_SIZE)
    entries = layout.block_tables.size
    planner = Planner(
        shape, Capacity(bucket or sum(lengths), bucket, bucket or len(starts), entries)
    )
    words, window = np.full(planner.words(entries), -7, np.int32), shape.windows[0]
    counts = planner.write(words, layout, bucket).work[window]
    return [
        words[planner.places[f"{name} {window}"]].reshape(-1, width)[:count].tolist()
        for (name, count), width in zip(counts._asdict().items(), (5, 3, 5), strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_each_context_once_and_fit_a_graphs_grid(seed):
    chance = random.Random(seed)
    window, wave = chance.choice([0, 100, 4096]), chance.choice([1, 7, 66, 528])
    shape = Shape(Heads(chance.choice([1, 4, 16]), 1, 128), (window,), 128, wave)
    starts = [int(2 ** chance.uniform(0, 17)) - 1 for _ in range(chance.choice([1, 3, 8, 250]))]
    decodes, merges, _ = planned(shape, starts, [1] * len(starts), len(starts) + seed % 3)
    merged = {token: list(range(first, first + n)) for token, first, n in merges if n}
    partials = [partial for pieces in merged.values() for partial in pieces]
    assert sorted(partials) == list(range(len(partials)))
    assert len(partials) <= wave
    for token, start in enumerate(starts):
        pieces = sorted(work[2:] for work in decodes if work[0] == token and work[3])
        firsts, ends, places = map(list, zip(*pieces, strict=True))
        assert [first_seen(start, window), *ends] == [*firsts, start + 1]
        assert places == merged.get(token, [-1])


@pytest.mark.parametrize("seed", range(10))
def test_runs_cover_each_query_row_once(seed):
    chance = random.Random(seed)
    shape = Shape(Heads(chance.choice([1, 3, 7]), 1, 128), (0,), 64, 66)
    lengths = [chance.choice([2, 9, 65, 2048]) for _ in range(20)]
    _, _, prefills = planned(shape, chance.sample(range(9000), 20), lengths)
    rows = [
        token * shape.group + row for token, *_, first, end in prefills for row in range(first, end)
    ]
    assert sorted(rows) == list(range(sum(lengths) * shape.group))


@pytest.mark.parametrize(("rows", "pieces"), [(1, 32), (8, 64), (64, 64)])
def test_contexts_of_4096_tokens_run_in_one_wave_on_an_h100(rows, pieces):
    shape = Shape(Heads(32, 8, 128), (0,), 128, wave=132 * 4 // 8)
    assert len(planned(shape, [4095] * rows, [1] * rows)[0]) == pieces
