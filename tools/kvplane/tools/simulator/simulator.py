"""Runs a trace through the real engine, ledger and policy, on a simulated clock.

A request is submitted before the first step that starts at or after its arrival. A step takes
what its work costs, its tokens appear at its end, and deciding takes no time.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.plan import Verdict
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.controlplane.plugins.deciding import decide
from kvplane.controlplane.plugins.installed import PolicyError
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.loop import Loop, Pace
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.scheduler_client.decider import Decider, InProcess
from kvplane.tools.simulator.attainment import Scoreboard, priority_of
from kvplane.tools.simulator.cost_file import DEFAULT_COST
from kvplane.tools.simulator.simulated_drafter import DEFAULT_ACCEPTANCE, SimulatedDrafter, mixed
from kvplane.tools.simulator.simulated_model import STOP_TOKENS, TimedModel, stand_in, stopping_at
from kvplane.tools.traces.trace import Row, Trace, common_max_tokens

COMPLETED = (Outcome.STOP, Outcome.LENGTH)

_STEPS_BETWEEN_LOOKS = 256  # for live requests that have missed their targets already
_MOST_FUTILE_STEPS = 1000  # that evict, with no token from any request meanwhile


@dataclass(frozen=True)
class SimulatedNode:
    policy: PolicySettings
    limits: Limits
    block_size: int
    max_model_len: int
    swap_blocks: int = 0
    prefix_caching: bool = True
    bounds: QueueBounds = field(default_factory=QueueBounds)
    cost: StepCost = DEFAULT_COST
    windows: tuple[int, ...] = (FULL_ATTENTION,)
    state_blocks: int = 0
    request_ns: int = 0  # from a request's arrival until the engine has it
    # These count if the limits allow drafts.
    drafter_keeps_kv: bool = False
    draft_acceptance: tuple[float, ...] = (DEFAULT_ACCEPTANCE,)
    draft_misses: float = 0.0


@dataclass
class Run:
    scoreboard: Scoreboard
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    first_failure: str = ""
    dropped: int = 0  # of those that failed, the ones that had been accepted
    steps: int = 0
    ended_ns: int = 0
    longest_stay_ns: int = 0  # from a request's arrival to its end
    prompt_tokens: int = 0  # of the requests that completed
    output_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    swaps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_tokens: int = 0
    moves: int = 0  # from node to node

    def note_end(self, row: Row, request: Request) -> None:
        assert request.outcome is not None
        assert request.ended_ns is not None
        self.outcomes[request.outcome] += 1
        self.ended_ns = max(self.ended_ns, request.ended_ns)
        self.longest_stay_ns = max(self.longest_stay_ns, request.ended_ns - row.arrival_ns)
        self.output_tokens += request.output_tokens
        self.recomputed_tokens += request.recomputed_tokens
        self.preemptions += request.preemptions
        self.swaps += request.swaps
        self.drafted_tokens += request.drafted_tokens
        self.accepted_tokens += request.accepted_tokens
        self.encoded_tokens += request.encoded_tokens
        if request.outcome in COMPLETED:
            assert request.first_token_ns is not None
            self.prompt_tokens += request.prompt_tokens
            self.cached_tokens += request.cached_tokens
            self.scoreboard.note_completed(row, request.first_token_ns, request.ended_ns)
        else:
            self.scoreboard.note_failed(row)
            self.dropped += bool(request.number)  # one that is turned away gets no number
            self.first_failure = self.first_failure or request.detail


class Stepper:
    """Runs the engine's loop for a caller that submits and aborts requests between its steps."""

    def __init__(self, engine: Engine) -> None:
        self._loop = Loop(engine, self, Pace(async_scheduling=False))
        self._turns: list[Turn] = []
        self._futile_steps = 0

    def step(self) -> list[Turn]:
        """What has happened since the last call. A step's own turn comes last."""
        self._turns = []
        self._loop.step()
        self._loop.publish_landed()
        return self._turns

    def take_commands(self, wait: bool) -> None:
        """The caller has given them."""

    def publish(self, turn: Turn) -> None:
        if turn:
            self._turns.append(turn)
            self._watch_for_livelock(turn)

    def _watch_for_livelock(self, turn: Turn) -> None:
        """Another package's order can cause one, and the run would never end."""
        if turn.yielded:
            self._futile_steps = 0
        elif turn.decision and Verdict.PREEMPTED in turn.decision.plan.rows.verdict:
            self._futile_steps += 1
            if self._futile_steps >= _MOST_FUTILE_STEPS:
                raise PolicyError(
                    f"Under the policy {turn.decision.plan.policy.scheduling_policy}, requests "
                    f"evict each other for {self._futile_steps:,} steps, and none gets a token. "
                    "Do not let a request's rank get worse as its KV grows."
                )


