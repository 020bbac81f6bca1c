"""What each token of each draft is expected to gain and to cost, and which of them to take.

A *position* is one token of one draft. The tables here have a line for each depth and a column for
each decode. Positions are ranked by cost over gain, and a choice is a prefix of that ranking.
Gains are in thousandths of a token, and times in picoseconds.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import PERMILLE, PS_PER_NS, StepCost, Work
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Verdicts
from kvplane.contract.snapshot import Mask, Snapshot
from kvplane.controlplane.policy.base import NO_LIMIT
from kvplane.controlplane.policy.drafts.room import LONGEST_DRAFT

LAG_TOKENS = 256
"""A drafter's reading is spread over as many tokens as the request has had, or at least these."""

BEHIND_WEIGHT = 2
"""A token counts this many times if its stream is behind its target."""

LEAST_GAIN_PERCENT = 3
"""Drafts must shorten the time per token by this much, since those that look best are overrated."""

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


class Choice(NamedTuple):
    lengths: Column
    steps: int  # for which it keeps every deadline


class _Prefixes(NamedTuple):
    """A cell for each prefix of some ranked positions, from the first position alone on."""

    taken: Column  # the positions, as indexes into the flattened tables
    token_ps: Column  # the decodes' expected time for a thousandth of a token
    longest_ns: Column  # of the step, if the drafter proposes all that it may
    in_time: Mask


