"""Draws a token for each row of logits. A row's draw never depends on another row.

A draw is a race: the largest weight / exponential noise wins, which picks in proportion to the
weights, and changes under rounding only when the best two are nearly tied. Groups of tokens race
first and then the winner's members, so a draw needs hundreds of random numbers, not one a token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.dataplane.engine.executor import NO_TOKEN, Sampling
from kvplane.dataplane.sampling.noise import exponential_noise

GROUP = 256
FIRST_CANDIDATES = 128
"""Top-p looks at this many of the likeliest tokens, and at more only if they fall short."""

FLOAT32 = torch.finfo(torch.float32)
LOWEST_EXPONENT = -80.0
"""Weights below e to this count as zero. Computing them would go through slow subnormals."""

Draw = tuple[Sampling, int]
"""How to sample, and the position that the new token takes."""


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A token for each row of float32 logits, or NO_TOKEN where the best one is not finite."""
    tokens, peaks = _best(logits)
    rows = [row for row, (how, _) in enumerate(draws) if how.temperature > 0 and how.top_k != 1]
    if rows:
        chosen = [draws[row] for row in rows]
        index = torch.tensor(rows, device=logits.device)
        gaps = logits.index_select(0, index).sub_(peaks.index_select(0, index)[:, None])
        tokens[index] = _race(_weights(gaps, [how for how, _ in chosen]), chosen)
    return tokens.masked_fill_(~peaks.isfinite(), NO_TOKEN)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The best token of each row and its logit. A NaN beats every number."""
    if logits.is_cpu:  # numpy's argmax is vectorised, and torch's is not.
        tokens = torch.from_numpy(logits.numpy().argmax(axis=1))
    else:
        tokens = logits.argmax(dim=1)
    return tokens, logits.gather(1, tokens[:, None])[:, 0]


def _weights(gaps: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Turn each logit's gap to the best into a weight. Excluded tokens get zero."""
    coldness = [min(max(1 / how.temperature, FLOAT32.tiny), FLOAT32.max) for how in settings]
    scale = torch.tensor(coldness, device=gaps.device)[:, None]
    weights = (gaps * scale).clamp_(min=LOWEST_EXPONENT - 1).exp_()
    functional.threshold(weights, math.exp(LOWEST_EXPONENT), 0.0, inplace=True)
    for row, how in enumerate(settings):
        top_k = how.top_k if 0 < how.top_k < gaps.shape[1] else 0
        if top_k or how.top_p < 1:
            kept = _kept_tokens(gaps[row], weights[row], top_k, how.top_p)
            kept_weights = weights[row, kept]
            weights[row].zero_()[kept] = kept_weights
    return weights


def _kept_tokens(gaps: Tensor, weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """The best `top_k` tokens, then the fewest of those that hold `top_p` of their weight.

    The order comes from the gaps, since a high temperature rounds the weights to one value.
    """
    if top_k:
        best = gaps.topk(top_k).indices
        if top_p >= 1:
            return best
        running = weights[best].cumsum(0)
        needed = running[-1] * top_p
    else:
        needed = weights.sum() * top_p
        best = gaps.topk(min(FIRST_CANDIDATES, len(gaps))).indices
        running = weights[best].cumsum(0)
        if running[-1] < needed:
            # Tokens lighter than this cannot together make up the weight that top-p leaves out.
            floor = weights.sum() * (1 - top_p) / len(weights)
            heavy = (weights >= floor).nonzero()[:, 0]
            best = heavy[gaps[heavy].argsort(descending=True, stable=True)]
            running = weights[best].cumsum(0)
    return best[: int((running < needed).sum()) + 1]


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows, vocab_size = weights.shape
    if vocab_size % GROUP:
        weights = functional.pad(weights, (0, -vocab_size % GROUP))
    groups = weights.view(rows, -1, GROUP)
    seeds, positions = [how.seed for how, _ in draws], [position for _, position in draws]
    noise = torch.from_numpy(exponential_noise(seeds, positions, GROUP + groups.shape[1]))
    noise = noise.to(weights.device)
    group = (groups.sum(dim=2) / noise[:, GROUP:]).argmax(dim=1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * GROUP + (members / noise[:, :GROUP]).argmax(dim=1)
