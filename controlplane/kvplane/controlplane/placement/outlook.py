"""A snapshot as requests and nodes, and how long things take on a node. Times are picoseconds.

There are few candidates, so these are Python's integers: quicker than columns at this size, and no
product overflows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median_low
from typing import NamedTuple

from kvplane.contract.cost import PS_PER_NS, StepCost, pairs
from kvplane.contract.fleet import COST_TERMS, FleetSnapshot, State
from kvplane.contract.footprint import Column
from kvplane.contract.settings import PolicySettings, by_priority, class_indexes

LEAST_PREFILL_PERCENT = 10  # of a step, however much its decodes take

UNMEASURED = StepCost(
    base_ps=10**9, floor_ps=5 * 10**9, token_ps=30 * 10**6, context_ps=50_000, pair_ps=1_000
)
"""Stands in until some node has measured its steps. Only its proportions matter."""


@dataclass(slots=True)
class Queue:
    """Prefill that a node owes."""

    rank: int  # the node serves a lower one first
    requests: int
    known_tokens: int
    owed_tokens: int
    pairs: int
    waiting: int
    blocks: int


@dataclass(slots=True, eq=False)
class Node:
    row: int
    role: int
    draining: int
    kv_blocks: int
    free_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    running: int
    streams: int
    context_tokens: int
    cost: StepCost
    typical_output: int
    queues: list[Queue] = field(default_factory=list)

    def prefill_ps(self, tokens: int, query_key_pairs: int) -> int:
        """In steps that are full."""
        cost = self.cost
        budget = self.max_num_batched_tokens
        step_ps = cost.base_ps + cost.products_ps(budget)
        return tokens * step_ps // budget + cost.pair_ps * query_key_pairs

    def decode_ps(self, streams: int, context_tokens: int) -> int:
        """What a token for each of these streams takes of a node that is full of their like."""
        cost = self.cost
        fitting = streams * self.kv_blocks * self.block_size // max(1, context_tokens)
        batch = max(1, min(fitting, self.max_num_seqs))
        shared_ps = (cost.base_ps + cost.products_ps(batch)) * streams // batch
        return shared_ps + cost.sample_ps * streams + cost.context_ps * context_tokens

    def step_ps(self) -> int:
        """A step of its streams alone."""
        cost = self.cost
        products_ps = cost.products_ps(max(1, self.streams))
        attention_ps = cost.context_ps * self.context_tokens
        return cost.base_ps + products_ps + cost.sample_ps * self.streams + attention_ps

    def beside_streams_ps(self, prefill_ps: int, pace_ps: int) -> int:
        """How long some prefill lasts, if the streams get a token at this pace meanwhile."""
        cost = self.cost
        streams_ps = (cost.token_ps + cost.sample_ps) * self.streams
        streams_ps += cost.context_ps * self.context_tokens
        left_ps = max(pace_ps - streams_ps, pace_ps * LEAST_PREFILL_PERCENT // 100)
        return prefill_ps * pace_ps // left_ps

    def until_room_ps(self, slots: int, blocks: int) -> int:
        """Until enough requests have ended for so many more slots and blocks."""
        lacking_slots = self.running + slots - self.max_num_seqs
        lacking_blocks = blocks - self.free_blocks
        if lacking_slots <= 0 and lacking_blocks <= 0:
            return 0
        turnover_ps = self.typical_output * self.step_ps()
        by_slots_ps = turnover_ps * lacking_slots // self.max_num_seqs
        return max(by_slots_ps, turnover_ps * lacking_blocks // self.kv_blocks)

    def take(self, request: "Request", cached_tokens: int, blocks: int) -> None:
        owed_tokens = request.known_tokens - cached_tokens
        queue = Queue(
            rank=request.rank,
            requests=request.choices,
            known_tokens=request.known_tokens * request.choices,
            owed_tokens=owed_tokens,
            pairs=pairs(cached_tokens, owed_tokens),
            waiting=request.choices,
            blocks=blocks,
        )
        # One for each rank, or a long snapshot would take quadratic time.
        same = next((each for each in self.queues if each.rank == queue.rank), None)
        if same is None:
            self.queues.append(queue)
            return
        same.requests += queue.requests
        same.known_tokens += queue.known_tokens
        same.owed_tokens += queue.owed_tokens
        same.pairs += queue.pairs
        same.waiting += queue.waiting
        same.blocks += queue.blocks

    def release(self, request: "Request", blocks: int) -> None:
        """The request leaves. What it held, or would have taken, is there for the others."""
        self.free_blocks += blocks
        self.running -= 1
        if request.state == State.RUNNING and request.output_tokens and self.streams:
            self.streams -= 1
            self.context_tokens = max(0, self.context_tokens - request.known_tokens)


class Candidate(NamedTuple):
    node: Node
    cached_tokens: int
    blocks: int
    draw: int


class Targets(NamedTuple):
    ttft_ps: int
    tpot_ps: int
    loosest_ttft_ps: int  # of all classes
    tightest_tpot_ps: int


class Request(NamedTuple):
    rank: int
    prompt_tokens: int
    output_tokens: int
    expected_tokens: int
    choices: int
    state: int
    source: int
    copy_ns: int
    twin: int
    twin_tokens: int
    targets: Targets
    candidates: list[Candidate]

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


def read(snapshot: FleetSnapshot, settings: PolicySettings) -> list[Request]:
    nodes = _nodes(snapshot)
    queues = snapshot.queues
    for row, *queue in _rows(queues.node, _ranks(queues.priority, settings), *queues[2:]):
        nodes[row].queues.append(Queue(*queue))

    classes, _ = by_priority(settings.classes)
    loosest_ps = max(each.ttft_ns for each in classes) * PS_PER_NS
    tightest_ps = min(each.tpot_ns for each in classes) * PS_PER_NS
    targets = [
        Targets(each.ttft_ns * PS_PER_NS, each.tpot_ns * PS_PER_NS, loosest_ps, tightest_ps)
        for each in classes
    ]
    given = snapshot.requests
    indexes = class_indexes(given.priority, settings.classes).tolist()
    rows = _rows(_ranks(given.priority, settings), *given[1:])
    requests = [
        Request._make((*row, targets[index], [])) for row, index in zip(rows, indexes, strict=True)
    ]
    for request, node, cached_tokens, blocks, draw in _rows(*snapshot.candidates):
        requests[request].candidates.append(Candidate(nodes[node], cached_tokens, blocks, draw))
    return requests


def _nodes(snapshot: FleetSnapshot) -> list[Node]:
    """One that has not measured its steps is taken to be like those that have."""
    loads = _rows(*snapshot.nodes[: -len(COST_TERMS)])
    terms = list(_rows(*snapshot.nodes[-len(COST_TERMS) :]))
    measured = list(filter(any, terms))
    usual = _cost(median_low(measured)) if measured else UNMEASURED
    return [
        Node(row, *load, _cost(own) if any(own) else usual, snapshot.typical_output)  # type: ignore[arg-type, call-arg]
        for row, (load, own) in enumerate(zip(loads, terms, strict=True))
    ]


@lru_cache(maxsize=4096)
def _cost(terms: tuple[int, ...]) -> StepCost:
    return StepCost(**dict(zip(COST_TERMS, terms, strict=True)))


def _ranks(priorities: Column, settings: PolicySettings) -> Column:
    if settings.scheduling_policy == "fcfs":
        return priorities * 0
    return class_indexes(priorities, settings.classes)


def _rows(*table: Column) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in table), strict=True)
