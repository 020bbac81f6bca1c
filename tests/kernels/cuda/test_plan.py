"""Work lists for random steps at real sizes, which would take the emulator too long."""

import random
from collections import defaultdict

import numpy as np
import pytest

from kvplane.kernels.cuda.plan import DECODE_KEYS, WORDS, Bucket, Capacity, Planner, Shape
from kvplane.kernels.layout import Layout, first_seen
from kvplane.kernels.operations import Heads

BLOCK_SIZE = 256


def shape_of(heads, window=0, decode_wave=66, prefill_wave=33):
    """The waves are an H100's for 8 KV heads."""
    return Shape(heads, window, 128, 64, decode_wave, prefill_wave)


def planned(shape, starts, lengths, bucket=None):
    """The items that the grids reach, from buffers with no room to spare."""
    tables = [
        [0] * (1 + (start + n) // BLOCK_SIZE) for start, n in zip(starts, lengths, strict=True)
    ]
    layout = Layout.of([0] * sum(lengths), starts, lengths, tables, [], BLOCK_SIZE)
    entries = layout.block_tables.size
    tokens = bucket.tokens if bucket else sum(lengths)
    planner = Planner([shape], Capacity(tokens, tokens, len(starts), entries))
    words = np.full(planner.words(entries), -7, np.int32)
    [grids] = planner.write(words, layout, bucket and planner.graph_sizes(bucket)).work
    decodes, merges, prefills = (
        words[planner.places[f"{name} 0"]].reshape(-1, WORDS[name]).tolist()
        for name in grids._fields
    )
    reached = merges[: grids.merges]
    for *_, following in reached:
        reached += [merges[following]] if following else []
    merged = {token: list(range(first, first + n)) for token, first, n, _ in reached if n}
    partials = [partial for pieces in merged.values() for partial in pieces]
    assert len(set(partials)) == len(partials)
    assert set(partials) <= set(range(shape.partials))
    return decodes[: grids.decodes], merged, prefills[: grids.prefills]


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_each_context_once_and_fit_a_graphs_grid(seed):
    chance = random.Random(seed)
    window = chance.choice([0, 100, 4096])
    wave = chance.choice([1, 7, 66, 528])
    shape = shape_of(Heads(chance.choice([1, 4, 16]), 1, 128), window, wave)
    starts = [int(2 ** chance.uniform(0, 17)) - 1 for _ in range(chance.choice([1, 3, 8, 250]))]
    rows = len(starts) + seed % 3
    decodes, merged, _ = planned(shape, starts, [1] * len(starts), Bucket(rows, mixed=False))
    for token, start in enumerate(starts):
        pieces = sorted(work[4:] for work in decodes if work[0] == token and work[-1])
        firsts, ends, places, _ = map(list, zip(*pieces, strict=True))
        assert [first_seen(start, window), *ends] == [*firsts, start + 1]
        assert merged.get(token) == (places if len(places) > 1 else None)


@pytest.mark.parametrize("seed", range(40))
def test_each_query_row_meets_each_key_that_it_sees_once(seed):
    chance = random.Random(seed)
    window = chance.choice([0, 100, 4096])
    waves = chance.choices([1, 7, 33, 264], k=2)
    shape = shape_of(Heads(chance.choice([1, 3, 7]), 1, 128), window, *waves)
    lengths = chance.choices([1, 2, 4, 9, 17, 65, 300], k=chance.choice([1, 3, 12]))
    starts = [int(2 ** chance.uniform(6, 17)) - 64 for _ in lengths]
    bucket = Bucket(sum(lengths), mixed=True) if seed % 2 else None
    decodes, merged, prefills = planned(shape, starts, lengths, bucket)
    runs = [(shape.prefill_keys, *work) for work in prefills]
    runs += [(DECODE_KEYS, *work[:3], 0, work[3] * shape.group, *work[4:]) for work in decodes]
    met = defaultdict(list)
    for tile, token, _, position, first_row, end_row, first_key, end_key, partial, pieces in runs:
        for row in range(first_row, end_row):
            offset, head = divmod(row, shape.group)
            place = partial + offset * pieces if pieces > 1 else -1
            met[token + offset, head, position + offset, tile].append((first_key, end_key, place))
    assert len(met) == sum(lengths) * shape.group
    for (token, _, position, tile), pieces in met.items():
        firsts, ends, places = map(list, zip(*sorted(pieces), strict=True))
        assert firsts[0] <= first_seen(position, window) <= position < ends[-1]
        assert firsts[1:] == ends[:-1]
        assert all((end - firsts[0]) % tile == 0 for end in ends[:-1])
        assert places == merged.get(token, [-1])


@pytest.mark.parametrize(("rows", "pieces"), [(1, 32), (8, 64), (64, 64)])
def test_contexts_of_4096_tokens_run_in_one_wave_on_an_h100(rows, pieces):
    decodes, _, _ = planned(shape_of(Heads(32, 8, 128)), [4095] * rows, [1] * rows)
    assert len(decodes) == pieces


@pytest.mark.parametrize("length", [2, 4, 8])
def test_a_draft_on_32768_tokens_fills_an_h100_with_the_decode_kernel(length):
    decodes, _, prefills = planned(shape_of(Heads(32, 8, 128)), [32768], [length])
    assert 64 <= len(decodes) <= 66
    assert not prefills


@pytest.mark.parametrize(("length", "pieces"), [(32, 32), (512, 32), (2048, 64)])
def test_a_chunk_on_32768_tokens_is_split_only_to_fill_an_h100(length, pieces):
    _, _, prefills = planned(shape_of(Heads(32, 8, 128)), [32768], [length])
    assert len(prefills) == pieces
