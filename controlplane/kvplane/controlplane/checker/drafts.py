"""The checker's own reckoning of a plan's drafts: do they take only what is spare, and pay?

It works in floats, one draft at a time, and leaves a little room for the policy's rounding.
"""

from collections.abc import Iterator
from itertools import pairwise

from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import Plan, Reason, Verdict
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.checker import timing
from kvplane.controlplane.checker.rules import Rules

_ROUNDING = 1.002


def draft_faults(snapshot: Snapshot, plan: Plan, rules: Rules) -> Iterator[str]:
    if plan.rows.draft.any():
        drafts = _Drafts(snapshot, plan)
        yield from drafts.block_faults()
        yield from drafts.time_faults(rules)


class _Drafts:
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot = snapshot
        self.plan = plan
        self.chunks: list[int] = plan.rows.tokens.tolist()
        self.lengths = {
            row: length
            for row, length in enumerate(plan.rows.draft.tolist())
            if snapshot.decodes[row] and self.chunks[row]
        }

    def block_faults(self) -> Iterator[str]:
        snapshot = self.snapshot
        rows = self.plan.rows
        taken = sum(
            snapshot.footprint.growth(int(snapshot.requests.known[row]), length)
            for row, length in self.lengths.items()
        )
        occupancy = Occupancy(snapshot)
        residents = 0
        for row, tokens in enumerate(self.chunks):
            residents += bool(tokens or snapshot.resident[row])
            if tokens and not snapshot.resident[row]:
                occupancy.join(row)
        spare = occupancy.unreserved - residents * len(snapshot.footprint.windows)
        short = Reason.NO_BLOCKS in rows.reason or Verdict.PREEMPTED in rows.verdict
        if taken and (short or taken > spare):
            yield f"drafts take {taken} blocks that others need"

    def time_faults(self, rules: Rules) -> Iterator[str]:
        snapshot = self.snapshot
        cost = snapshot.cost
        if not timing.products_ps(snapshot, [1]):
            if max(self.lengths.values()) > 2:
                yield "a draft is over 2 tokens long, though nothing is measured"
            return
        samples = int((self.plan.rows.tokens == snapshot.owed).sum())
        swapped = int(snapshot.requests.swapped @ (self.plan.rows.tokens > 0))
        plain_ns = timing.step_ns(snapshot, self.chunks, samples) + swapped * cost.swap_ps // 1000
        limits_ns = rules.step_limits_ns()
        usual_ns = self._added_ps(expected=True) / 1000
        longest_ns = plain_ns + self._added_ps(expected=False) / 1000
        for row, limit_ns in limits_ns.items():
            is_late = longest_ns * self.plan.lease > max(limit_ns, plain_ns) * _ROUNDING
            gains = plain_ns + usual_ns <= plain_ns * self._yield(row) * _ROUNDING
            if is_late and not gains:
                yield f"drafts make request {snapshot.requests.number[row]} late"

        weights = {row: 1 + (limits_ns.get(row, plain_ns) < plain_ns) for row in self.lengths}
        gain = sum(self._yield(row) * weights[row] for row in weights) / sum(weights.values())
        is_measured = cost.drafting_ps or cost.draft_pass_ps or cost.draft_token_ps
        is_due = not is_measured or (snapshot.step % 256 == 0 and self.plan.lease == 1)
        is_trial = is_due and sum(self.lengths.values()) == 1
        if not is_trial and 1000 * usual_ns > self._decoding_ps() * (gain * _ROUNDING - 1):
            yield "the drafts cost more time than they are expected to save"

    def _yield(self, row: int) -> float:
        """The tokens that the row is expected to get."""
        acceptance = int(self.snapshot.requests.acceptance[row]) / 1000
        accepted = sum(acceptance**depth for depth in range(1, self.lengths.get(row, 0) + 1))
        return 1 + self._proposes(row) * accepted

    def _proposes(self, row: int) -> float:
        return 1 - int(self.snapshot.requests.draft_misses[row]) / 1000

    def _decoding_ps(self) -> int:
        """The step without its drafts, less what its prefill would take in any step."""
        snapshot = self.snapshot
        cost = snapshot.cost
        time_ps = timing.products_ps(snapshot, self.chunks)
        time_ps -= cost.token_ps * (sum(self.chunks) - len(self.lengths))
        for row in self.lengths:
            time_ps += cost.sample_ps + cost.context_ps * int(snapshot.requests.known[row])
        return time_ps

    def _added_ps(self, *, expected: bool) -> float:
        """What the drafts add to the step: at the least on average, or else if all are proposed."""
        snapshot = self.snapshot
        cost = snapshot.cost
        time_ps: float = cost.drafting_ps + cost.draft_pass_ps * max(self.lengths.values())
        verified = 0.0
        for row, length in self.lengths.items():
            if not length:
                continue
            known = int(snapshot.requests.known[row])
            lag: float = int(snapshot.requests.draft_lag[row])
            share = 1.0
            if expected:
                hoped_for = max(256, known - int(snapshot.requests.prompt[row]))
                lag *= self._yield(row) / min(hoped_for, int(snapshot.requests.draft_room[row]) + 1)
                share = self._proposes(row)
            keys = sum(range(known + 1, known + length + 1))
            time_ps += share * (cost.sample_ps * length + cost.pair_ps * keys)
            time_ps += cost.draft_token_ps * (length + lag)
            verified += share * length
        return time_ps + self._products_ps(verified)

    def _products_ps(self, verified: float) -> float:
        """If not all tokens are proposed, those that are cost at least the cheapest's price."""
        drafted = sum(self.lengths.values())
        plain = sum(self.chunks)
        sizes = (0, drafted) if verified == drafted else range(drafted + 1)
        times_ps = [timing.products_ps(self.snapshot, [plain, more]) for more in sizes]
        if verified == drafted:
            return times_ps[1] - times_ps[0]
        return verified * min(after - before for before, after in pairwise(times_ps))
