"""How much prefill a step takes on under `slo`.

No step runs past the moment at which one of its tokens is due. And while blocks or slots are
scarce and no prompt is pressed for time, prefill is spread over several steps: a step's floor
buys some tokens for nothing, and one long step followed by short ones would waste them.
Neither limit holds back an overdue prompt, or a stream that has come with its KV.
"""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import Reason
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import Deferral, Ranking, Throttle
from kvplane.controlplane.policy.encoder import Encoder
from kvplane.controlplane.policy.slo.deadlines import OVERDUE, Deadlines

SPREAD_STEPS = 24
SCARCE_PERCENT = 25
# Prefill is pressed if it needs this much of the time left to some deadline.
PRESSED_PERCENT = 80


def decoding_ps(snapshot: Snapshot) -> int:
    """A step of all the decodes, without the matrix products."""
    cost = snapshot.cost
    context = int(snapshot.requests.known @ snapshot.decodes)
    samples = int(np.count_nonzero(snapshot.decodes))
    return cost.base_ps + cost.context_ps * context + cost.sample_ps * samples


class StepSize(Throttle):
    def __init__(
        self, snapshot: Snapshot, deadlines: Deadlines, ranking: Ranking, encoder: Encoder
    ) -> None:
        self._encoder = encoder
        self._snapshot = snapshot
        self._deadlines = deadlines
        self._tokens = int(np.count_nonzero(snapshot.decodes))
        self._other_ps = decoding_ps(snapshot)
        self._due_ns = 0  # when the first of the step's tokens falls due
        self._due_for = 0  # the number of that token's request
        paced = (snapshot.decodes & ~deadlines.unpaced).nonzero()[0]
        if len(paced):
            self._owe_token(int(paced[deadlines.time_left[paced].argmin()]))
        self._most_tokens = snapshot.limits.max_num_batched_tokens
        limits = snapshot.limits
        scarce = (
            snapshot.free_blocks * 100 < limits.kv_blocks * SCARCE_PERCENT
            or (limits.max_num_seqs - self._tokens) * 100 < limits.max_num_seqs * SCARCE_PERCENT
        )
        if scarce and self._tokens and snapshot.cost.token_ps:
            self._spread(ranking)

    def allows(self, row: int, granted: int, wanted: int) -> int | Deferral:
        # A stream that was held back would be late, and would then hold back the next.
        if self._deadlines.rung.item(row) == OVERDUE or self._snapshot.joins.item(row):
            return wanted
        if self._tokens >= self._most_tokens:
            return Deferral(Reason.PACED, needed=self._tokens + 1, available=self._most_tokens)
        least = self._encoder.least(row, granted)
        wanted = min(wanted, max(least, self._most_tokens - self._tokens))
        if not self._due_for:
            return wanted
        chunk_ps = self._chunk_ps(row, granted)

        def duration_ns(tokens: int) -> int:
            products_ps = self._snapshot.cost.products_ps(self._tokens + tokens)
            return (products_ps + self._other_ps + chunk_ps(tokens)) // PS_PER_NS

        if (least_ns := duration_ns(least)) > self._due_ns:
            return Deferral(
                Reason.NO_SLACK, needed=least_ns, available=self._due_ns, other=self._due_for
            )
        if duration_ns(wanted) <= self._due_ns:
            return wanted
        return bisect_right(range(1, wanted), self._due_ns, key=duration_ns)

    def note(self, row: int, granted: int, tokens: int) -> None:
        self._other_ps += self._chunk_ps(row, granted)(tokens)
        self._tokens += tokens
        if granted + tokens == self._snapshot.owed[row] and not self._deadlines.unpaced[row]:
            self._owe_token(row)

    def _owe_token(self, row: int) -> None:
        due_ns = self._deadlines.step_limit(row)
        if not self._due_for or due_ns < self._due_ns:
            self._due_ns = due_ns
            self._due_for = int(self._snapshot.requests.number[row])

    def _chunk_ps(self, row: int, granted: int) -> Callable[[int], int]:
        """What so many more tokens of a row add to the step, without the matrix products."""
        requests = self._snapshot.requests
        cost = self._snapshot.cost
        start = requests.computed.item(row) + granted
        owed = requests.known.item(row) - start
        # A chunk of one reads its whole context for one token, as a decode does.
        reading = 0 if granted else cost.context_ps * (start + 1)
        copying = 0 if granted else cost.swap_ps * requests.swapped.item(row)

        def chunk_ps(tokens: int) -> int:
            attention = max(cost.pair_ps * pairs(start, tokens), reading)
            encoding = cost.encode_ps * self._encoder.encodes(row, granted, tokens)
            return attention + copying + encoding + cost.sample_ps * (tokens == owed)

        return chunk_ps

    def _spread(self, ranking: Ranking) -> None:
        snapshot = self._snapshot
        deadlines = self._deadlines
        rows = ranking.rows[~snapshot.decodes[ranking.rows]]
        waits = ~snapshot.resident[rows]
        blocks = (snapshot.requests.private_blocks + snapshot.still_needed)[rows] * waits
        rows = rows[~waits | (blocks.cumsum() <= Occupancy(snapshot).unreserved)]
        owed = snapshot.owed[rows].cumsum()
        rows = rows[: owed.searchsorted(self._most_tokens) + 1]
        needs = deadlines.work[rows].cumsum() * 100 > deadlines.time_left[rows] * PRESSED_PERCENT
        if not (needs & ~deadlines.unpaced[rows]).any():
            portion = int(owed[len(rows) - 1]) // SPREAD_STEPS if len(rows) else 0
            free = snapshot.cost.floor_ps // snapshot.cost.token_ps
            self._most_tokens = min(self._most_tokens, max(free, self._tokens + portion + 1))
