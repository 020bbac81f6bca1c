"""A trace's hash ids, and how many tokens one of them stands for."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvplane.common.words import counted
from kvplane.tools.traces.lengths import MOST_TOKENS
from kvplane.tools.traces.source import Source

HashIds = Sequence[int | float | str]


def read_hash_ids(source: Source, line: int, cell: Any) -> HashIds:
    if isinstance(cell, str):
        cell = re.findall(r"[^\s,;\[\]\"']+", cell)
    ids = [] if cell is None else cell
    if not isinstance(ids, list) or not (kinds := {*map(type, ids)}) <= {int, float, str}:
        raise source.error(line, "hash_ids should be a list of ids, like [0, 1, 2].")
    if str not in kinds:
        return ids
    return [int(i) if type(i) is str and re.fullmatch(r"-?\d{1,40}", i) else i for i in ids]


class BlockSize:
    """Narrows down the size from each prompt's length and number of ids.

    A size *fits* if it gives each prompt an id for every block, or for every full block: 521
    tokens with 33 ids fit only 16. A size that does not fit may still be right, since a file may
    name only the start of each prompt.
    """

    def __init__(self, source: Source, usual: int) -> None:
        self._source = source
        self._expected = source.hints.hash_block_size or usual
        self._fit_all_blocks = range(1, MOST_TOKENS)
        self._fit_full_blocks = range(1, MOST_TOKENS)
        self._counts: set[int] = set()
        # The first prompt with too many ids for the expected size, and the first with too few.
        self._crowded: tuple[int, str] | None = None
        self._sparse: tuple[int, str] | None = None

    def see(self, lines: Sequence[int], prompts: Sequence[int], ids: Sequence[HashIds]) -> None:
        table = np.array([lines, prompts, [*map(len, ids)]])
        numbers, tokens, counts = table[:, table[2] > 0]
        if not len(counts):
            return
        self._counts.update(counts.tolist())

        def first(chosen: NDArray[np.bool_]) -> tuple[int, str] | None:
            if not chosen.any():
                return None
            at = chosen.argmax()
            return numbers[at], f"{counts[at]} hash_ids for {counted(tokens[at], 'prompt token')}"

        self._crowded = self._crowded or first(counts > -(-tokens // self._expected))
        self._sparse = self._sparse or first(counts < tokens // self._expected)
        # With an id for every block, (count - 1) * size < tokens <= count * size.
        largest = np.where(counts > 1, (tokens - 1) // np.maximum(counts - 1, 1), MOST_TOKENS)
        self._fit_all_blocks = _within(self._fit_all_blocks, -(-tokens // counts), largest)
        # With one for every full block, count * size <= tokens < (count + 1) * size.
        smallest = tokens // (counts + 1) + 1
        self._fit_full_blocks = _within(self._fit_full_blocks, smallest, tokens // counts)

    @property
    def has_ids(self) -> bool:
        return bool(self._counts)

    def settle(self) -> int:
        fitting = [sizes for sizes in (self._fit_all_blocks, self._fit_full_blocks) if sizes]
        least = min((sizes[0] for sizes in fitting), default=0)
        most = max((sizes[-1] for sizes in fitting), default=0)
        if self._source.hints.hash_block_size:
            doubt = self._crowded
        elif least and least == most and (self._crowded or self._sparse):
            return least
        else:
            # Ids for the start of each prompt would hardly grow with it just as larger blocks do.
            larger_blocks = len(self._counts) > 1 and most >= 2 * self._expected
            doubt = self._crowded or (self._sparse if larger_blocks else None)
        if doubt is None:
            return self._expected
        line, facts = doubt
        sizes = f"{least}" if least == most else f"from {least} to {most}"
        problem = f"there are {facts}, which does not fit blocks of {self._expected}"
        cure = "Give the tokens for each id with --hash-block-size"
        cure += f": {sizes} would fit" if fitting else ", or mend the row"
        raise self._source.error(line, f"{problem}. {cure}.")


def _within(sizes: range, smallest: NDArray[np.int64], largest: NDArray[np.int64]) -> range:
    return range(max(sizes.start, smallest.max()), min(sizes.stop, largest.min() + 1))
