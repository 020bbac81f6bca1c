"""A step's indices and work lists, made once on the host and read by every layer.

Each list has a fixed place in one buffer, so a step costs one copy to the device, and a captured
graph finds the next step's lists where it found the last.

Decodes, and chunks of few query rows such as drafts, go to the kernel that memory bounds. Other
chunks go to the one for prefills. Either takes a chunk in runs of query rows.

When a step has too few queries to fill the GPU, their contexts are cut into pieces. A piece leaves
a partial result for each of its tokens, and a merge joins a token's partials in a fixed order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kvplane.kernels.cuda.lists import longest_first, spread
from kvplane.kernels.cuda.state_plan import STATE_WORDS, StateWork, state_lists
from kvplane.kernels.images import AXES, Piece
from kvplane.kernels.layout import Indices, Layout
from kvplane.kernels.operations import Heads

# In a shorter piece, the start, the queries and the merge cost more than the split gains.
SHORTEST_DECODE_PIECE = 128
KEYS_PER_QUERY = 32
SHORTEST_PREFILL_PIECE = 256

DECODE_KEYS = 16

FRAGMENT = 16
"""Query rows in one tensor-core product, and so the most query heads that share a KV head."""

MOST_DECODE_RUNS = 2
"""Of a chunk. Each reads the whole context, which a prefill's run of more rows reads once."""

WORDS = {"decodes": 8, "merges": 4, "prefills": 9}
"""The sizes of DecodeWork, MergeWork and PrefillWork."""


class Work(NamedTuple):
    """The rows of the grids that work through one shape's lists."""

    decodes: int
    merges: int
    prefills: int


class Sizes(NamedTuple):
    """All that the launches of a step depend on. A graph freezes them."""

    tokens: int
    samples: int
    work: tuple[Work, ...]  # by shape
    recurrent: StateWork = StateWork()
    images: tuple[Piece, ...] = ()  # A graph has none.


class Bucket(NamedTuple):
    """The steps that one graph serves."""

    tokens: int  # to which they are padded
    mixed: bool  # whether a chunk may have several tokens


@dataclass(frozen=True)
class Capacity:
    """The largest step that the buffers hold."""

    tokens: int = 1
    samples: int = 1
    rows: int = 1
    entries: int = 1  # of all block tables
    state_entries: int = 0  # of all state tables, with their stops

    def holding(self, other: "Capacity") -> "Capacity":
        """What is short grows to a power of two, since every growth discards the graphs."""
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Capacity(
            *(have if have >= need else 1 << (need - 1).bit_length() for have, need in pairs)
        )


