"""The checker's reckoning of times, one request at a time and in Python's unbounded integers."""

import math
from collections.abc import Iterable
from fractions import Fraction

from kvplane.contract.snapshot import Snapshot, Span
from kvplane.controlplane.checker import images

_PS_PER_NS = 1000


def owed_ns(snapshot: Snapshot, row: int) -> int:
    """To compute a request's owed tokens, after copying them back and encoding their images."""
    requests = snapshot.requests
    copying_ns = int(requests.swapped[row]) * snapshot.cost.swap_ps // _PS_PER_NS
    spans = snapshot.spans(row, int(snapshot.owed[row])) if snapshot.has_images else []
    encoding_ns = sum(_encoding_ps(snapshot, [span]) // _PS_PER_NS for span in spans)
    return (
        copying_ns
        + encoding_ns
        + _computing_ns(snapshot, int(requests.computed[row]), int(requests.known[row]))
    )


def alone_ns(snapshot: Snapshot, row: int) -> int:
    """A step that decodes this request and no other."""
    reading_ps = snapshot.cost.context_ps * int(snapshot.requests.known[row])
    return (products_ps(snapshot, [1]) + reading_ps) // _PS_PER_NS


def restoring_ns(snapshot: Snapshot, row: int) -> int:
    """To give a victim its KV back, the cheaper way."""
    if not snapshot.free_swap_blocks:
        return recomputing_ns(snapshot, row)
    return min(recomputing_ns(snapshot, row), swapping_ns(snapshot, row))


def recomputing_ns(snapshot: Snapshot, row: int) -> int:
    """To compute a victim's unshared tokens again. Groups with a window share no blocks."""
    footprint = snapshot.footprint
    computed = int(snapshot.requests.computed[row])
    if footprint.state_blocks:  # nobody shares a state, and it depends on every token
        return _computing_ns(snapshot, 0, computed)
    shared_blocks = footprint.held(computed) - int(snapshot.requests.private_blocks[row])
    sharing_groups = sum(not window for window in footprint.windows)
    shared = shared_blocks // sharing_groups * footprint.block_size if sharing_groups else 0
    return _computing_ns(snapshot, shared, computed)


def swapping_ns(snapshot: Snapshot, row: int) -> int:
    """To copy all of a victim's blocks to host memory, and its private ones back."""
    footprint = snapshot.footprint
    outgoing = footprint.held(int(snapshot.requests.computed[row]))
    incoming = int(snapshot.requests.private_blocks[row])
    tokens = 0
    for blocks in (outgoing, incoming):
        whole, part = divmod(blocks * footprint.block_size, len(footprint.windows))
        tokens += whole + bool(part)
    return tokens * snapshot.cost.swap_ps // _PS_PER_NS


def step_ns(snapshot: Snapshot, chunks: list[int], samples: int) -> int:
    """A step that computes these tokens of each row, by the formula in decision.proto."""
    cost = snapshot.cost
    time_ps = products_ps(snapshot, chunks) + cost.sample_ps * samples
    time_ps += _encoding_ps(snapshot, images.read_by(snapshot, enumerate(chunks)).values())
    for _, start, end in _stretches(snapshot, chunks):
        time_ps += cost.context_ps * end if end == start + 1 else cost.pair_ps * _pairs(start, end)
    return time_ps // _PS_PER_NS


def longest_step_ns(snapshot: Snapshot, chunks: list[int]) -> int:
    """The most that a policy may reckon for that step: each row pays for all that it could."""
    cost = snapshot.cost
    time_ps = products_ps(snapshot, chunks)
    time_ps += _encoding_ps(snapshot, images.read_by(snapshot, enumerate(chunks)).values())
    for row, start, end in _stretches(snapshot, chunks):
        time_ps += cost.pair_ps * _pairs(start, end) + cost.context_ps * (start + 1)
        time_ps += cost.sample_ps + cost.swap_ps * int(snapshot.requests.swapped[row])
    return time_ps // _PS_PER_NS


def products_ps(snapshot: Snapshot, chunks: list[int]) -> int:
    cost = snapshot.cost
    tokens = sum(chunks)
    floor_ps = cost.floor_ps
    if cost.expert_permille:
        enough = 20_000 // cost.expert_permille  # tokens to leave under a millionth unread
        unread = (1 - Fraction(cost.expert_permille, 1000)) ** min(tokens, enough)
        floor_ps = floor_ps * math.ceil((1 - unread) * 10**6) // 10**6
    return cost.base_ps + max(floor_ps + cost.floor_token_ps * tokens, cost.token_ps * tokens)


def _encoding_ps(snapshot: Snapshot, spans: Iterable[Span]) -> int:
    return snapshot.cost.encode_ps * images.encoded_tokens(spans)


def _stretches(snapshot: Snapshot, chunks: list[int]) -> Iterable[tuple[int, int, int]]:
    """Each row that runs, with its computed tokens before and after."""
    for row, start in enumerate(snapshot.requests.computed.tolist()):
        if chunks[row]:
            yield row, start, start + chunks[row]


def _computing_ns(snapshot: Snapshot, start: int, end: int) -> int:
    cost = snapshot.cost
    products_ns = (end - start) * cost.token_ps // _PS_PER_NS
    return products_ns + _pairs(start, end) // _PS_PER_NS * cost.pair_ps


def _pairs(start: int, end: int) -> int:
    """The tokens from `start` on attend to start + 1, start + 2, and so on up to `end` keys."""
    return (start + 1 + end) * (end - start) // 2
