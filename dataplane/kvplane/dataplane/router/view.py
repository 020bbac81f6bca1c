"""What one router knows of the fleet, and the snapshots that it makes of that. No I/O, no clock.

A node's last load is always a little old. So a request that this router has sent counts on top of
it, until a load comes that must include it, and counts once for each router of the node, since the
others knew the same and may have chosen alike.

A snapshot costs the same in a fleet of any size: a request's candidates are a few nodes that cache
its prefix, and a sample of the others.
"""

from collections import deque
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from random import Random
from typing import NamedTuple

from msgspec.structs import astuple

from kvplane.contract.cost import StepCost, pairs
from kvplane.contract.fleet import (
    COST_TERMS,
    DRAWS,
    HEADROOM_TOKENS,
    NO_ROW,
    Arrivals,
    Candidates,
    FleetSnapshot,
    Nodes,
    Queues,
    Role,
    State,
)
from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.settings import Limits
from kvplane.contract.snapshot import columns
from kvplane.dataplane.protocol.cache_events import CacheEvent
from kvplane.dataplane.protocol.load import Load, Owed
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.prefix_hashes import landmark_hashes
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.prefix_index import Landmarks, PrefixIndex

HOLDERS = 4
SAMPLE = 8

# Estimates for a fast network.
COPY_NS = 1_000_000
COPY_TOKEN_NS = 10_000

_FIRST_TYPICAL_OUTPUT = 256
_TYPICAL_OF = 256  # requests
_USUAL_BUDGET = 2048

_cost_terms = attrgetter(*COST_TERMS)


class Ask(NamedTuple):
    """A request to place. `FleetView.ask` makes one."""

    ids: Sequence[str]  # of its choices
    priority: int
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    landmarks: Landmarks
    barred: Set[str]
    source: str | None
    state: State

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class Question(NamedTuple):
    snapshot: FleetSnapshot
    keys: list[str]  # of the snapshot's nodes


@dataclass(eq=False, slots=True)
class _Node:
    key: str
    name: str
    role: Role
    load: Load
    is_open: bool = False
    routers: int = 1
    sent: set["_Sent"] = field(default_factory=set)
    unseen: dict["_Sent", None] = field(default_factory=dict)  # not yet in `load`
    # Prompts that it has computed, with their lengths, if it cannot list its cache.
    remembered: deque[tuple[Collection[int], int]] = field(default_factory=deque)
    remembered_tokens: int = 0


@dataclass(eq=False, slots=True)
class _Sent:
    node: _Node
    ids: set[str]  # of the choices that have not ended
    owed: Owed
    promised: Collection[int]
    accepted_at: int | None = None  # the serial of the node's load then


