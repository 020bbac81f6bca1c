"""How well the recorded requests were guessed, and what the drafter cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from kvplane.contract.cost import Work
from kvplane.contract.plan import Plan
from kvplane.contract.record.drafts import Draft
from kvplane.contract.snapshot import Snapshot
from kvplane.dataplane.engine.cost_meter import Sample
from kvplane.dataplane.engine.speculation import passes_made
from kvplane.tools.simulator.simulated_drafter import Chances

_PRIOR_WEIGHT = 3  # trials, asks or tokens
_NO_DRAFT = Draft(drafted=0, accepted=0)


@dataclass
class Tally:
    asks: int = 0
    misses: int = 0  # asks at which nothing was proposed
    trials: int = 0  # allowed tokens whose predecessors were accepted
    successes: int = 0
    unused: int = 0  # allowed tokens that were not accepted
    rejected: int = 0  # those of them that were proposed

    def note(self, allowed: int, draft: Draft) -> None:
        self.asks += 1
        if draft.drafted:
            self.successes += draft.accepted
            self.trials += min(draft.accepted + 1, allowed)
            self.unused += allowed - draft.accepted
            self.rejected += draft.drafted - draft.accepted
        else:
            self.misses += 1

    def chances(self, prior: Chances) -> Chances:
        """With little to go by, they stay near the prior."""
        successes = self.successes + _PRIOR_WEIGHT * prior.acceptance
        misses = self.misses + _PRIOR_WEIGHT * prior.misses
        rejected = self.rejected + _PRIOR_WEIGHT * prior.overshoot
        return Chances(
            acceptance=successes / (self.trials + _PRIOR_WEIGHT),
            misses=misses / (self.asks + _PRIOR_WEIGHT),
            overshoot=rejected / (self.unused + _PRIOR_WEIGHT),
        )


@dataclass
class RecordedDrafts:
    """Follows the steps of an epoch."""

    keeps_kv: bool = False  # the drafter
    whole: Tally = field(default_factory=Tally)
    by_number: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    samples: list[Sample] = field(default_factory=list)  # of the drafter's time
    gained: Counter[int] = field(default_factory=Counter)  # accepted since the plan, by number
    _allowed: dict[int, int] = field(default_factory=dict)
    _lag: int = 0

    def note_plan(self, snapshot: Snapshot, plan: Plan) -> None:
        rows = plan.rows.draft.nonzero()[0]
        numbers = snapshot.requests.number[rows].tolist()
        self._allowed = dict(zip(numbers, plan.rows.draft[rows].tolist(), strict=True))
        self._lag = int(snapshot.requests.draft_lag[rows].sum())
        self.gained.clear()

    def note_step(self, drafts: dict[int, Draft], draft_ns: int) -> None:
        for number, allowed in self._allowed.items():
            draft = drafts.get(number, _NO_DRAFT)
            self.whole.note(allowed, draft)
            self.by_number[number].note(allowed, draft)
            self.gained[number] += draft.accepted
        if self._allowed and draft_ns > 0:
            drafted = [drafts.get(number, _NO_DRAFT).drafted for number in self._allowed]
            passes = passes_made(list(self._allowed.values()), drafted, self.keeps_kv)
            work = Work(0, 0, 0, 0, draft_passes=max(passes), draft_tokens=sum(passes) + self._lag)
            self.samples.append((work, draft_ns))
        self._lag = 0
