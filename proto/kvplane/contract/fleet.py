"""What a router asks a scheduler, and the answer: tables of integers, with no prompt or tenant.

A snapshot has some requests, and for each a few candidates among the nodes. Requests are placed in
order, each knowing where the earlier ones went. Rows refer to each other by their place in a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from kvplane.contract.footprint import Column
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Table

NO_ROW = -1

HEADROOM_TOKENS = 64
"""A node is crowded if its streams cannot each grow by so many. A move must fit in that time."""


class Role(IntEnum):
    """A preference: a node does any work that no node of the right role is there for."""

    BOTH = 0
    PREFILL = 1
    DECODE = 2


class State(IntEnum):
    UNPLACED = 0  # no node has it: it is new, or is resumed
    WAITING = 1  # on its source, with no KV there
    RUNNING = 2  # on its source, with KV


class Why(IntEnum):
    SHED = 0  # no candidate can serve it
    ONLY_NODE = 1  # that could
    CACHED = 2  # the node has more of its prompt than the runner-up
    SOONEST = 3  # its first token is expected sooner there
    LEAST_LOADED = 4  # it delays other requests least there
    STAYS = 5  # on its source
    DRAIN = 6  # its source drains
    HAND_OVER = 7  # its source has the prefill role
    ROOM = 8  # it would be evicted from its source, or is stuck there


class Arrivals(NamedTuple):
    """The requests to place. The choices of a response are one row."""

    priority: Column
    prompt_tokens: Column
    output_tokens: Column  # that its client has been given
    expected_tokens: Column  # still to come, going by recent requests
    choices: Column
    state: Column
    source: Column  # the node that has it, or NO_ROW
    copy_ns: Column  # what moving its KV would take
    twin: Column  # the earlier request that shares most of its prompt, or NO_ROW
    twin_tokens: Column


class Nodes(NamedTuple):
    role: Column
    draining: Column
    kv_blocks: Column
    free_blocks: Column
    max_num_seqs: Column
    max_num_batched_tokens: Column
    block_size: Column
    running: Column  # requests that hold a slot
    streams: Column  # of those, the ones that decode
    context_tokens: Column  # of the streams
    # The terms of its StepCost. All are 0 until it has measured enough steps.
    base_ps: Column
    floor_ps: Column
    token_ps: Column
    sample_ps: Column
    context_ps: Column
    pair_ps: Column
    floor_token_ps: Column
    expert_permille: Column


COST_TERMS = Nodes._fields[Nodes._fields.index("base_ps") :]


class Queues(NamedTuple):
    """The prefill that a node owes, by priority. It counts what is on its way there too."""

    node: Column
    priority: Column
    requests: Column
    known_tokens: Column  # their contexts, once they decode
    owed_tokens: Column
    pairs: Column  # query-key pairs of the owed tokens
    waiting: Column  # of the requests, those without a slot
    blocks: Column  # that they have yet to get


class Candidates(NamedTuple):
    request: Column
    node: Column
    cached_tokens: Column
    blocks: Column  # that the request would take there
    draw: Column  # random, below DRAWS, so that routers which know the same do not choose alike


DRAWS = 256

TABLES: dict[str, type[Arrivals | Nodes | Queues | Candidates]] = {
    "requests": Arrivals,
    "nodes": Nodes,
    "queues": Queues,
    "candidates": Candidates,
}


@dataclass(frozen=True, eq=False)
class FleetSnapshot:
    node_names: Sequence[str]  # for each row of `nodes`; no decision depends on them
    typical_output: int  # tokens that a live request is expected to yield from now on
    requests: Arrivals
    nodes: Nodes
    queues: Queues
    candidates: Candidates
    unknown: dict[str, Table] = field(default_factory=dict)  # a later release's columns, by table

    def __len__(self) -> int:
        return len(self.requests.priority)

    def table(self, name: str) -> Table:
        known: Table = getattr(self, name)._asdict()
        return known | self.unknown.get(name, {})


class Choices(NamedTuple):
    """A row for each request. The runner-up of one that moves is its source."""

    node: Column  # NO_ROW if it is shed, and its source if it stays
    why: Column
    cached_tokens: Column
    first_token_ns: Column  # expected, from now; for a stream, its next token
    price: Column  # the least wins; placement/price.py says what it counts
    runner_up: Column  # or NO_ROW
    runner_up_cached_tokens: Column
    runner_up_first_token_ns: Column
    runner_up_price: Column


@dataclass(frozen=True, eq=False)
class Placement:
    policy: PolicySettings
    version: int  # of the rule
    rows: Choices
