"""Measuring the step cost: from the steps that have run, what will the next one take?

A policy swaps or drafts only if the cost says that it pays, and what is never tried is never
measured. So where the meter does not know, it errs in favour of what has not been tried.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import DENSE, MILLION, PS_PER_NS, StepCost, Work, read_ppm

Floats = NDArray[np.float64]
Sample = tuple[Work, int]  # and its duration in nanoseconds

# A step's time is linear in these, once the knee is known: the number of tokens at which the
# arithmetic overtakes the floor. A step that reads half of the experts has half the knee.
_TERMS = ("tokens", "base", "tokens or the knee", "samples", "context", "pairs", "encoded")
_SLOPE = 0
_KNEE = 2
# Which terms a fit uses. Of two that fit alike, the earlier is taken.
_SUBSETS = np.array([subset for subset in product((0.0, 1.0), repeat=len(_TERMS)) if subset[_KNEE]])
_SHAPES_KEPT = 64
_SAMPLES_PER_SHAPE = 4
_STEPS_BETWEEN_FITS = 256
_STEPS_TO_SETTLE = 64
_GUESS_WEIGHT = 0.2  # enough to choose between fits that the samples cannot tell apart

# The drafter's terms: once, for each pass, for each token. Of two that fit alike, the earlier makes
# shorter drafts and more streams look cheaper.
_DRAFTER_SUBSETS = [(1,), (2,), (0,), (1, 2), (0, 1), (0, 2), (0, 1, 2)]
_ASKS_TO_FIT = 3  # the first may be slow


class Drafting(NamedTuple):
    """Of a step that asked for drafts."""

    tokens: int  # that were proposed
    duration_ns: int  # apart from the model's


def fit_step_cost(
    samples: Sequence[Sample], expert_permille: int = DENSE, guesses: Sequence[Sample] = ()
) -> StepCost:
    """Least squares on the relative error, with no term negative.

    Relative, so that short steps count, and so that one stall cannot pull the fit far.
    """
    weights = np.array([1.0] * len(samples) + [_GUESS_WEIGHT] * len(guesses))
    samples = [*samples, *guesses]
    work = np.array([(s.tokens, 1, *s[:4], s.encoded) for s, _ in samples], np.float64)
    durations = np.array([max(1, duration) for _, duration in samples], np.float64)
    read = np.array([read_ppm(expert_permille, size.tokens) / MILLION for size, _ in samples])
    low = 1.0
    high = (work[:, _KNEE] / read).max()
    for _ in range(3):
        knees = np.geomspace(low, high, 9)
        best, terms = _fit_at_knees(work, durations, weights, knees[:, None] * read)
        low = knees[max(best - 1, 0)]
        high = knees[min(best + 1, len(knees) - 1)]
    terms_ps = (round(term * PS_PER_NS) for term in terms)
    floor_token, base, hidden, sample, context, pair, encode = terms_ps
    return StepCost(
        base_ps=base,
        floor_ps=round(hidden * knees[best]),
        floor_token_ps=floor_token,
        token_ps=floor_token + hidden,
        sample_ps=sample,
        context_ps=context,
        pair_ps=pair,
        encode_ps=encode,
        expert_permille=expert_permille,
    )


def _fit_at_knees(
    work: Floats, durations: Floats, weights: Floats, knees: Floats
) -> tuple[int, Floats]:
    """Solve for every knee and subset of terms at once. Return the best sound solution.

    `knees` has a row for each that is tried, and a column for each sample.
    """
    design = np.repeat(work[None], len(knees), axis=0)
    design[..., _KNEE] = np.maximum(design[..., _KNEE], knees)
    design *= (weights / durations)[:, None]
    subsets = _SUBSETS[~_SUBSETS[:, ~work.any(axis=0)].any(axis=1)]  # none with an idle term
    scale = np.maximum(np.linalg.norm(design, axis=1), 1e-30)
    design /= scale[:, None]
    gram = (design.mT @ design)[:, None] * (subsets[:, :, None] * subsets[:, None])
    target = (weights @ design)[:, None] * subsets
    terms = np.linalg.solve(gram + 1e-9 * np.eye(len(_TERMS)), target[..., None])[..., 0]
    # The small charge per term keeps a handful of samples from being fitted by accident.
    error = weights @ weights - (terms * target).sum(axis=-1) + 1e-4 * subsets.sum(axis=1)
    # A sloping floor must explain 1% of each step, or it would only make up for a coarse knee.
    error += 1e-4 * len(durations) * subsets[:, _SLOPE]
    error[(terms < 0).any(axis=-1)] = np.inf
    knee, subset = np.unravel_index(error.round(6).argmin(), error.shape)
    return int(knee), terms[knee, subset] / scale[knee]


def fit_drafter(samples: Sequence[Sample]) -> tuple[int, int, int]:
    """`drafting_ps`, `draft_pass_ps` and `draft_token_ps`, fitted as a step's cost is."""
    design = np.array([np.array((1, s.draft_passes, s.draft_tokens)) / ns for s, ns in samples])
    best = np.zeros(3)
    least_error = np.inf
    for subset in _DRAFTER_SUBSETS:
        terms = np.zeros(3)
        terms[list(subset)] = np.linalg.lstsq(design[:, subset], np.ones(len(samples)))[0]
        error = np.square(design @ terms - 1).mean()
        if terms.min() >= 0 and error < least_error - 1e-4:
            best = terms
            least_error = error
    once, each_pass, each_token = (round(term * PS_PER_NS) for term in best)
    return once, each_pass, each_token