class Positions:
    def __init__(
        self,
        snapshot: Snapshot,
        verdicts: Verdicts,
        rows: Column,
        room: Column,
        limits_ns: Column | None,
    ) -> None:
        """`rows` are the granted decodes, and `limits_ns` is what `Policy.step_limits` gave."""
        requests = snapshot.requests
        cost = self._cost = snapshot.cost
        known = requests.known[rows]
        self._width = len(rows)
        self._tokens = int(verdicts.tokens.sum())
        # Prefill has to be done with or without drafts, so its time is left out.
        decodes = Work(self._tokens, samples=len(rows), context=int(known.sum()), pairs=0)
        self._decoding_ps = cost.step_ns(decodes) * PS_PER_NS
        self._decoding_ps -= cost.token_ps * (self._tokens - len(rows))

        self._plain_ns = 0
        self._own_limits_ns = None
        self._others_limit_ns = NO_LIMIT
        weights = np.ones_like(rows)
        if limits_ns is not None:
            self._plain_ns = _plain_step_ns(snapshot, verdicts)
            self._own_limits_ns = limits_ns[rows]
            self._others_limit_ns = int(np.delete(limits_ns, rows).min(initial=NO_LIMIT))
            weights[self._own_limits_ns < self._plain_ns] = BEHIND_WEIGHT
        self._plain_gain = int(weights.sum()) * PERMILLE

        self._deepest = int(room.max())
        depths = np.arange(self._deepest)[:, None]
        self._proposes = PERMILLE - requests.draft_misses[rows]
        self._gain = _chances()[: self._deepest, requests.acceptance[rows]]
        self._gain = self._gain * self._proposes // PERMILLE
        self._worth = self._gain * weights

        verifying_ps = cost.sample_ps + cost.pair_ps * (known + depths + 1)
        reading_ps = cost.draft_token_ps * requests.draft_lag[rows]
        spread_over = np.maximum(known - requests.prompt[rows], LAG_TOKENS)
        spread_over = np.minimum(spread_over, requests.draft_room[rows] + 1)  # all that is left
        yields = self._gain + PERMILLE * (depths == 0)
        shares_ps = verifying_ps * self._proposes + reading_ps // spread_over * yields
        self._usual_ps = cost.draft_token_ps + shares_ps // PERMILLE
        self._longest_ps = cost.draft_token_ps + verifying_ps + reading_ps * (depths == 0)

        price = self._usual_ps + cost.token_ps * self._proposes // PERMILLE
        # No position may rank before the one that it follows.
        price = np.maximum.accumulate(price // np.maximum(self._worth, 1))
        usable = ((depths < room) & (self._gain > 0)).ravel().nonzero()[0]
        self._ranked: Column = usable[price.take(usable).argsort(kind="stable")]

    def best(self, budget: int) -> Choice:
        """Of the choices that keep every deadline, the one with the least time per token."""
        choice = self._none()
        to_beat_ps = self._decoding_ps * (100 - LEAST_GAIN_PERCENT) // 100 // self._plain_gain
        slopes_ps = _slopes_ps(self._cost, self._tokens, min(budget, len(self._ranked)))
        # One long draft makes the whole step wait for its passes, so shallower ones are tried too.
        has_passes = self._cost.draft_pass_ps and self._width > 1
        shallower = [depth for depth in _DEPTHS if depth < self._deepest] if has_passes else []
        for depth in (*shallower, self._deepest):
            taken = self._ranked[self._ranked < depth * self._width][:budget]
            if not len(taken):
                continue
            prefixes = self._prefixes(taken, slopes_ps)
            token_ps = np.where(prefixes.in_time, prefixes.token_ps, to_beat_ps)
            last = int(token_ps.argmin())
            if token_ps[last] < to_beat_ps:
                to_beat_ps = int(token_ps[last])
                choice = self._choice(prefixes, last)
        return choice

    def trial(self) -> Choice:
        """The best position alone, if it keeps every deadline."""
        prefixes = self._prefixes(self._ranked[:1], _slopes_ps(self._cost, self._tokens, 1))
        return self._choice(prefixes, 0) if prefixes.in_time.any() else self._none()

    def _none(self) -> Choice:
        return Choice(np.zeros(self._width, np.int64), steps=1)

    def _choice(self, prefixes: _Prefixes, last: int) -> Choice:
        lengths = np.bincount(prefixes.taken[: last + 1] % self._width, minlength=self._width)
        limit_ns = NO_LIMIT if self._own_limits_ns is None else int(self._own_limits_ns.min())
        return Choice(lengths, steps=max(1, limit_ns // max(1, int(prefixes.longest_ns[last]))))

    def _prefixes(self, taken: Column, slopes_ps: Column) -> _Prefixes:
        cost = self._cost
        depths, columns = np.divmod(taken, self._width)
        drafter_ps = cost.drafting_ps + cost.draft_pass_ps * (np.maximum.accumulate(depths) + 1)
        # If a token is proposed, so are those before it in its draft. Others' may or may not be.
        proposes = self._proposes[columns]
        ahead = proposes.cumsum() - proposes + depths * (PERMILLE - proposes)
        products_ps = slopes_ps[(ahead + PERMILLE // 2) // PERMILLE] * proposes // PERMILLE
        usual_ps = drafter_ps + (self._usual_ps.take(taken) + products_ps).cumsum()
        longest_ps = drafter_ps + (self._longest_ps.take(taken) + slopes_ps[: len(taken)]).cumsum()
        longest_ns = self._plain_ns + longest_ps // PS_PER_NS
        gain = self._plain_gain + self._worth.take(taken).cumsum()
        return _Prefixes(
            taken=taken,
            token_ps=(self._decoding_ps + usual_ps) // gain,
            longest_ns=longest_ns,
            in_time=self._in_time(taken, usual_ps // PS_PER_NS, longest_ns),
        )

    def _in_time(self, taken: Column, added_ns: Column, longest_ns: Column) -> Mask:
        """Whether every request keeps its limit, or gains as much as the step grows."""
        if self._own_limits_ns is None:
            return np.ones(len(taken), np.bool_)
        # For each decode and length of its draft: the first prefix that it cannot bear.
        gained = np.vstack((np.zeros(self._width, np.int64), self._gain.cumsum(axis=0)))
        slower_from = added_ns.searchsorted(self._plain_ns * gained // PERMILLE, side="right")
        late_from = longest_ns.searchsorted(self._own_limits_ns, side="right")
        barred_from = np.maximum(slower_from, late_from).ravel()
        # A draft has a length until the position at that depth is taken, which may be never.
        for_good = np.delete(barred_from, taken).min()
        until_taken = np.append(barred_from[taken[1:]], for_good)
        soonest = np.minimum.accumulate(until_taken[::-1])[::-1]
        others_ns = max(self._others_limit_ns, self._plain_ns)
        in_time: Mask = (soonest > np.arange(len(taken))) & (longest_ns <= others_ns)
        return in_time


@lru_cache(maxsize=1)
def _chances() -> Column:
    """By depth and acceptance: the chance that a draft is accepted that far."""
    scale = 10**12
    chances = np.full((LONGEST_DRAFT + 1, PERMILLE + 1), scale, np.int64)
    for depth in range(LONGEST_DRAFT):
        chances[depth + 1] = chances[depth] * np.arange(PERMILLE + 1) // PERMILLE
    return chances[1:] * PERMILLE // scale


def _slopes_ps(cost: StepCost, tokens: int, more: int) -> Column:
    """What each of `more` tokens adds to the matrix products of a step that has `tokens`."""
    sizes = np.arange(tokens, tokens + more + 1)
    if cost.expert_permille:
        return np.diff([cost.products_ps(size) for size in sizes.tolist()])
    return np.diff(np.maximum(cost.floor_ps + cost.floor_token_ps * sizes, cost.token_ps * sizes))


def _plain_step_ns(snapshot: Snapshot, verdicts: Verdicts) -> int:
    """The whole step, if it has no draft."""
    requests = snapshot.requests
    granted = verdicts.tokens.nonzero()[0]
    samples = int(np.count_nonzero(verdicts.tokens == snapshot.owed))
    work = Work.of(requests.computed[granted].tolist(), verdicts.tokens[granted].tolist(), samples)
    encoded = {
        span.image: span.length
        for row in verdicts.encodes.nonzero()[0].tolist()
        for span in snapshot.spans(row, verdicts.tokens[row])
        if not span.encoded
    }
    copying_ns = snapshot.cost.swap_ns(int(requests.swapped[granted].sum()))
    return snapshot.cost.step_ns(work._replace(encoded=sum(encoded.values()))) + copying_ns
