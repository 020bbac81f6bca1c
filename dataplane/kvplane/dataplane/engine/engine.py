"""The engine: it reports its state, applies the plan that it gets, and runs the model.

It makes no scheduling decision of its own.
"""

import time
from collections import deque
from collections.abc import Callable
from itertools import compress, count
from operator import contains

from kvplane.contract.footprint import Column
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.bridge import Lateness, Reserved
from kvplane.dataplane.engine.grants import Grants, Yielding
from kvplane.dataplane.engine.records.journal import Step
from kvplane.dataplane.engine.requests.live import Roster, StopWatcher
from kvplane.dataplane.engine.requests.request import BAD_GRAMMAR, Request
from kvplane.dataplane.engine.requests.table import ANY_TOKEN, Parts
from kvplane.dataplane.engine.step import Flight, Planned
from kvplane.dataplane.kv.ledger import Ledger, Moves
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.runner.interface import NO_TOKEN, Runner
from kvplane.dataplane.scheduler_client.decider import Decider

_UNBOUNDED = QueueBounds()
_FURTHEST_AHEAD_NS = 100_000_000
_STEPS_WARY_OF_LEASES = 32


class Engine(Roster):
    def __init__(
        self,
        executor: Runner,
        ledger: Ledger,
        limits: Limits,
        decider: Decider,
        *,
        max_model_len: int,
        bounds: QueueBounds = _UNBOUNDED,
        stop_watcher: StopWatcher | None = None,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        super().__init__(ledger, limits, decider, max_model_len, bounds, stop_watcher, clock)
        self._executor = executor
        self._leased: Grants | None = None  # the last step's grants, while they hold
        self._lease_left = 0
        self._bridge: deque[Reserved] = deque()
        self._lateness = Lateness()
        self.planned: Planned | None = None  # the plan that was asked ahead
        self._looked_ahead = self._ended_in_flight = False
        self._landed_ns, self._last_stop = 0, -_STEPS_WARY_OF_LEASES

    def await_plan(self) -> bool:
        """Wait for what `ask_ahead` asked for. Return whether the next step is ready to launch."""
        if self._bridge:
            if self._bridge[0].batch.starts:
                return True
            self.next_step, self.planned = self._bridge[0].number, None
            self._bridge.clear()
        if self.planned and not self.planned.survives():
            self.planned = None
        return self._looked_ahead and bool(self.planned or self._leased)

    def step(self) -> None:
        """Run one step, if any request is live. The journal has what happened."""
        if flight := self.launch():
            self.land(flight)

    def launch(self) -> Flight | None:
        """Start a step, and count its tokens as computed. `land` must follow."""
        if not self.await_plan():
            self._expire()
        elif self._bridge:
            return self._launch_reserved(self._bridge.popleft())
        self._looked_ahead = False
        if not self.live:
            return None
        began = self._clock()
        grants, moves = self._go_on(self._leased) if self._leased else self._apply(began)
        self._lease_left -= 1
        if not self._lease_left:
            self._leased = None
        batch, yielding = grants.batch()
        started = computing = self._clock()
        if moved := len(moves.outgoing) + len(moves.incoming):
            self._executor.swap(moves.outgoing, moves.incoming)
            computing = self._clock()
            self.meter.note_swap(moved * self.ledger.footprint.block_size, computing - started)
        if moves.within:
            self._executor.duplicate(moves.within)
        self._executor.forward(batch)
        self._executor.sample(batch)
        self._batch = batch
        self._ended_in_flight = False
        self.ledger.advance(grants.by_account)
        yielding, finishing = self._count(grants, yielding)
        times = began, started, computing, computing + self.meter.cost.step_ns(batch.work)
        return Flight(self.next_step - 1, yielding, finishing, batch.work, *times, self._lease_left)

    def ask_ahead(
        self, flight: Flight, take_arrivals: Callable[[], None], bridge: int | None = None
    ) -> None:
        """While a step runs, ask for the next plan, as if no request met a stop token.

        `bridge` leased steps come before that plan, by default as many as it is likely to need.
        Whoever arrives after this waits for them and one more, so a long step is left alone.
        """
        step_ns = flight.due_ns - flight.computing_ns
        if flight.on_bridge or not 0 < step_ns <= _FURTHEST_AHEAD_NS:
            return
        self._looked_ahead, slots = True, flight.yielding.slots
        first_token_ns = self._board.cells.first_token_ns
        first_token_ns[slots[first_token_ns[slots] == 0]] = flight.due_ns
        for request in flight.finishing:
            self._retire(request)
        with self.journal.next_turn():
            take_arrivals()
            self._expire()
        # A stop token ends a lease, and the engine then stands still for a plan.
        if self.next_step - self._last_stop < _STEPS_WARY_OF_LEASES:
            self._leased = None
        if any(self.ledger.footprint.windows):
            bridge = 0
        elif bridge is None:
            bridge = min(self._lateness.bridge(step_ns), _FURTHEST_AHEAD_NS // step_ns - 1)
        if self._leased and flight.lease_left > bridge:
            return
        self._leased = None
        self._reserve(slots, min(bridge, flight.lease_left))
        flight.bridge = len(self._bridge)
        if self.live:
            self.planned = self._ask(for_ns=flight.due_ns + flight.bridge * step_ns)

    def land(self, flight: Flight) -> None:
        """Wait for a step's tokens, and end the requests that they end."""
        output, batch = self._executor.collect(), self._batch
        drawn = iter(output.tokens)
        sampled = (row for row, how in enumerate(batch.sampling) if how)
        tokens = [next(drawn) if output.counts[row] else NO_TOKEN for row in sampled]
        owners = [row for row, count in enumerate(output.counts) if count]
        for index, logprobs in output.logprobs.items():
            batch.states[owners[index]].logprobs = logprobs
        for row, scores in output.prompt_logprobs.items():
            if (so_far := batch.states[row].prompt_logprobs) is not None:
                so_far += scores
        self._landed_ns = now = self._clock()
        if self.planned and self.planned.wanted_ns is None:
            self.planned.wanted_ns = now
        turn, started = self.journal.turn, flight.started_ns
        # A deadline counts the wait for the plan too.
        self.meter.note_step(flight.work, now - flight.computing_ns + started - flight.began_ns)
        swap_ns = flight.computing_ns - started
        turn.step = Step(flight.number, started, now - started, swap_ns, flight.bridge)
        slots, parts = flight.yielding
        self._board.last_token[slots] = tokens
        if NO_TOKEN in tokens or self._ended_in_flight:
            parts, tokens = self._without_failed(parts, tokens)
        turn.yielded, turn.yielded_ids, turn.tokens = parts.requests, parts.ids, tokens
        for known, token in zip(parts.tokens, tokens, strict=True):
            known.append(token)
        for row in compress(count(), map(contains, parts.notable, tokens)):
            self._judge(parts.requests[row], tokens[row], now)

    def _outdate_plans(self, vacated_slot: int | None) -> None:
        self._leased = None
        if vacated_slot is None:
            self.planned = None
        elif self.planned:
            self.planned.ended.append(vacated_slot)

    def _end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        self._ended_in_flight = True
        for step in self._bridge:
            step.drop(request)
        super()._end(request, outcome, detail)

    def _ask(self, for_ns: int = 0) -> Planned:
        snapshot, slots = self.snapshot(for_ns)
        asked = self._clock() if for_ns else snapshot.now_ns
        pending = self._decider.ask(snapshot)
        return Planned(snapshot, slots, pending, asked, self._clock(), ahead=bool(for_ns))

    def _apply(self, now: int) -> tuple[Grants, Moves]:
        """Apply the plan that was made ahead, if it still fits, or else a new one."""
        planned, self.planned = self.planned or self._ask(), None
        plan, slots, decodes = planned.remainder()
        decision = planned.decision(now, self._landed_ns)
        if planned.wanted_ns is not None:
            self._lateness.note(decision.asked_ns + decision.latency_ns - planned.wanted_ns)
        self.journal.note_decision(decision, plan.rows, slots, self.live)
        self.journal.note_hidden(decision, self.waiting.take_newly_hidden())

        granted = plan.rows.tokens.nonzero()[0]
        grants = Grants(self._board, slots[granted], plan.rows.tokens[granted], decodes[granted])
        self._leased, self._lease_left = None if planned.ended else grants, plan.lease
        return grants, self._seat(grants, plan, slots, decision.at_ns)

    def _go_on(self, grants: Grants) -> tuple[Grants, Moves]:
        if grants.prefills:
            self._leased = grants = Grants.to_decode(self._board, grants.slots)
        return grants, self._grow(grants)

    def _count(self, grants: Grants, yielding: Yielding) -> tuple[Yielding, list[Request]]:
        """Put a step on the board. Return its rows, and those whose token is their last."""
        cells, (slots, parts) = self._board.cells, yielding
        cells.computed[grants.slots] += grants.chunks
        cells.known[slots] += 1
        if self.policy.fair_shares:
            self._shares.charge(cells.tenant[grants.slots], grants.chunks)
        self.next_step += 1
        rows = (cells.known - cells.prompt == cells.max_tokens)[slots].nonzero()[0].tolist()
        if rows:
            parts = parts._replace(notable=parts.notable.copy())
            for row in rows:
                parts.notable[row] = ANY_TOKEN
        return Yielding(slots, parts), [parts.requests[row] for row in rows]

    def _reserve(self, slots: Column, steps: int) -> None:
        for _ in range(steps):
            # An arrival may have taken the slot of one that ended, but is not resident yet.
            slots = slots[self._board.visible[slots] & (self._board.cells.resident[slots] > 0)]
            if not len(slots):
                return
            self._grow(grants := Grants.to_decode(self._board, slots))
            batch, yielding = grants.batch()
            self.ledger.reserve(yielding.parts.accounts)
            yielding, finishing = self._count(grants, yielding)
            self._bridge.append(Reserved(self.next_step - 1, batch, yielding))
            for request in finishing:
                self._retire(request)

    def _launch_reserved(self, step: Reserved) -> Flight:
        batch, yielding = step.batch, step.yielding
        batch.token_ids = self._board.last_token[yielding.slots].tolist()
        started = self._clock()
        self._executor.forward(batch)
        self._executor.sample(batch)
        self._batch = batch
        self._ended_in_flight = False
        times = started, started, started, started + self.meter.cost.step_ns(batch.work)
        return Flight(step.number, yielding, [], batch.work, *times, on_bridge=True)

    def _without_failed(self, parts: Parts, tokens: list[int]) -> tuple[Parts, list[int]]:
        """Those that were aborted during the step get no token, nor those that it gave none."""
        for request, token in zip(parts.requests, tokens, strict=True):
            if token == NO_TOKEN:
                if request.outcome is None:
                    why = "The model's logits were not numbers. Try --dtype float32 or bfloat16."
                    self._end(request, Outcome.ERROR, why)
                self.ledger.distrust(request.account)
                self.planned = None
        kept = [request.outcome is None for request in parts.requests]
        return parts.only(kept), list(compress(tokens, kept))

    def _judge(self, request: Request, token: int, now: int) -> None:
        """Take a closer look at a request's newest token."""
        if request.first_token_ns is None:
            request.first_token_ns, request.account.reads_cache = now, True
            if request.number in self.live:
                self._board.cells.first_token_ns[request.slot] = now
                if not (request.steering or request.hits_stop_string):
                    self._board.look_only_for_stop_tokens(request)
        if request.steering:
            self.journal.note_logprobs(request.id, request.steering)
        if outcome := request.take(token):
            if outcome is Outcome.STOP:
                self._last_stop = self.next_step
            self._end(request, outcome, BAD_GRAMMAR if outcome is Outcome.REFUSED else "")