class _Recent:
    """A few recent samples of each shape, so that a rare long prefill is not forgotten."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[int, ...], deque[Sample]] = {}
        self.count = 0
        self._next_fit = 0

    def add(self, shape: tuple[int, ...], sample: Sample) -> int:
        """Return how many it now has of that shape."""
        kept = self.shapes.pop(shape, None) or deque(maxlen=_SAMPLES_PER_SHAPE)
        kept.append(sample)
        self.shapes[shape] = kept
        if len(self.shapes) > _SHAPES_KEPT:
            del self.shapes[next(iter(self.shapes))]
        self.count += 1
        return len(kept)

    @property
    def fit_is_due(self) -> bool:
        return self.count >= self._next_fit

    def to_fit(self) -> list[Sample]:
        self._next_fit = self.count + min(self.count, _STEPS_BETWEEN_FITS)
        return [sample for kept in self.shapes.values() for sample in kept]


class CostMeter:
    def __init__(self, expert_permille: int = DENSE, drafts: bool = False) -> None:
        self.cost = StepCost(expert_permille=expert_permille)
        self._drafts = drafts
        self._steps = _Recent()
        self._asks = _Recent()
        # Swapping counts as free until it has been tried twice.
        self._swap_ps = deque([0], maxlen=9)

    @property
    def settled_cost(self) -> StepCost:
        """For routers. The first steps are slow and alike, and would keep requests away."""
        return self.cost if self._steps.count >= _STEPS_TO_SETTLE else StepCost()

    def note_step(self, work: Work, duration_ns: int, drafting: Drafting | None = None) -> None:
        """`duration_ns` is the model's."""
        if drafting:
            self._note_ask(work, drafting.duration_ns)
            work = work._replace(draft_passes=0, draft_tokens=0)
        if duration_ns <= 0:
            return
        drafted = drafting.tokens if drafting else 0
        sizes = work.tokens.bit_length(), work.context.bit_length(), work.pairs.bit_length() // 2
        shape = drafted > 0, *sizes, work.encoded.bit_length()
        kept = self._steps.add(shape, (work, duration_ns))
        predicted = self.cost.step_ns(work)
        surprising = kept == 1 and not duration_ns // 2 < predicted < 2 * duration_ns
        # A guess may have brought these drafts about, and it should not last.
        tested = drafted and kept == _ASKS_TO_FIT
        if surprising or tested or self._steps.fit_is_due:
            samples = self._steps.to_fit()
            guesses = _untried(samples, drafted) if self._drafts else []
            cost = self.cost
            self.cost = replace(
                fit_step_cost(samples, cost.expert_permille, guesses),
                swap_ps=cost.swap_ps,
                drafting_ps=cost.drafting_ps,
                draft_pass_ps=cost.draft_pass_ps,
                draft_token_ps=cost.draft_token_ps,
            )
            if 2 * self.cost.swap_ps > self.cost.token_ps:
                self.note_swap(1, 0)  # what is never tried again is never measured again

    def note_swap(self, tokens: int, duration_ns: int) -> None:
        """So many tokens' worth of KV, in all layer groups, took this long to copy."""
        self._swap_ps.append(duration_ns * PS_PER_NS // tokens)
        self.cost = replace(self.cost, swap_ps=median_low(self._swap_ps))

    def _note_ask(self, work: Work, duration_ns: int) -> None:
        if duration_ns <= 0:
            return
        shape = work.draft_passes.bit_length(), work.draft_tokens.bit_length()
        kept = self._asks.add(shape, (work, duration_ns))
        predicted = self.cost.drafter_ps(work) // PS_PER_NS
        # A drafter that looks too dear is seldom asked, so each sign of that counts at once.
        surprising = predicted > 2 * duration_ns or (kept == 1 and 2 * predicted < duration_ns)
        if self._asks.count >= _ASKS_TO_FIT and (surprising or self._asks.fit_is_due):
            once, each_pass, each_token = fit_drafter(self._asks.to_fit())
            self.cost = replace(
                self.cost, drafting_ps=once, draft_pass_ps=each_pass, draft_token_ps=each_token
            )


def _untried(samples: list[Sample], drafted: int) -> list[Sample]:
    """A hopeful guess at the last step with drafts if it had none, and without if it had some."""
    work, duration_ns = samples[-1]
    if drafted:
        other = work._replace(tokens=work.tokens - drafted, samples=work.samples - drafted)
        duration_ns = duration_ns * other.tokens // work.tokens
    else:
        other = work._replace(tokens=work.tokens + work.samples, samples=2 * work.samples)
    known = {size.samples.bit_length() for size, _ in samples}
    return [] if other.samples.bit_length() in known else [(other, duration_ns)]