@dataclass(frozen=True)
class Shape:
    """What the work lists of some attention layers depend on, besides the step.

    A wave is as many items of a list as the GPU runs at once, with a block for each KV head.
    """

    heads: Heads
    window: int
    prefill_rows: int  # in a run: the query rows that one block takes
    prefill_keys: int  # in a tile
    decode_wave: int
    prefill_wave: int
    bidirectional: bool = False

    @property
    def group(self) -> int:
        return self.heads.query // self.heads.kv

    @property
    def decode_tokens(self) -> int:
        """In a run of the decode kernel."""
        return FRAGMENT // self.group

    @property
    def decode_partials(self) -> int:
        return self.decode_wave * self.decode_tokens

    @property
    def partials(self) -> int:
        """The pieces of split contexts fit one wave. Those of decodes come first."""
        return self.decode_partials + self.prefill_wave * self.prefill_rows // self.group

    def most_work(self, tokens: int, rows: int, mixed: bool = True) -> Work:
        """Enough for any step of up to so many tokens and rows."""
        chunks = min(rows, tokens // 2)
        runs = tokens * self.group // self.prefill_rows + chunks
        return Work(
            decodes=min(rows * MOST_DECODE_RUNS if mixed else rows, tokens) + self.decode_wave,
            merges=min(tokens, self.decode_wave),
            prefills=runs + self.prefill_wave if mixed else 0,
        )


class _Chunks(NamedTuple):
    """Columns, with an item for each of some rows."""

    tokens: Indices  # the first
    positions: Indices  # of the first token
    lengths: Indices
    tables: Indices


class Planner:
    def __init__(
        self, shapes: Sequence[Shape], capacity: Capacity, recurs: bool = False, axes: bool = False
    ) -> None:
        """`axes` says whether any rotations have them."""
        self.shapes = shapes
        self._recurs = recurs
        self._capacity = capacity
        lengths = dict.fromkeys(("token_ids", "positions", "entries"), capacity.tokens)
        lengths["sampled"] = capacity.samples
        if axes:
            lengths["rotary_positions"] = capacity.tokens * AXES
        if any(shape.bidirectional for shape in shapes):
            lengths["last_seen"] = capacity.tokens
        for kind, shape in enumerate(shapes):
            most = shape.most_work(capacity.tokens, capacity.rows)._replace(merges=shape.partials)
            for name, count in most._asdict().items():
                lengths[f"{name} {kind}"] = count * WORDS[name]
        for name, count in self._most_state_work(capacity.tokens)._asdict().items():
            lengths[name] = count * STATE_WORDS[name]
        # Last, so that only the used part is copied. State tables follow a step's block tables.
        lengths["tables"] = capacity.entries + capacity.state_entries
        spans = pairwise(accumulate(lengths.values(), initial=0))
        self.places = {name: slice(*span) for name, span in zip(lengths, spans, strict=True)}

    def words(self, entries: int) -> int:
        start: int = self.places["tables"].start
        return start + entries

    def graph_sizes(self, bucket: Bucket) -> Sizes:
        rows = self._capacity.rows
        return Sizes(
            tokens=bucket.tokens,
            samples=min(bucket.tokens, self._capacity.samples),
            work=tuple(shape.most_work(bucket.tokens, rows, bucket.mixed) for shape in self.shapes),
            recurrent=self._most_state_work(bucket.tokens),
        )

    def write(self, out: Indices, layout: Layout, padded: Sizes | None = None) -> Sizes:
        """Return the step's sizes. For a graph, pad the step to the sizes that the graph has."""

        def put(name: str, values: Indices, length: int = 0, padding: int = 0) -> None:
            place = out[self.places[name]]
            place[: values.size] = values.reshape(-1)
            place[values.size : length] = padding

        sizes = padded or Sizes(
            len(layout.token_ids), len(layout.sampled), work=(), images=layout.image_pieces
        )
        put("tables", layout.block_tables)
        if self._recurs:
            *lists, entries = state_lists(layout, first_entry=len(layout.block_tables))
            out[self.words(len(layout.block_tables)) :][: len(entries)] = entries
            if not padded:
                sizes = sizes._replace(recurrent=StateWork(*map(len, lists)))
            for name, items, count in zip(StateWork._fields, lists, sizes.recurrent, strict=True):
                put(name, items, count * STATE_WORDS[name])
        put("token_ids", layout.token_ids, sizes.tokens)
        put("positions", layout.positions, sizes.tokens)
        put("entries", layout.entries, sizes.tokens, padding=-1)
        put("sampled", layout.sampled, sizes.samples)
        if "rotary_positions" in self.places:
            put("rotary_positions", layout.rotary_positions, sizes.tokens * AXES)
        if "last_seen" in self.places:
            put("last_seen", layout.last_seen)

        firsts = layout.row_offsets[:-1]
        lengths = layout.row_offsets[1:] - firsts
        columns = np.array([firsts, layout.positions[firsts], lengths, layout.table_offsets[:-1]])
        work = []
        for kind, shape in enumerate(self.shapes):
            looks_ahead = shape.bidirectional and layout.image_pieces  # as only prefills can
            short = lengths <= (1 if looks_ahead else MOST_DECODE_RUNS * shape.decode_tokens)
            decodes, decode_merges = _decode_work(_Chunks(*columns[:, short]), shape)
            last_seen = layout.last_seen if looks_ahead else layout.positions
            prefills, prefill_merges = _prefill_work(_Chunks(*columns[:, ~short]), last_seen, shape)
            merges = _chained(np.concatenate((decode_merges, prefill_merges)), shape.decode_wave)
            needed = Work(len(decodes), min(len(merges), shape.decode_wave), len(prefills))
            work.append(padded.work[kind] if padded else needed)
            lists = [decodes, merges, prefills]
            for name, items, count in zip(Work._fields, lists, work[kind], strict=True):
                put(f"{name} {kind}", items, count * WORDS[name])
        return sizes._replace(work=tuple(work))

    def _most_state_work(self, tokens: int) -> StateWork:
        return StateWork.most(tokens, self._capacity.rows) if self._recurs else StateWork()


_NO_MERGES: Indices = np.empty((0, 3), np.int32)
"""A merge is a token, its first partial and its number of pieces."""


def _decode_work(chunks: _Chunks, shape: Shape) -> tuple[Indices, Indices]:
    """Cut the contexts into about one wave of pieces, so that few or uneven ones fill the GPU."""
    runs = _in_runs(chunks, shape.decode_tokens)
    ends = runs.positions + runs.lengths
    keys = np.minimum(ends, shape.window + runs.lengths - 1) if shape.window else ends
    shortest = np.maximum(SHORTEST_DECODE_PIECE, KEYS_PER_QUERY * shape.group * runs.lengths)
    pieces = _pieces(keys, shortest, even=int(keys.sum()) / shape.decode_wave)
    first_partials = _first_partials(pieces, pieces * runs.lengths)
    by_run = runs.tokens, runs.tables, runs.positions, runs.lengths, ends - keys, ends
    decodes = np.array([*by_run, first_partials, pieces])
    if pieces.max(initial=1) == 1:
        return longest_first(decodes.T, keys), _NO_MERGES
    run, piece = spread(pieces)
    decodes = decodes[:, run]
    *_, first, end, partial, count = decodes
    first[:], end[:] = _cut(first, end, piece, count, DECODE_KEYS)
    partial += piece
    return longest_first(decodes.T, end - first), _merges(runs, first_partials, pieces)


def _in_runs(chunks: _Chunks, most_tokens: int) -> _Chunks:
    if chunks.lengths.max(initial=0) <= most_tokens:
        return chunks
    chunk, index = spread(-(-chunks.lengths // most_tokens))
    before = index * most_tokens
    return _Chunks(
        tokens=chunks.tokens[chunk] + before,
        positions=chunks.positions[chunk] + before,
        lengths=np.minimum(chunks.lengths[chunk] - before, most_tokens),
        tables=chunks.tables[chunk],
    )


def _prefill_work(chunks: _Chunks, last_seen: Indices, shape: Shape) -> tuple[Indices, Indices]:
    """Cut the chunks into runs of query rows, and the contexts of too few runs into pieces."""
    if not len(chunks.tokens):
        return chunks.tokens, _NO_MERGES
    query_rows = chunks.lengths * shape.group
    chunk, index = spread(-(-query_rows // shape.prefill_rows))
    first_rows = index * shape.prefill_rows
    end_rows = np.minimum(first_rows + shape.prefill_rows, query_rows[chunk])
    first_positions = chunks.positions[chunk] + first_rows // shape.group
    window = shape.window
    first_keys = np.maximum(0, first_positions + 1 - window) if window else 0 * first_positions
    end_keys = last_seen[chunks.tokens[chunk] + (end_rows - 1) // shape.group] + 1

    # A token's heads may lie in two runs, so all runs of a chunk have equally many pieces.
    keys = end_keys - first_keys
    fewest = np.minimum.reduceat(keys, np.flatnonzero(index == 0))
    pieces = _pieces(fewest, SHORTEST_PREFILL_PIECE, even=int(keys.sum()) / shape.prefill_wave)
    first_partials = shape.decode_partials + _first_partials(pieces, pieces * chunks.lengths)
    run, piece = spread(pieces[chunk])
    own = chunk[run]
    first, end = _cut(first_keys[run], end_keys[run], piece, pieces[own], shape.prefill_keys)
    prefills = np.array(
        [
            chunks.tokens[own],
            chunks.tables[own],
            chunks.positions[own],
            first_rows[run],
            end_rows[run],
            first,
            end,
            first_partials[own] + piece,
            pieces[own],
        ]
    ).T
    return longest_first(prefills, end - first), _merges(chunks, first_partials, pieces)


def _merges(chunks: _Chunks, first_partials: Indices, pieces: Indices) -> Indices:
    split, token = spread(chunks.lengths * (pieces > 1))
    partials = first_partials[split] + token * pieces[split]
    return np.array([chunks.tokens[split] + token, partials, pieces[split]]).T


def _pieces(keys: Indices, shortest: Indices | int, even: float) -> Indices:
    """`even` keys in each would fill one wave. Rounded down: a few beyond it would run alone."""
    return np.maximum(1, keys // np.maximum(shortest, math.ceil(even)))


def _first_partials(pieces: Indices, counts: Indices) -> Indices:
    """Only a context in several pieces takes its count of partials."""
    taken = counts * (pieces > 1)
    firsts: Indices = taken.cumsum() - taken
    return firsts


def _cut(
    first: Indices, end: Indices, piece: Indices, pieces: Indices, tile: int
) -> tuple[Indices, Indices]:
    """The keys of a piece. All but a context's last piece are whole tiles."""
    tiles = (end - first + tile - 1) // tile
    own_first = first + tiles * piece // pieces * tile
    own_end = first + tiles * (piece + 1) // pieces * tile
    return own_first, np.minimum(own_end, end)


def _chained(merges: Indices, grid_rows: int) -> Indices:
    """Give each merge the number of the next for the same block, or 0.

    A graph's grid then need not have a row for every token that might be split.
    """
    following = np.arange(grid_rows, grid_rows + len(merges))
    following[-grid_rows:] = 0
    return np.concatenate((merges, following[:, None]), axis=1)
