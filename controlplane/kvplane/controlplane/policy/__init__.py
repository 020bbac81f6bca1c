"""The policy. docs/scheduling.md states its rules.

`decide` is pure: no I/O, clock, randomness or memory, and integers only. The service, the
scenario runner and a node's fallback all call it, and a replay gives the same plan anywhere.
"""

from kvplane.contract.plan import Plan
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.grant import Mix, grant
from kvplane.controlplane.policy.lease import lease
from kvplane.controlplane.policy.rank import rank

VERSION = 1
"""Raise this whenever the same snapshot and settings can give another plan."""


def decide(snapshot: Snapshot, settings: PolicySettings) -> Plan:
    ranking = rank(snapshot, settings)
    may_mix = snapshot.step % settings.prefill_schedule_interval == 0
    # Decodes come first. If none of them can get a block, prefill must not wait for them.
    for mix in (Mix.DECODES_FIRST, Mix.BY_RANK) if may_mix else (Mix.DECODES, Mix.PREFILL):
        verdicts = grant(snapshot, settings, ranking, mix)
        if verdicts.tokens.any():
            break
    return Plan(snapshot.step, lease(snapshot, settings, verdicts), settings, VERSION, verdicts)
