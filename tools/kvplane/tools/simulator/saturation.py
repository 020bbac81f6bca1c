"""The rate at which a node saturates: the requests a second that it ends with a full queue.

Above that rate the backlog of lasting traffic grows without bound, whatever the targets. It is
measured and not derived, so the prefix cache, the pool, the slots, the floor of a step and the
policy's own way of filling steps all count.
"""

from collections.abc import Callable
from dataclasses import replace
from math import ceil

from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.tools.simulator.simulator import (
    COMPLETED,
    NewSite,
    SimulatedNode,
    Simulation,
    one_node,
)
from kvplane.tools.traces.trace import NS_PER_S, Trace, endless

_FIRST_DEPTH = 8  # requests that are kept waiting

# In turnovers. One is as many ends as the node ever held requests at a time.
_WARM_UP = 2
_LEAST_MEASURED = 4

_LEAST_REQUESTS = 1000  # measured, so that the few that a policy leaves waiting hardly count


def saturation_rate(
    trace: Trace,
    node: SimulatedNode,
    on_ends: Callable[[int], object] | None = None,
    new_site: NewSite = one_node,
    nodes: int = 1,
) -> float:
    """Requests a second, over whole plays of the trace. Its times are not used, only its order."""
    simulation = Simulation(trace, replace(node, bounds=QueueBounds()), new_site)
    site = simulation.site
    rows = endless(trace)
    depth = min(_FIRST_DEPTH, node.limits.max_num_seqs)
    turnover = 1
    ends_ns: list[int] = []
    completed: list[bool] = []
    while len(ends_ns) < (_WARM_UP + 1) * turnover + _measured(trace, turnover):
        for _ in range(nodes * depth - site.waiting):
            simulation.submit(next(rows)._replace(arrival_ns=site.now_ns))
        turnover = max(turnover, len(site))
        ends = simulation.step()
        ends_ns += [site.now_ns] * len(ends)
        completed += [request.outcome in COMPLETED for _, request in ends]
        if on_ends and ends:
            on_ends(len(ends))
        # Keep the queue just deep enough to fill each step, or a policy might refuse work.
        if site.waiting < nodes:
            depth = min(2 * depth, node.limits.max_num_seqs)

    # Requests of like lengths end in waves. Starting at each end of a turnover evens those out.
    starts = range(_WARM_UP * turnover, (_WARM_UP + 1) * turnover)
    measured = _measured(trace, turnover)
    took_ns = sum(ends_ns[start + measured] - ends_ns[start] for start in starts) / turnover
    served = sum(completed[starts.start : starts.start + measured])
    return float(f"{served * NS_PER_S / max(1, took_ns):.4g}")


def _measured(trace: Trace, turnover: int) -> int:
    requests = max(_LEAST_MEASURED * turnover, _LEAST_REQUESTS)
    return ceil(requests / len(trace)) * len(trace)
