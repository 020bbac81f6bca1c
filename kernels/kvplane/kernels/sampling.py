"""Penalties and draws in torch, which define them for every back end and serve on a CPU.

A draw is a race: the largest weight / exponential noise wins, which picks in proportion to the
weights, and changes under rounding only when the best two are nearly tied. Groups of tokens race
first and then the winner's members, so a draw needs hundreds of random numbers, not one a token.
The noise is a pure function of (seed, position), and a row's draw never depends on another row.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

NO_TOKEN = -1
GROUP = 256
FIRST_CANDIDATES = 256
"""Top-p looks at this many of the likeliest tokens, and at all only if they fall short."""

FLOAT32 = torch.finfo(torch.float32)
LOWEST_EXPONENT = -80.0
"""Weights below e to this count as zero. Computing them would go through slow subnormals."""

OUTPUT_COUNT = 2
"""What a token of the output adds to its count."""

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class DrawSettings(Protocol):
    """What a draw reads of a request's sampling parameters."""

    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def seed(self) -> int: ...


class Penalty(NamedTuple):
    """The penalties for one row of logits, and the tokens that its request's counts still lack.

    A token's count is twice its occurrences in the output, plus one if it is in the prompt.
    """

    row: int
    counts_row: int
    new_tokens: "array[int]"
    prompt_tokens: int  # among the new ones, where they come first; with any, the counts restart
    repetition: float  # for tokens of the prompt or the output
    presence: float  # this and the next are for tokens of the output
    frequency: float


def penalise(logits: Tensor, counts: Tensor, penalties: Sequence[Penalty]) -> None:
    if not penalties:
        return
    counted = [_count(counts[each.counts_row], each) for each in penalties]
    tokens, own_counts = map(torch.cat, zip(*counted, strict=True))
    settings = [(each.row, each.repetition, each.presence, each.frequency) for each in penalties]
    by_token = np.repeat(np.array(settings).T, [len(seen) for seen, _ in counted], axis=1)
    rows, repetition, presence, frequency = torch.from_numpy(by_token).to(logits.device)

    places = rows.long(), tokens
    seen = logits[places]
    changed = torch.where(seen > 0, seen / repetition.float(), seen * repetition.float())
    # An extreme penalty must not make a sound logit infinite.
    changed = changed.clamp_(FLOAT32.min, FLOAT32.max).where(seen.isfinite(), seen)
    times = own_counts >> 1
    logits[places] = changed - ((presence + frequency * times) * (times > 0)).float()


def _count(counts: Tensor, penalty: Penalty) -> tuple[Tensor, Tensor]:
    """Add the new tokens to a request's counts. Return all that it has had, and their counts."""
    new = torch.from_numpy(np.array(penalty.new_tokens, np.int64)).to(counts.device)
    if penalty.prompt_tokens:
        counts.zero_().index_fill_(0, new[: penalty.prompt_tokens], 1)
    output = new[penalty.prompt_tokens :]
    counts.index_add_(0, output, counts.new_full(output.shape, OUTPUT_COUNT))
    if counts.is_cpu:  # numpy's search is vectorised, and torch's is not.
        tokens = torch.from_numpy(np.flatnonzero(counts.numpy() != 0))
    else:
        tokens = counts.nonzero()[:, 0]
    return tokens, counts.index_select(0, tokens)


