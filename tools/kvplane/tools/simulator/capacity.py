"""Finds the highest rate that is sustained, on a ladder of rates 2% apart.

All searches share the one ladder, so their results compare rung for rung, and a guess
changes only how long a search takes, unless a rate above a failing one is sustained.
"""

import math
from collections.abc import Callable

from kvplane.contract.cost import StepCost, Work, pairs
from kvplane.tools.traces.trace import NS_PER_S, Trace

RUNG = 1.02
_LOWEST = -465  # about 0.0001 requests a second
_HIGHEST = 698  # about 1,000,000


def rate_of(rung: int) -> float:
    return float(f"{RUNG**rung:.4g}")


def rung_near(rate: float) -> int:
    return min(max(round(math.log(rate, RUNG)), _LOWEST), _HIGHEST)


def saturation_rate(trace: Trace, cost: StepCost) -> float:
    """The rate if all work went into one step, with no cache. It gives a search its start."""
    outputs = sum(row.output_tokens for row in trace)
    work = Work(
        tokens=sum(row.prompt_tokens for row in trace) + outputs,
        samples=outputs,
        context=sum(pairs(row.prompt_tokens, row.output_tokens) for row in trace),
        pairs=sum(pairs(0, row.prompt_tokens) for row in trace),
    )
    return len(trace) * NS_PER_S / max(1, cost.step_ns(work))


def find_capacity(sustains: Callable[[float], bool], guess: float, stride: int = 1) -> float:
    """A sustained rate whose next rung is not: 0 if none is, and infinity if all are.

    It walks from the guess, first by `stride` rungs and then by ever more, and then bisects.
    """
    good = bad = None
    rung = rung_near(guess)
    while True:
        if sustains(rate_of(rung)):
            good = rung
        else:
            bad = rung
        if good is not None and bad is not None:
            if bad - good == 1:
                return rate_of(good)
            rung = (good + bad) // 2
        elif good == _HIGHEST:
            return math.inf
        elif bad == _LOWEST:
            return 0.0
        else:
            rung = min(rung + stride, _HIGHEST) if bad is None else max(rung - stride, _LOWEST)
            stride *= 2
