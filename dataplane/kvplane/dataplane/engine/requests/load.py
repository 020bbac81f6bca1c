"""The request table in a few numbers, for routers."""

import numpy as np

from kvplane.contract.cost import StepCost, pairs
from kvplane.contract.footprint import Column, Footprint
from kvplane.contract.settings import ServiceClass, by_priority, class_indexes
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.table import Columns, to_encode
from kvplane.dataplane.protocol.load import Load, Owed


def load_of(requests: LiveRequests, serial: int, cost: StepCost) -> Load:
    ledger = requests.ledger
    limits = requests.limits
    contexts, queues = _streams_and_queues(
        requests.table.columns,
        ledger.footprint,
        requests.policy.classes,
        limits.max_num_batched_tokens,
        cost,
    )
    return Load(
        serial=serial,
        limits=limits,
        footprint=ledger.footprint,
        prefix_caching=ledger.prefix_caching,
        cost=cost,
        free_blocks=ledger.free_blocks,
        running=len(requests) - len(requests.waiting),
        streams=len(contexts),
        context_tokens=int(contexts.sum()),
        queues=queues,
    )


def _streams_and_queues(
    table: Columns,
    footprint: Footprint,
    classes: tuple[ServiceClass, ...],
    max_chunk: int,
    cost: StepCost,
) -> tuple[Column, tuple[Owed, ...]]:
    """The context of each stream, and by class what the other live requests are owed."""
    live = table.number > 0
    owed = table.known - table.computed
    decodes = live & (table.resident > 0) & (owed <= 1)
    rows = (live ^ decodes).nonzero()[0]
    if not len(rows):
        return table.known[decodes], ()

    known = table.known[rows]
    computed = table.computed[rows]
    resident = table.resident[rows]
    # Prompts that wait together compute what they share only once.
    start = np.minimum(np.maximum(computed, table.borrowed[rows] * (1 - resident)), known - 1)
    held = np.where(resident, footprint.held(computed), table.shared_blocks[rows])
    blocks = np.maximum(0, footprint.blocks(known, max_chunk) - held)
    encoding = to_encode(table, rows, start) * cost.encode_ps // max(1, cost.token_ps)
    each = np.array(
        (
            np.ones_like(rows),
            known,
            known - start + encoding,
            pairs(start, known - start),
            1 - resident,
            blocks,
        )
    )
    ordered, _ = by_priority(classes)
    in_class = class_indexes(table.priority[rows], classes) == np.arange(len(ordered))[:, None]
    totals = zip(ordered, (in_class @ each.T).tolist(), strict=True)
    queues = tuple(Owed(own.priority, *total) for own, total in totals if total[0])
    return table.known[decodes], queues
