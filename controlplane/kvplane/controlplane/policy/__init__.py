"""The policy. docs/scheduling.md states its rules.

`decide` is pure: no I/O, clock, randomness or memory, and integers only. The service, the
scenario runner and a node's fallback all call it, and a replay gives the same plan anywhere.

Its stages are `rank`, `grant` (which asks `hold` for blocks and slots, and `encoder` for images),
`swap`, `drafts` and `lease`. They are the same for every policy, also for those of other packages,
which `plugins` runs. `base` has what a policy chooses.
"""

import numpy as np

from kvplane.contract.plan import Plan
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import FirstComeFirstServed, Policy, Priority
from kvplane.controlplane.policy.drafts import choose_drafts
from kvplane.controlplane.policy.grant import Mix, grant
from kvplane.controlplane.policy.lease import lease
from kvplane.controlplane.policy.rank import rank
from kvplane.controlplane.policy.slo import Slo
from kvplane.controlplane.policy.swap import choose_swaps

VERSION = 4
"""Raise this whenever the same snapshot and settings can give another plan."""

POLICIES: dict[str, type[Policy]] = {"priority": Priority, "fcfs": FirstComeFirstServed, "slo": Slo}


def decide(snapshot: Snapshot, settings: PolicySettings) -> Plan:
    return decide_by(POLICIES[settings.scheduling_policy](snapshot, settings))


def decide_by(policy: Policy) -> Plan:
    snapshot = policy.snapshot
    settings = policy.settings
    ranking = rank(policy)
    may_mix = snapshot.step % settings.prefill_schedule_interval == 0
    # Decodes come first. If none of them can get a block, prefill must not wait for them.
    for mix in (Mix.DECODES_FIRST, Mix.BY_RANK) if may_mix else (Mix.DECODES, Mix.PREFILL):
        verdicts = grant(policy, ranking, mix)
        if np.count_nonzero(verdicts.tokens):
            break
    choose_swaps(snapshot, ranking, verdicts)
    most_steps = settings.max_lease_steps
    if snapshot.limits.num_speculative_tokens:
        most_steps = min(most_steps, choose_drafts(policy, ranking, verdicts))
    outlook = policy.outlook()
    if outlook is not None:
        verdicts.outlook[:] = outlook
    if not ranking.by_submission:
        verdicts.rank[ranking.rows] = np.arange(1, len(snapshot) + 1)
    return Plan(
        step=snapshot.step,
        lease=lease(snapshot, settings, verdicts, most_steps),
        policy=settings,
        policy_version=VERSION,
        rows=verdicts,
    )
