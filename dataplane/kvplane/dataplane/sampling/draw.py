"""Draws a token for each row of logits. A row's draw never depends on another row.

A draw is a race: the largest weight / exponential noise wins, which picks in proportion to the
weights, and changes under rounding only when the best two are nearly tied. Groups of tokens race
first and then the winner's members, so a draw needs hundreds of random numbers, not one a token.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import NO_TOKEN
from kvplane.dataplane.sampling.noise import exponential_noise
from kvplane.dataplane.sampling.upload import upload

GROUP = 256
FIRST_CANDIDATES = 256
"""Top-p looks at this many of the likeliest tokens, and at all only if they fall short."""

FLOAT32 = torch.finfo(torch.float32)
LOWEST_EXPONENT = -80.0
"""Weights below e to this count as zero. Computing them would go through slow subnormals."""

Draw = tuple[SamplingParams, int]
"""How to sample, and the position that the new token takes."""


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A token for each row of float32 logits, or NO_TOKEN where the best one is not finite."""
    tokens, peaks = _best(logits)
    rows = [row for row, (how, _) in enumerate(draws) if how.temperature > 0 and how.top_k != 1]
    if rows:
        chosen = [draws[row] for row in rows]
        index = upload(rows, np.int64, logits.device)
        gaps = logits.index_select(0, index).sub_(peaks.index_select(0, index)[:, None])
        tokens[index] = _race(_filtered_weights(gaps, [how for how, _ in chosen]), chosen)
    return tokens.masked_fill_(~peaks.isfinite(), NO_TOKEN)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The best token of each row and its logit. A NaN beats every number."""
    if logits.is_cpu:  # numpy's argmax is vectorised, and torch's is not.
        tokens = torch.from_numpy(logits.numpy().argmax(axis=1))
    else:
        tokens = logits.argmax(dim=1)
    return tokens, logits.gather(1, tokens[:, None])[:, 0]


def _filtered_weights(gaps: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """Turn each logit's gap to the best into a weight. Excluded tokens get zero."""
    scales = [min(max(1 / how.temperature, FLOAT32.tiny), FLOAT32.max) for how in settings]
    device, scale = gaps.device, upload(scales, np.float32, gaps.device)[:, None]
    if any(how.min_p for how in settings):
        least = [math.log(how.min_p) if how.min_p else -math.inf for how in settings]
        gaps.masked_fill_(gaps * scale < upload(least, np.float32, device)[:, None], -math.inf)
    weights = _weights(gaps, scale)
    # Cutting goes by gaps, since a high temperature rounds all the weights to one value.
    cut = [r for r, how in enumerate(settings) if 0 < how.top_k < gaps.shape[1] or how.top_p < 1]
    if gaps.is_cpu:
        for row in cut:
            cutoff = _cutoff(gaps[row], weights[row], scales[row], settings[row])
            weights[row].mul_(gaps[row].ge_(cutoff))
    elif cut:
        index = upload(cut, np.int64, device)
        cutoffs = cutoffs_by_sorting(gaps[index], scale[index], [settings[row] for row in cut])
        weights[index] *= gaps[index] >= cutoffs
    return weights


def cutoffs_by_sorting(gaps: Tensor, scale: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """`_cutoff` for all rows at once and with no branch on their values, as a GPU wants it."""
    vocab_size = gaps.shape[1]
    counts = [min(how.top_k or vocab_size, vocab_size) for how in settings]
    last = upload(counts, np.int64, gaps.device)[:, None] - 1
    top_p = upload([how.top_p for how in settings], np.float32, gaps.device)[:, None]
    best = gaps.topk(max(counts)).values
    running = _weights(best, scale).cumsum(1)
    enough = torch.searchsorted(running, running.gather(1, last) * top_p)
    return best.gather(1, torch.where(top_p < 1, enough.minimum(last), last))


def _weights(gaps: Tensor, scale: Tensor | float) -> Tensor:
    weights = (gaps * scale).clamp_(min=LOWEST_EXPONENT - 1).exp_()
    return functional.threshold(weights, math.exp(LOWEST_EXPONENT), 0.0, inplace=True)


def _cutoff(gaps: Tensor, weights: Tensor, scale: float, how: SamplingParams) -> Tensor:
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
    rest = max(0, len(values) - count)
    # numpy's selection and sort are vectorised too.
    largest = np.partition(values.numpy(), rest)[rest:] if rest else values.numpy()
    return torch.from_numpy(np.sort(largest)).flip(0)


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows, vocab_size = weights.shape
    if vocab_size % GROUP:
        weights = functional.pad(weights, (0, -vocab_size % GROUP))
    groups = weights.view(rows, -1, GROUP)
    seeds, positions = [how.seed for how, _ in draws], [position for _, position in draws]
    noise = upload(
        exponential_noise(seeds, positions, GROUP + groups.shape[1]), np.float32, weights.device
    )
    group = (groups.sum(dim=2) / noise[:, GROUP:]).argmax(dim=1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * GROUP + (members / noise[:, :GROUP]).argmax(dim=1)
