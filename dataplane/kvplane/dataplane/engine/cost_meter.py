"""Measuring the step cost: from the steps that have run, what will the next one take?"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import DENSE, MILLION, PS_PER_NS, StepCost, Work, read_ppm

Sample = tuple[Work, int]  # and its duration in nanoseconds

# A step's time is linear in these, once the knee is known: the number of tokens at which the
# arithmetic overtakes the floor. A step that reads half of the experts has half the knee.
_TERMS = ("tokens", "base", "tokens or the knee, if that is more", "samples", "context", "pairs")
_SLOPE = 0
_KNEE = 2
# Which terms a fit uses. Of two that fit alike, the earlier is taken.
_SUBSETS = np.array([subset for subset in product((0.0, 1.0), repeat=len(_TERMS)) if subset[_KNEE]])
_SHAPES_KEPT = 64
_SAMPLES_PER_SHAPE = 4
_STEPS_BETWEEN_FITS = 256
_STEPS_TO_SETTLE = 64


def fit_step_cost(samples: Sequence[Sample], expert_permille: int = DENSE) -> StepCost:
    """Least squares on the relative error, with no term negative.

    Relative, so that short steps count, and so that one stall cannot pull the fit far.
    """
    work = np.array([(size.tokens, 1, *size[:4]) for size, _ in samples], np.float64)
    durations = np.array([max(1, duration) for _, duration in samples], np.float64)
    read = np.array([read_ppm(expert_permille, size.tokens) / MILLION for size, _ in samples])
    low = 1.0
    high = (work[:, _KNEE] / read).max()
    for _ in range(3):
        knees = np.geomspace(low, high, 9)
        best, terms = _fit_at_knees(work, durations, knees[:, None] * read)
        low = knees[max(best - 1, 0)]
        high = knees[min(best + 1, len(knees) - 1)]
    floor_token, base, hidden, sample, context, pair = (round(term * PS_PER_NS) for term in terms)
    return StepCost(
        base_ps=base,
        floor_ps=round(hidden * knees[best]),
        floor_token_ps=floor_token,
        token_ps=floor_token + hidden,
        sample_ps=sample,
        context_ps=context,
        pair_ps=pair,
        expert_permille=expert_permille,
    )


def _fit_at_knees(
    work: NDArray[np.float64], durations: NDArray[np.float64], knees: NDArray[np.float64]
) -> tuple[int, NDArray[np.float64]]:
    """Solve for every knee and subset of terms at once. Return the best sound solution.

    `knees` has a row for each that is tried, and a column for each sample.
    """
    design = np.repeat(work[None], len(knees), axis=0)
    design[..., _KNEE] = np.maximum(design[..., _KNEE], knees)
    design /= durations[:, None]
    scale = np.maximum(np.linalg.norm(design, axis=1), 1e-30)
    design /= scale[:, None]
    gram = (design.mT @ design)[:, None] * (_SUBSETS[:, :, None] * _SUBSETS[:, None])
    target = design.sum(axis=1)[:, None] * _SUBSETS
    terms = np.linalg.solve(gram + 1e-9 * np.eye(len(_TERMS)), target[..., None])[..., 0]
    # The small charge per term keeps a handful of samples from being fitted by accident.
    error = len(durations) - (terms * target).sum(axis=-1) + 1e-4 * _SUBSETS.sum(axis=1)
    # A sloping floor must explain 1% of each step, or it would only make up for a coarse knee.
    error += 1e-4 * len(durations) * _SUBSETS[:, _SLOPE]
    error[(terms < 0).any(axis=-1)] = np.inf
    knee, subset = np.unravel_index(error.round(6).argmin(), error.shape)
    return int(knee), terms[knee, subset] / scale[knee]


class CostMeter:
    """Keeps a few recent steps of each shape, so that a rare long prefill is not forgotten."""

    def __init__(self, expert_permille: int = DENSE) -> None:
        self.cost = StepCost(expert_permille=expert_permille)
        self._shapes: dict[tuple[int, int, int], deque[Sample]] = {}
        # Swapping counts as free until it has been tried twice.
        self._swap_ps = deque([0], maxlen=9)
        self._steps = self._next_fit = 0

    @property
    def settled_cost(self) -> StepCost:
        """For routers. The first steps are slow and alike, and would keep requests away."""
        return self.cost if self._steps >= _STEPS_TO_SETTLE else StepCost()

    def note_step(self, work: Work, duration_ns: int) -> None:
        if duration_ns <= 0:
            return
        shape = work.tokens.bit_length(), work.context.bit_length(), work.pairs.bit_length() // 2
        kept = self._shapes.pop(shape, None) or deque(maxlen=_SAMPLES_PER_SHAPE)
        kept.append((work, duration_ns))
        self._shapes[shape] = kept
        if len(self._shapes) > _SHAPES_KEPT:
            del self._shapes[next(iter(self._shapes))]
        self._steps += 1
        predicted = self.cost.step_ns(work)
        surprising = len(kept) == 1 and not duration_ns // 2 < predicted < 2 * duration_ns
        if surprising or self._steps >= self._next_fit:
            samples = [sample for kept in self._shapes.values() for sample in kept]
            fitted = fit_step_cost(samples, self.cost.expert_permille)
            self.cost = replace(fitted, swap_ps=self.cost.swap_ps)
            if 2 * self.cost.swap_ps > self.cost.token_ps:
                self.note_swap(1, 0)  # what is never tried again is never measured again
            self._next_fit = self._steps + min(self._steps, _STEPS_BETWEEN_FITS)

    def note_swap(self, tokens: int, duration_ns: int) -> None:
        """So many tokens' worth of KV, in all layer groups, took this long to copy."""
        self._swap_ps.append(duration_ns * PS_PER_NS // tokens)
        self.cost = replace(self.cost, swap_ps=median_low(self._swap_ps))
