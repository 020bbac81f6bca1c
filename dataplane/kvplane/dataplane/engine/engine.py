"""The engine: it applies the scheduler's plans, and runs the model.

A step is *prepared* when it gets its blocks, and *launched* when its forward pass is queued on the
device. It *starts* once the step before has landed: then its draws are queued, and its verdicts
begin to hold. It *lands* when its tokens reach the host. loop.py calls these in order.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from kvplane.contract.cost import DENSE, PS_PER_NS
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.images import Encoding
from kvplane.dataplane.engine.landing import Lander
from kvplane.dataplane.engine.launching import Launcher
from kvplane.dataplane.engine.pipeline import AskedAhead, Bridging, Leased, NeedsPlan, Pipeline
from kvplane.dataplane.engine.records.journal import Decision, Journal, StepTimes, Turn
from kvplane.dataplane.engine.requests.live import LiveRequests, StopWatcher
from kvplane.dataplane.engine.requests.load import load_of
from kvplane.dataplane.engine.requests.request import Phase
from kvplane.dataplane.engine.snapshots import Snapshots
from kvplane.dataplane.engine.speculation import Speculation
from kvplane.dataplane.engine.step import Applied, Step
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.runner.interface import Drafter, Runner
from kvplane.dataplane.scheduler_client.decider import Decider

_UNBOUNDED = QueueBounds()


class Engine:
    def __init__(
        self,
        runner: Runner,
        ledger: Ledger,
        limits: Limits,
        decider: Decider,
        *,
        max_model_len: int,
        bounds: QueueBounds = _UNBOUNDED,
        expert_permille: int = DENSE,
        drafter: Drafter | None = None,
        stop_watcher: StopWatcher | None = None,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self.journal = Journal()
        self.meter = CostMeter(expert_permille, drafts=drafter is not None)
        assert not (drafter and ledger.footprint.state_blocks), "a state cannot go back"
        self.requests = LiveRequests(
            ledger=ledger,
            limits=replace(limits, num_speculative_tokens=drafter.most_tokens if drafter else 0),
            max_model_len=max_model_len,
            bounds=bounds,
            decider=decider,
            meter=self.meter,
            journal=self.journal,
            drafter=drafter,
            stop_watcher=stop_watcher,
            clock=clock,
        )
        encoding = Encoding(self.requests.table, limits.encoder_cache)
        self.snapshots = Snapshots(self.requests, encoding, clock)
        self._launcher = Launcher(self.requests, encoding, self.journal)
        self._lander = Lander(self.requests, encoding)
        self._pipeline = Pipeline(
            requests=self.requests,
            snapshots=self.snapshots,
            launcher=self._launcher,
            decider=decider,
            meter=self.meter,
            clock=clock,
        )
        self._runner = runner
        self._speculation = Speculation(self.requests, drafter) if drafter else None
        self._clock = clock
        self._launched: Step | None = None  # and not yet started
        self._landed_ns = 0
        self._overrun_ns = 0  # how long after its due time the last step landed
        self._held_back = False  # whether the next step was to overlap the last one, and could not

    @property
    def next_step(self) -> int:
        """The number of the next step to be prepared."""
        return self._pipeline.next_number

    @property
    def leased_steps(self) -> int:
        """How many more steps can be prepared without a new plan."""
        state = self._pipeline.catch_up()
        return state.steps_left if isinstance(state, Leased) else 0

    @property
    def next_step_is_settled(self) -> bool:
        """If so, an arrival could not join it."""
        return bool(self._launched) or isinstance(self._pipeline.catch_up(), AskedAhead | Bridging)

    def load(self, serial: int) -> Load:
        return load_of(self.requests, serial, self.meter.settled_cost)

    def skip_to(self, number: int) -> None:
        """Number the next step so. The prefill interval goes by that number."""
        assert isinstance(self._pipeline.catch_up(), NeedsPlan)
        self._pipeline.next_number = number

    def end_lease(self) -> None:
        """Have the next step follow a new plan."""
        self._pipeline.end_lease()

    def await_plan(self, until_ns: int | None = None) -> bool:
        """Wait for the plan that was asked ahead. False if the next step still lacks it."""
        return bool(self._launched) or self._pipeline.await_plan(until_ns)

    def start(self) -> Step | None:
        """Start the next step, after launching it if need be. None if there is nothing to run."""
        step = self._launched or self._launch()
        if step is None:
            return None
        if step.overlapped:
            step.began_ns = step.started_ns = step.computing_ns = self._landed_ns
            # An ended request's grammar allows nothing more. Its draw is thrown away.
            step.batch.states = {
                row: state
                for row, state in step.batch.states.items()
                if step.requests[row].phase is not Phase.ENDED
            }
        step.expected_ns = self.meter.cost.step_ns(step.batch.work)
        if step.asked:  # the drafter is done
            step.expected_ns -= self.meter.cost.drafter_ps(step.batch.work) // PS_PER_NS
        self._runner.sample(step.batch)
        step.turn = self.take_turn()
        self._launcher.note_start(step)
        return step

    def take_turn(self) -> Turn:
        """What has happened since the last step started, with the decision for the next one."""
        turn = self.journal.take_turn()
        turn.waiting = len(self.requests.waiting)
        turn.running = len(self.requests.unended) - turn.waiting
        if self._launched and self._launched.applied:
            turn.decision = self._decision(self._launched, self._launched.applied)
        self._launched = None
        return turn

    def project(self, running: Step) -> None:
        """Bring the state to where the running step is expected to leave it."""
        self._launcher.project(running)

    def build_bridge(self, running: Step, length: int) -> None:
        """Prepare up to `length` more steps of the running step's lease, and end it there."""
        self._pipeline.build_bridge(running, length)

    def ask_ahead(self, running: Step) -> None:
        """Ask for the plan that follows the bridge, as if no request met a stop token."""
        self._pipeline.ask_ahead(running)

    def overlap(self, running: Step, until_ns: int) -> None:
        """Launch the next step behind the running one, if its plan comes by then and allows it."""
        if self._launched:
            return
        self._pipeline.await_plan(until_ns)
        self._held_back = not self._pipeline.can_overlap(running)
        if self._held_back:
            return
        began_ns = self._clock()
        step = self._launch()
        assert step is not None
        step.overlapped = True
        step.launch_ns = self._clock() - began_ns

    def land(self, step: Step) -> None:
        """Wait for a step's tokens, and end the requests that they end."""
        output = self._runner.collect()
        step.landed_ns = self._landed_ns = self._clock()
        self._measure(step)
        step.turn.step = StepTimes(
            number=step.number,
            started_ns=step.started_ns,
            duration_ns=step.landed_ns - step.started_ns,
            swap_ns=step.computing_ns - step.started_ns - step.draft_ns,
            bridge=step.bridge,
            overlapped=step.overlapped,
            draft_ns=step.draft_ns,
            encode_ns=output.encode_ns,
        )
        unended = len(self.requests.unended)
        self._lander.accept(step, output)
        if self._speculation and step.asked:
            self._speculation.settle(step)
        step.turn.running -= unended - len(self.requests.unended)
        # On a bridge the cache stays as it is, since a plan has been asked for on it.
        if self._launched and not self._launched.on_bridge:
            self.requests.ledger.commit()

    def _launch(self) -> Step | None:
        began_ns = self._clock()
        step = self._launched = self._pipeline.take_step()
        if step is None:
            return None
        step.began_ns = began_ns
        step.started_ns = step.computing_ns = self._clock()
        self._copy_blocks(step)
        self._draft(step)
        self._held_back = False
        self._runner.forward(step.batch)
        if not step.on_bridge:  # Only now, since it may change block tables that the batch reads.
            self._launcher.reserve(step)
        return step

    def _copy_blocks(self, step: Step) -> None:
        moves = step.moves
        if moves.outgoing or moves.incoming:
            self._runner.swap(moves.outgoing, moves.incoming)
            step.computing_ns = self._clock()
            blocks = len(moves.outgoing) + len(moves.incoming)
            tokens = self.requests.ledger.footprint.tokens_worth(blocks)
            self.meter.note_swap(tokens, step.computing_ns - step.started_ns)
        if moves.within:
            self._runner.duplicate(moves.within)

    def _draft(self, step: Step) -> None:
        if self._speculation and step.grants.allowance:
            self._speculation.draft(step)
            step.draft_ns = self._clock() - step.computing_ns
            step.computing_ns += step.draft_ns
            step.stalled_ns = step.started_ns - self._landed_ns if self._held_back else 0

    def _measure(self, step: Step) -> None:
        # If the host was late for the step before, this one had a head start that nobody saw.
        head_start = step.overlapped and self._overrun_ns > step.expected_ns // 8
        self._overrun_ns = step.landed_ns - step.due_ns
        if not (head_start and step.landed_ns < step.due_ns):
            # A deadline counts the wait for the plan too. A stall includes it.
            waited_ns = 0 if step.stalled_ns else step.started_ns - step.began_ns
            duration_ns = waited_ns + step.landed_ns - step.computing_ns
            self.meter.note_step(step.batch.work, duration_ns, step.drafting)

    def _decision(self, step: Step, applied: Applied) -> Decision:
        pending = applied.pending
        came_ns = applied.answer.came_ns or pending.returned_ns
        needed_ns = self._landed_ns if pending.ahead else pending.asked_ns
        return Decision(
            snapshot=pending.snapshot,
            plan=applied.answer.plan,
            fallback=applied.answer.fallback,
            waited_ns=max(0, came_ns - needed_ns),
            at_ns=step.began_ns if pending.ahead else pending.asked_ns,
            latency_ns=came_ns - pending.asked_ns,
            asked_ahead=pending.ahead,
            asked_ns=pending.asked_ns,
        )
