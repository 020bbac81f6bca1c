"""Which columns a snapshot and a plan have, in this release and in others.

Columns are matched by name, on the wire and in the record. One that a peer or a record lacks is
all 0, and one that this release does not know is kept. To add a column, add a field to `Requests`,
`Runs`, `Backlog`, `Images` or `Verdicts`, and let 0 mean what held before it. No column is ever
removed.
"""

from collections.abc import Sequence

import numpy as np

from kvplane.common.errors import MalformedError
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Verdicts
from kvplane.contract.snapshot import Backlog, Images, Requests, Runs, Table

KNOWN: dict[str, tuple[str, ...]] = {
    "verdicts": Verdicts._fields,
    "requests": Requests._fields,
    "runs": Runs._fields,
    "backlog": Backlog._fields,
    "images": Images._fields,
}

FROZEN = {
    "verdicts": (
        "verdict",
        "tokens",
        "reason",
        "other",
        "needed",
        "available",
        "swap",
        "outlook",
        "rank",
    ),
    "requests": (
        "number",
        "priority",
        "tenant",
        "prompt",
        "known",
        "computed",
        "resident",
        "leaf",
        "private_blocks",
        "swapped",
        "arrived_ns",
        "first_token_ns",
        "served",
        "weight",
    ),
    "runs": ("parent", "blocks", "holders"),
    "backlog": ("priority", "tenant", "hidden", "first"),
}
"""The columns of stored formats 1 and 2, in their order. Never change them.

These are also the ones that have fields of their own in decision.proto.
"""


def select(table: str, given: Table, names: Sequence[str]) -> list[Column]:
    """The named columns, with zeros for those that are not given."""
    rows = len(given.get(KNOWN[table][0], ()))
    if set(map(len, given.values())) - {rows}:
        raise MalformedError(f"the columns of the {table} do not have one whole length")
    return [given[name] if name in given else np.zeros(rows, np.int64) for name in names]


def unknown(table: str, given: Table) -> Table:
    return {name: given[name] for name in sorted(given.keys() - KNOWN[table])}