class Site(Protocol):
    """What serves a simulation's requests: one node, or a fleet."""

    moves: int  # of requests from node to node

    @property
    def now_ns(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    @property
    def steps(self) -> int: ...

    def __len__(self) -> int:
        """The live requests."""

    def idle_until(self, time_ns: int) -> None: ...

    def submit(self, submission: Submission, kv_tokens: int = 0) -> None:
        """It comes with the KV of so many tokens, from another node."""

    def abort(self, request_id: str) -> None: ...

    def step(self) -> list[Request]:
        """Go on a little, and give the requests that have ended since the last call."""

    def progress(self) -> Iterator[tuple[str, int | None, int]]:
        """For each live request: its id, the time of its first token, and a time that has come."""


NewSite = Callable[[SimulatedNode, Callable[[], TimedModel]], Site]


class OneNode:
    moves = 0

    def __init__(self, node: SimulatedNode, model: TimedModel) -> None:
        self.engine = new_engine(node, model)
        self._model = model
        self._stepper = Stepper(self.engine)

    def __len__(self) -> int:
        return len(self.engine.requests)

    @property
    def now_ns(self) -> int:
        return self._model.now_ns

    @property
    def waiting(self) -> int:
        return len(self.engine.requests.waiting)

    @property
    def steps(self) -> int:
        return self.engine.next_step - 1

    def idle_until(self, time_ns: int) -> None:
        self._model.now_ns = max(self._model.now_ns, time_ns)

    def submit(self, submission: Submission, kv_tokens: int = 0) -> None:
        if kv_tokens:
            self.engine.requests.ledger.parcels.pretend(submission, kv_tokens)
        self.engine.requests.submit(submission)

    def abort(self, request_id: str) -> None:
        self.engine.requests.abort(request_id)

    def turns(self) -> list[Turn]:
        return self._stepper.step()

    def step(self) -> list[Request]:
        return [request for turn in self.turns() for request in turn.ends]

    def progress(self) -> Iterator[tuple[str, int | None, int]]:
        return ((each.id, each.first_token_ns, self.now_ns) for each in self.engine.requests)


def one_node(node: SimulatedNode, new_model: Callable[[], TimedModel]) -> Site:
    return OneNode(node, new_model())


class Simulation:
    """A site on its own clock, which takes rows of a trace and says when they end."""

    def __init__(self, trace: Trace, node: SimulatedNode, new_site: NewSite = one_node) -> None:
        self.site = new_site(node, partial(TimedModel, node.cost, node.block_size, node.windows))
        self.live: dict[str, Row] = {}  # by request id
        self._node = node
        self._max_tokens = common_max_tokens(trace)

    def submit(self, row: Row) -> None:
        priority = priority_of(row, self._node.policy.classes)
        submission = _submission(row, priority, self._max_tokens, self._node.max_model_len)
        self.live[submission.id] = row
        self.site.submit(submission)

    def step(self) -> list[tuple[Row, Request]]:
        return [(self.live.pop(request.id), request) for request in self.site.step()]


def simulate(
    trace: Trace,
    node: SimulatedNode,
    *,
    new_site: NewSite = one_node,
    stop_when_lost: bool = False,
    on_ends: Callable[[int], object] | None = None,
) -> Run:
    """With `stop_when_lost`, give up as soon as the trace is sure not to be sustained."""
    simulation = Simulation(trace, node, new_site)
    site = simulation.site
    run = Run(Scoreboard(trace, node.policy.classes))
    coming = deque(trace)
    rounds = 0
    while (coming or site) and not (stop_when_lost and run.scoreboard.lost):
        if not site:
            site.idle_until(coming[0].arrival_ns + node.request_ns)
        while coming and coming[0].arrival_ns + node.request_ns <= site.now_ns:
            simulation.submit(coming.popleft())
        ends = simulation.step()
        for row, request in ends:
            run.note_end(row, request)
        if on_ends and ends:
            on_ends(len(ends))
        rounds += 1
        if stop_when_lost and rounds >= max(_STEPS_BETWEEN_LOOKS, len(site)):
            rounds = 0
            for request_id, first_token_ns, now_ns in site.progress():
                run.scoreboard.note_live(simulation.live[request_id], first_token_ns, now_ns)
    run.steps = site.steps
    run.moves = site.moves
    return run


def new_engine(node: SimulatedNode, model: TimedModel, decider: Decider | None = None) -> Engine:
    footprint = Footprint(node.block_size, node.windows, node.state_blocks)
    drafter = None
    if most_tokens := node.limits.num_speculative_tokens:
        guess = model.guess or mixed(node.draft_acceptance, node.draft_misses)
        drafter = SimulatedDrafter(model, most_tokens, node.drafter_keeps_kv, guess)
    return Engine(
        model,
        Ledger(footprint, node.limits.kv_blocks, node.prefix_caching, node.swap_blocks),
        node.limits,
        decider or InProcess(decide, node.policy),
        max_model_len=node.max_model_len,
        bounds=node.bounds,
        expert_permille=node.cost.expert_permille,
        drafter=drafter,
        clock=model.clock,
    )


def _submission(row: Row, priority: int, max_tokens: int, max_model_len: int) -> Submission:
    length = row.prompt_tokens + max(1, row.output_tokens)  # even a model that stops at once
    if length <= max_model_len:
        # A client asks for no more than there is room for, which follows from the prompt alone.
        max_tokens = min(max_tokens, max_model_len - row.prompt_tokens)
    return Submission(
        id=str(row.number),
        prompt=row.prompt().tobytes(),
        max_tokens=max_tokens,
        arrived_ns=row.arrival_ns,
        sampling=stopping_at(length),
        stop_token_ids=STOP_TOKENS,
        priority=priority,
        tenant=row.tenant,
        cache_scope="",  # the pieces have told the scopes apart already
        images=tuple(_spans(row)) if row.images else (),
    )


def _spans(row: Row) -> Iterator[ImageSpan]:
    start = row.prompt_tokens - sum(row.images)
    for length in row.images:
        yield stand_in(start, length, image=row.number << 32 | start)
        start += length
