"""What the kernels of sampling.cu are told about each row."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvplane.kernels.cuda.launch import DRAW_MOST_GROUPS, DRAW_ROW, DRAW_THREADS, PENALTY_ROW, WARP
from kvplane.kernels.layout import all_below
from kvplane.kernels.sampling import FLOAT32, GROUP, DrawSettings, Penalty

LARGEST_VOCABULARY = DRAW_MOST_GROUPS * GROUP

Words = NDArray[np.int32]


def threads_for(vocabulary: int) -> int:
    """A power of two, and a warp for each group of tokens if there can be that many."""
    groups = math.ceil(vocabulary / GROUP)
    return min(DRAW_THREADS, WARP << (groups - 1).bit_length())


def draw_rows(settings: Sequence[DrawSettings], positions: Sequence[int], vocabulary: int) -> Words:
    temperatures = np.array([how.temperature for how in settings], np.float64)
    top_ks = [how.top_k if 0 < how.top_k < vocabulary else vocabulary for how in settings]
    rows = np.zeros(len(settings), DRAW_ROW.dtype)
    rows["seed"] = np.array([how.seed for how in settings], np.uint64)
    rows["position"] = positions
    rows["top_k"] = np.where(temperatures > 0, top_ks, 1)
    rows["top_p"] = [how.top_p for how in settings]
    with np.errstate(divide="ignore", over="ignore"):
        rows["scale"] = np.clip(1 / temperatures, FLOAT32.tiny, FLOAT32.max)
        rows["log_min_p"] = np.log([how.min_p for how in settings])
    return rows.view(np.int32)


def penalty_rows(
    penalties: Sequence[Penalty], logits: Sequence[int], counts: Sequence[int]
) -> tuple[Words, Words]:
    """The rows, and their new tokens end to end. `logits` and `counts` are shapes."""
    columns = dict(zip(Penalty._fields, zip(*penalties, strict=True), strict=True))
    tokens = np.frombuffer(b"".join(columns["new_tokens"]), np.int32)
    columns["new_tokens"] = tuple(map(len, columns["new_tokens"]))
    rows = np.zeros(len(penalties), PENALTY_ROW.dtype)
    for name, column in columns.items():
        rows[name] = column
    rows["first_token"] = rows["new_tokens"].cumsum() - rows["new_tokens"]
    # The kernel checks nothing, so a caller's bug must stop here and not corrupt memory.
    assert logits[1] == counts[1]
    assert (rows["prompt_tokens"] <= rows["new_tokens"]).all()
    assert all_below(tokens, logits[1]), "a token outside the vocabulary"
    assert all_below(rows["row"], logits[0]), "a row outside the logits"
    assert all_below(rows["counts_row"], counts[0]), "a row outside the counts"
    return rows.view(np.int32), tokens
