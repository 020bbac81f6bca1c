"""One request's part of a placement: whether a router may act on it, and what it says."""

from typing import NamedTuple

from kvplane.contract.fleet import NO_ROW, FleetSnapshot, Placement, Why

_WHYS = {why.value: why.name.lower() for why in Why}


class Choice(NamedTuple):
    """As the audit and the traces tell it."""

    node: str | None
    why: str
    known_tokens: int  # its prompt, and the output that its client has
    cached_tokens: int
    expected_ns: int  # until its first token there
    runner_up: str | None  # for a move, its source
    runner_up_cached_tokens: int | None
    runner_up_expected_ns: int | None

    @staticmethod
    def of(snapshot: FleetSnapshot, placement: Placement, row: int) -> "Choice":
        rows = placement.rows
        node = rows.node.item(row)
        why = rows.why.item(row)
        other = rows.runner_up.item(row)
        has_other = other != NO_ROW
        return Choice(
            node=None if node == NO_ROW else snapshot.node_names[node],
            why=_WHYS.get(why, f"code_{why}"),
            known_tokens=_known_tokens(snapshot, row),
            cached_tokens=rows.cached_tokens.item(row),
            expected_ns=rows.first_token_ns.item(row),
            runner_up=snapshot.node_names[other] if has_other else None,
            runner_up_cached_tokens=rows.runner_up_cached_tokens.item(row) if has_other else None,
            runner_up_expected_ns=rows.runner_up_first_token_ns.item(row) if has_other else None,
        )


def placement_fault(snapshot: FleetSnapshot, placement: Placement) -> str | None:
    """What no version of the rule may do. A router checks this, and so does `verify`."""
    draining = snapshot.nodes.draining.tolist()
    offers: list[set[int]] = [set() for _ in range(len(snapshot))]
    candidates = snapshot.candidates
    for request, node in zip(candidates.request.tolist(), candidates.node.tolist(), strict=True):
        if not draining[node]:
            offers[request].add(node)
    sources = snapshot.requests.source.tolist()
    for row, node in enumerate(placement.rows.node.tolist()):
        if node == NO_ROW and (offers[row] or sources[row] != NO_ROW):
            return f"it sheds request {row}, which a node can serve"
        if node == sources[row]:
            continue
        if node not in offers[row]:
            return f"it gives request {row} a node that drains, or is no candidate"
        if not 0 <= placement.rows.cached_tokens[row] <= _known_tokens(snapshot, row):
            return f"it finds more of request {row} cached than there is"
    return None


def is_notable(snapshot: FleetSnapshot, placement: Placement) -> bool:
    """Whether a request that has output changes its node. Every such placement is traced."""
    requests = snapshot.requests
    return bool(requests.output_tokens[placement.rows.node != requests.source].any())


def _known_tokens(snapshot: FleetSnapshot, row: int) -> int:
    return snapshot.requests.prompt_tokens.item(row) + snapshot.requests.output_tokens.item(row)