class FleetView:
    """A node's `key` is its caller's name for it, such as its run."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = Random(seed)
        self._nodes: dict[str, _Node] = {}
        self._open: dict[Role, list[_Node]] = {role: [] for role in Role}
        self._crowded: dict[str, None] = {}
        self._block_sizes: set[int] = set()
        self._index = PrefixIndex[_Node]()
        self._sent: dict[str, _Sent] = {}  # by request id
        self._typical_output: float = _FIRST_TYPICAL_OUTPUT
        self._ends = 0

    # Nodes

    def add(self, key: str, ready: Ready, role: Role = Role.BOTH) -> None:
        """It is taken to be idle until it reports."""
        load = Load(
            serial=0,
            limits=Limits(ready.kv_blocks, ready.max_num_seqs, _USUAL_BUDGET, waiting_window=1),
            footprint=Footprint(ready.block_size, state_blocks=ready.state_blocks),
            prefix_caching=True,
            cost=StepCost(),
            free_blocks=ready.kv_blocks,
        )
        self._nodes[key] = _Node(key=key, name=ready.node_name, role=role, load=load)
        self._block_sizes.add(ready.block_size)
        self.set_open(key, True)

    def set_open(self, key: str, is_open: bool) -> None:
        """One that is not open drains: it gets no requests, and its own may move."""
        node = self._nodes[key]
        if is_open and not node.is_open:
            self._open[node.role].append(node)
        elif node.is_open and not is_open:
            self._open[node.role].remove(node)
        node.is_open = is_open

    def remove(self, key: str) -> None:
        self.set_open(key, False)
        node = self._nodes.pop(key)
        for request_id in [each for sent in node.sent for each in sent.ids]:
            self.note_gone(request_id)
        for hashes, _ in node.remembered:
            self._index.withdraw(node, hashes)
        self._index.clear(node)
        self._crowded.pop(key, None)

    def note_load(self, key: str, load: Load, routers: int = 1) -> None:
        node = self._nodes[key]
        node.load = load
        node.routers = routers
        for sent in list(node.unseen):
            if sent.accepted_at is not None and sent.accepted_at < load.serial:
                del node.unseen[sent]
        if _is_crowded(load):
            self._crowded[key] = None
        else:
            self._crowded.pop(key, None)

    def note_cache(self, key: str, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._index.note(self._nodes[key], event)

    @property
    def crowded(self) -> list[str]:
        """The nodes that lack blocks or slots. It is worth asking whether their requests move."""
        return list(self._crowded)

    # Requests

    def ask(
        self,
        choices: Sequence[Submission],
        *,
        barred: Set[str] = frozenset(),
        source: str | None = None,
        state: State = State.UNPLACED,
    ) -> Ask:
        """The choices of a response, with their class settled. The first one's prefix counts."""
        first = choices[0]
        landmarks: Landmarks = {}
        brings_kv = state is State.RUNNING and first.output
        if not brings_kv and (first.sampling.prompt_logprobs is None or first.output):
            known = first.prompt + first.output
            landmarks = landmark_hashes(first.scope, known, self._block_sizes, first.images)
        return Ask(
            ids=[choice.id for choice in choices],
            priority=first.priority,
            prompt_tokens=first.prompt_tokens,
            output_tokens=first.output_tokens,
            max_tokens=first.max_tokens,
            landmarks=landmarks,
            barred=barred,
            source=source,
            state=state,
        )

    def note_sent(self, key: str, ask: Ask, cached_tokens: int) -> None:
        """The request is on its way to this node, from the router or from another node."""
        for request_id in ask.ids:
            self.note_gone(request_id)
        node = self._nodes[key]
        owed_tokens = ask.known_tokens - cached_tokens
        owed = Owed(
            priority=ask.priority,
            requests=len(ask.ids),
            known_tokens=len(ask.ids) * ask.known_tokens,
            owed_tokens=owed_tokens,
            pairs=pairs(cached_tokens, owed_tokens),
            waiting=len(ask.ids),
            blocks=_blocks(ask, node.load),
        )
        promised = list(ask.landmarks.values()) if node.load.prefix_caching else []
        sent = _Sent(node=node, ids=set(ask.ids), owed=owed, promised=promised)
        self._index.promise(node, promised)
        self._sent |= dict.fromkeys(ask.ids, sent)
        node.sent.add(sent)
        node.unseen[sent] = None

    def note_accepted(self, request_id: str) -> None:
        """Call this after `note_load`. The engine's next load knows the request's cache hit."""
        if (sent := self._sent.get(request_id)) and sent.accepted_at is None:
            sent.accepted_at = sent.node.load.serial

    def note_token(self, request_id: str) -> None:
        """Its first on this node. From here on the node's own reports tell of it."""
        sent = self._sent.get(request_id)
        if sent is None:
            return
        node = sent.node
        if FULL_ATTENTION not in node.load.footprint.windows:
            tokens = max(sent.owed.owed_tokens, node.load.footprint.block_size)
            self._remember(node, sent.promised, tokens)
            sent.promised = ()
        for each in list(sent.ids):
            self.note_gone(each)

    def note_gone(self, request_id: str) -> None:
        """It has left its node, for whatever reason."""
        if sent := self._sent.pop(request_id, None):
            sent.ids.remove(request_id)
            if not sent.ids:
                self._index.withdraw(sent.node, sent.promised)
                sent.node.unseen.pop(sent, None)
                sent.node.sent.remove(sent)

    def note_completed(self, output_tokens: int) -> None:
        self._ends += 1
        weight = 1 / min(self._ends + 1, _TYPICAL_OF)
        self._typical_output += weight * (output_tokens - self._typical_output)

    def _remember(self, node: _Node, hashes: Collection[int], tokens: int) -> None:
        """Only full attention's blocks are listed. Without any, the newest prompts are a guess."""
        node.remembered.append((hashes, tokens))
        node.remembered_tokens += tokens
        while node.remembered_tokens > node.load.limits.kv_blocks * node.load.footprint.block_size:
            hashes, tokens = node.remembered.popleft()
            self._index.withdraw(node, hashes)
            node.remembered_tokens -= tokens

    # Snapshots

    def question(self, asks: Sequence[Ask]) -> Question:
        typical_output = max(1, round(self._typical_output))
        rows: dict[_Node, int] = {}
        requests = []
        candidates = []
        asked_by: dict[int, int] = {}  # by a landmark's hash, the last request that has it
        for at, ask in enumerate(asks):
            nodes = self._candidates(ask)
            hits = self._index.hits(ask.landmarks, nodes)
            for node in nodes:
                row = rows.setdefault(node, len(rows))
                draw = self._random.randrange(DRAWS)
                candidates.append((at, row, hits.get(node, 0), _blocks(ask, node.load), draw))
            twin_tokens, twin = max(
                ((n, asked_by[each]) for n, each in ask.landmarks.items() if each in asked_by),
                default=(0, NO_ROW),
            )
            asked_by |= dict.fromkeys(ask.landmarks.values(), at)
            request = (
                ask.priority,
                ask.prompt_tokens,
                ask.output_tokens,
                max(1, min(typical_output, ask.max_tokens - ask.output_tokens)),
                len(ask.ids),
                ask.state,
                NO_ROW if ask.source is None else rows[self._nodes[ask.source]],
                COPY_NS + COPY_TOKEN_NS * ask.known_tokens,
                twin,
                twin_tokens,
            )
            requests.append(request)
        queues = [(row, *queue) for node, row in rows.items() for queue in _queues(node)]
        snapshot = FleetSnapshot(
            node_names=[node.name for node in rows],
            typical_output=typical_output,
            requests=Arrivals(*columns(requests, len(Arrivals._fields))),
            nodes=Nodes(*columns(list(map(_row, rows)), len(Nodes._fields))),
            queues=Queues(*columns(queues, len(Queues._fields))),
            candidates=Candidates(*columns(candidates, len(Candidates._fields))),
        )
        return Question(snapshot, keys=[node.key for node in rows])

    def _candidates(self, ask: Ask) -> list[_Node]:
        """There is one whenever any node could serve the request."""

        def usable(node: _Node) -> bool:
            return node.is_open and node.key not in ask.barred and node.key != ask.source

        right_role = Role.DECODE if ask.output_tokens else Role.PREFILL
        wrong_role = Role.PREFILL if ask.output_tokens else Role.DECODE
        sample: list[_Node] = []
        for role in (right_role, Role.BOTH, wrong_role):
            if role is not wrong_role or not sample:
                nodes = self._open[role]
                drawn = self._random.sample(nodes, min(len(nodes), SAMPLE + len(ask.barred)))
                sample += islice(filter(usable, drawn), SAMPLE)
        holders = self._index.best_holders(ask.landmarks, HOLDERS, usable)
        source = [] if ask.source is None else [self._nodes[ask.source]]
        return list(dict.fromkeys(source + holders + sample))


