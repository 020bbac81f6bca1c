"""A step's indices and work lists, made once on the host and read by every layer.

Each list has a fixed place in one buffer, so a step costs one copy to the device, and a captured
graph finds the next step's lists where it found the last.
"""

from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kvplane.kernels.interface import Heads
from kvplane.kernels.layout import Indices, Layout

SHORTEST_PIECE, KEYS_PER_QUERY = 128, 32
"""In a shorter piece, the start, the queries and the merge cost more than the split gains."""

DECODE_KEYS = 16
DECODE_WORDS, MERGE_WORDS, PREFILL_WORDS = 5, 3, 5
"""The sizes of DecodeWork, MergeWork and PrefillWork."""


class Work(NamedTuple):
    """The lengths of one window's lists."""

    decodes: int
    merges: int
    prefills: int


class Sizes(NamedTuple):
    """All that the launches of a step depend on. A graph freezes them."""

    tokens: int
    samples: int
    work: dict[int, Work]  # by window


@dataclass(frozen=True)
class Capacity:
    """The largest step that the buffers hold."""

    tokens: int = 1
    samples: int = 1
    rows: int = 1
    entries: int = 1  # of all block tables

    def holding(self, other: "Capacity") -> "Capacity":
        """What is short grows to a power of two, since every growth discards the graphs."""
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Capacity(
            *(have if have >= need else 1 << (need - 1).bit_length() for have, need in pairs)
        )


@dataclass(frozen=True)
class Shape:
    """What a plan depends on, besides the step."""

    heads: Heads
    windows: tuple[int, ...]  # each once
    prefill_rows: int  # query rows that one block takes
    wave: int  # pieces whose blocks, for all KV heads, the GPU runs at once

    @property
    def group(self) -> int:
        return self.heads.query // self.heads.kv

    def decode_sizes(self, rows: int) -> Sizes:
        """Enough for any step of up to `rows` decodes. A split context has two pieces or more."""
        work = Work(rows + self.wave, min(rows, self.wave // 2), 0)
        return Sizes(rows, rows, dict.fromkeys(self.windows, work))


class Planner:
    def __init__(self, shape: Shape, capacity: Capacity) -> None:
        self._shape = shape
        lengths = dict.fromkeys(("token_ids", "positions", "entries"), capacity.tokens)
        lengths["sampled"] = capacity.samples
        runs = capacity.tokens * shape.group // shape.prefill_rows + capacity.rows
        for window in shape.windows:
            lengths[f"decodes {window}"] = (capacity.rows + shape.wave) * DECODE_WORDS
            lengths[f"merges {window}"] = shape.wave * MERGE_WORDS
            lengths[f"prefills {window}"] = runs * PREFILL_WORDS
        lengths["tables"] = capacity.entries  # last, so that only the used part is copied
        spans = pairwise(accumulate(lengths.values(), initial=0))
        self.places = {name: slice(*span) for name, span in zip(lengths, spans, strict=True)}

    def words(self, entries: int) -> int:
        start: int = self.places["tables"].start
        return start + entries

    def write(self, out: Indices, layout: Layout, bucket: int = 0) -> Sizes:
        """With a `bucket`, pad a step of decodes to the sizes that the bucket's graph has."""

        def put(name: str, values: Indices, length: int = 0, padding: int = 0) -> None:
            place = out[self.places[name]]
            place[: values.size] = values.reshape(-1)
            place[values.size : length] = padding

        tokens = layout.row_offsets[:-1]
        lengths = np.diff(layout.row_offsets)
        tables = layout.table_offsets[:-1]
        put("tables", layout.block_tables)
        put("token_ids", layout.token_ids, bucket)
        put("positions", layout.positions, bucket)
        put("entries", layout.entries, bucket, -1)
        put("sampled", layout.sampled, bucket)

        chunks = np.array([tokens, tables, layout.positions[tokens], lengths])
        prefills = _prefill_work(chunks[:, lengths > 1], self._shape)
        padded, work = self._shape.decode_sizes(bucket), {}
        for window in self._shape.windows:
            decodes, merges = _decode_work(chunks[:, lengths == 1], window, self._shape)
            counts = padded.work[window] if bucket else Work(*map(len, (decodes, merges, prefills)))
            put(f"decodes {window}", decodes, counts.decodes * DECODE_WORDS)
            put(f"merges {window}", merges, counts.merges * MERGE_WORDS)
            put(f"prefills {window}", prefills)
            work[window] = counts
        return padded if bucket else Sizes(len(layout.token_ids), len(layout.sampled), work)


def _decode_work(chunks: Indices, window: int, shape: Shape) -> tuple[Indices, Indices]:
    """Cut the contexts into about one wave of pieces, so that few or uneven ones fill the GPU."""
    tokens, tables, positions, _ = chunks
    ends = positions + 1
    keys = np.minimum(ends, window) if window else ends
    least = max(SHORTEST_PIECE, KEYS_PER_QUERY * shape.group, -(-int(keys.sum()) // shape.wave))
    pieces = np.maximum(1, keys // least)  # rounded down: a few beyond the wave would run alone
    row, index = _spread(pieces)
    tiles, parts, split = -(-keys[row] // DECODE_KEYS), pieces[row], pieces > 1
    first, end = ((ends - keys)[row] + tiles * i // parts * DECODE_KEYS for i in (index, index + 1))
    first_partial = (pieces * split).cumsum() - pieces
    partial = np.where(parts > 1, first_partial[row] + index, -1)
    decodes = np.array([tokens[row], tables[row], first, np.minimum(end, ends[row]), partial]).T
    merges = np.array([tokens, first_partial, pieces]).T[split]
    return _longest_first(decodes, end - first), merges


def _prefill_work(chunks: Indices, shape: Shape) -> Indices:
    if not chunks.size:
        return chunks.T
    tokens, tables, positions, lengths = chunks
    row, index = _spread(-(-lengths * shape.group // shape.prefill_rows))
    first = index * shape.prefill_rows
    end = np.minimum(first + shape.prefill_rows, lengths[row] * shape.group)
    work = np.array([tokens[row], tables[row], positions[row], first, end]).T
    return _longest_first(work, positions[row] + end // shape.group)


def _spread(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[r]` items of each row r: every item's row, and its number in the row."""
    row = np.arange(len(counts), dtype=np.int32).repeat(counts)
    index = np.arange(len(row), dtype=np.int32) - (counts.cumsum() - counts)[row]
    return row, index


def _longest_first(work: Indices, cost: Indices) -> Indices:
    """Blocks start in the order of the list, and a long one that starts late ends alone."""
    return work[np.argsort(-cost, kind="stable")]
