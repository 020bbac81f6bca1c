"""A plan in words, once the checker has agreed with it."""

from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.checker import plans
from kvplane.controlplane.policy import decide


def verdicts(state, **settings):
    plan = decide(state, PolicySettings(**settings))
    assert plans.faults(state, plan) == []
    told = []
    for verdict, tokens, reason, other, needed, available in zip(*plan.rows[:6], strict=True):
        if verdict == Verdict.GRANTED:
            told.append(tokens)
        elif verdict == Verdict.PREEMPTED:
            told.append(f"evicted for {other}")
        elif reason == Reason.BEHIND:
            told.append(f"behind {other}")
        else:
            told.append(f"{Reason(reason).name.lower()} {needed}/{available}")
    return told