def _blocks(ask: Ask, load: Load) -> int:
    """The choices share their prompt."""
    blocks = load.footprint.blocks(ask.known_tokens, load.limits.max_num_batched_tokens)
    return blocks + (len(ask.ids) - 1) * load.footprint.held(1)


def _is_crowded(load: Load) -> bool:
    growth = load.streams * HEADROOM_TOKENS // load.footprint.block_size
    blocks = growth + sum(queue.blocks for queue in load.queues)
    slots = load.running + sum(queue.waiting for queue in load.queues)
    return blocks > load.free_blocks or slots > load.limits.max_num_seqs


def _queues(node: _Node) -> Iterable[tuple[int, ...]]:
    yield from map(astuple, node.load.queues)
    unseen: dict[int, list[int]] = {}
    for sent in node.unseen:
        priority, *amounts = astuple(sent.owed)
        so_far = unseen.get(priority, [0] * len(amounts))
        unseen[priority] = [a + b * node.routers for a, b in zip(so_far, amounts, strict=True)]
    yield from ((priority, *amounts) for priority, amounts in unseen.items())


def _row(node: _Node) -> tuple[int, ...]:
    """In the order of `Nodes`."""
    load = node.load
    return (
        node.role,
        not node.is_open,
        load.limits.kv_blocks,
        load.free_blocks,
        load.limits.max_num_seqs,
        load.limits.max_num_batched_tokens,
        load.footprint.block_size,
        load.running,
        load.streams,
        load.context_tokens,
        *_cost_terms(load.cost),
    )