def draw(logits: Tensor, settings: Sequence[DrawSettings], positions: Sequence[int]) -> Tensor:
    tokens, peaks = _best(logits)
    rows = [row for row, how in enumerate(settings) if how.temperature > 0 and how.top_k != 1]
    if rows:
        chosen = [settings[row] for row in rows]
        index = torch.tensor(rows, device=logits.device)
        gaps = logits.index_select(0, index).sub_(peaks.index_select(0, index)[:, None])
        weights = _filtered_weights(gaps, chosen)
        drawn = _race(weights, [how.seed for how in chosen], [positions[r] for r in rows])
        tokens[index] = drawn.masked_fill_(tokens[index] == NO_TOKEN, NO_TOKEN)
    return tokens


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best token, or NO_TOKEN if its logit is not finite, and that logit.

    A NaN beats every number.
    """
    if not logits.is_cpu:
        peaks, tokens = logits.max(dim=1)
        return tokens.masked_fill_(~peaks.isfinite(), NO_TOKEN), peaks
    # numpy's argmax is vectorised too. And the weights have just emptied the processor's caches,
    # after which each of torch's operations takes some 50 microseconds.
    rows = logits.numpy()
    best = rows.argmax(axis=1)
    highest = rows[np.arange(len(rows)), best]
    best[~np.isfinite(highest)] = NO_TOKEN
    return torch.from_numpy(best), torch.from_numpy(highest)


def _filtered_weights(gaps: Tensor, settings: Sequence[DrawSettings]) -> Tensor:
    """Turn each logit's gap to the best into a weight. Excluded tokens get zero."""
    scales = [min(max(1 / how.temperature, FLOAT32.tiny), FLOAT32.max) for how in settings]
    scale = gaps.new_tensor(scales)[:, None]
    if any(how.min_p for how in settings):
        least = [math.log(how.min_p) if how.min_p else -math.inf for how in settings]
        gaps.masked_fill_(gaps * scale < gaps.new_tensor(least)[:, None], -math.inf)
    weights = _weights(gaps, scale)
    # Cutting goes by gaps, since a high temperature rounds all the weights to one value.
    for row, how in enumerate(settings):
        if 0 < how.top_k < gaps.shape[1] or how.top_p < 1:
            cutoff = _cutoff(gaps[row], weights[row], scales[row], how)
            weights[row].mul_(gaps[row].ge_(cutoff))
    return weights


def _weights(gaps: Tensor, scale: Tensor | float) -> Tensor:
    weights = (gaps * scale).clamp_(min=LOWEST_EXPONENT - 1).exp_()
    return functional.threshold(weights, math.exp(LOWEST_EXPONENT), 0.0, inplace=True)


def _cutoff(gaps: Tensor, weights: Tensor, scale: float, how: DrawSettings) -> Tensor:
    """The lowest gap kept: the best `top_k`, then the fewest that hold `top_p` of their weight.

    Tokens that tie with the last one are kept too.
    """
    by_count = 0 < how.top_k < len(gaps)
    best = _largest(gaps, how.top_k if by_count else FIRST_CANDIDATES)
    if how.top_p >= 1:
        return best[-1]
    running = _weights(best, scale).cumsum(0)
    needed = (running[-1] if by_count else weights.sum()) * how.top_p
    if running[-1] < needed:
        best = _largest(gaps, len(gaps))
        running = _weights(best, scale).cumsum(0)
    return best[torch.searchsorted(running, needed).clamp(max=len(best) - 1)]


def _largest(values: Tensor, count: int) -> Tensor:
    """In descending order."""
    if not values.is_cpu:
        return values.topk(min(count, len(values))).values
    rest = max(0, len(values) - count)
    # numpy's selection and sort are vectorised too.
    largest = np.partition(values.numpy(), rest)[rest:] if rest else values.numpy()
    return torch.from_numpy(np.sort(largest)).flip(0)


def _race(weights: Tensor, seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    rows, vocab_size = weights.shape
    if vocab_size % GROUP:
        weights = functional.pad(weights, (0, -vocab_size % GROUP))
    groups = weights.view(rows, -1, GROUP)
    noise = torch.from_numpy(_exponential_noise(seeds, positions, GROUP + groups.shape[1]))
    noise = noise.to(weights.device)
    group = (groups.sum(dim=2) / noise[:, GROUP:]).argmax(dim=1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * GROUP + (members / noise[:, :GROUP]).argmax(dim=1)


def _exponential_noise(
    seeds: Sequence[int], positions: Sequence[int], count: int
) -> NDArray[np.float32]:
    """`count` positive draws from the unit exponential distribution, for each seed and position."""
    by_seed = _mix(np.array(seeds, np.uint64) + GOLDEN_RATIO)
    keys = _mix(by_seed + np.array(positions, np.uint64) * GOLDEN_RATIO)
    bits = _mix(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    noise: NDArray[np.float32] = (-np.log(uniform)).astype(np.float32)
    return noise


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: every input bit reaches every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
