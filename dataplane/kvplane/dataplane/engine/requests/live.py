"""The live requests: which there are, and where each is in its life.

Every request that is submitted ends exactly once. Only this class changes a request's phase, and
with it the request's queue, its row of the table and its account in the ledger.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvplane.contract.footprint import Column
from kvplane.contract.settings import Limits, PolicySettings, class_of
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.records.journal import Journal, Turn
from kvplane.dataplane.engine.requests.demand import Estimator, LivePrompts
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.ordered import Ordered
from kvplane.dataplane.engine.requests.overload import Overload
from kvplane.dataplane.engine.requests.queues import Queues, by_number
from kvplane.dataplane.engine.requests.request import ANY_TOKEN, Phase, Request
from kvplane.dataplane.engine.requests.shedding import Full, Unstarted
from kvplane.dataplane.engine.requests.table import RequestTable
from kvplane.dataplane.engine.step import Version
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.classes import in_class, with_class
from kvplane.dataplane.protocol.limits import QueueBounds, refusal, span_refusal
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.protocol.waiting import DISPLACED, PAST_DEADLINE, QUEUE_TIMED_OUT
from kvplane.dataplane.runner.interface import Drafter, Grammar, SamplerState
from kvplane.dataplane.scheduler_client.decider import Decider

StopWatcher = Callable[[Submission], Callable[[int], bool]]
"""Makes, for a request with stop strings, a function that is fed its tokens and spots one."""


class LiveRequests:
    def __init__(
        self,
        *,
        ledger: Ledger,
        limits: Limits,
        max_model_len: int,
        bounds: QueueBounds,
        decider: Decider,
        meter: CostMeter,
        journal: Journal,
        drafter: Drafter | None,
        stop_watcher: StopWatcher | None,
        clock: Callable[[], int],
    ) -> None:
        assert limits.kv_blocks == ledger.kv_blocks
        longest = ledger.footprint.blocks(max_model_len, limits.max_num_batched_tokens)
        assert longest <= limits.kv_blocks, "max_model_len must fit an empty pool"
        self.ledger = ledger
        self.limits = limits
        self.max_model_len = max_model_len
        self.bounds = bounds
        self.drafter = drafter
        self.unended: dict[str, Request] = {}  # by id: the live, and those that are finishing
        self.by_number: dict[int, Request] = {}  # the live
        self.table = RequestTable()
        self.shares = Shares()
        self.waiting = Queues(limits.waiting_window)
        self.unstarted = Unstarted(bounds)
        self.version = Version()
        self._decider = decider
        self._journal = journal
        self._stop_watcher = stop_watcher
        self._clock = clock
        self._overload = Overload(self.table, Estimator(meter, limits, ledger.footprint))
        self._prompts = LivePrompts()
        self._deadlines = Ordered[Request]()
        self._newly_hidden: list[Request] = []
        self._submitted = 0

    def __len__(self) -> int:
        return len(self.by_number)

    def __iter__(self) -> Iterator[Request]:
        return iter(self.by_number.values())

    @property
    def policy(self) -> PolicySettings:
        return self._decider.settings

    @property
    def _sheds_early(self) -> bool:
        return self.bounds.shed_early and self.policy.scheduling_policy == "slo"

    # Coming and going

    def submit(self, submission: Submission, grammar: Grammar | None = None) -> Request:
        return self.submit_choices([submission], [grammar])[0]

    def submit_choices(
        self, choices: Sequence[Submission], grammars: Iterable[Grammar | None]
    ) -> list[Request]:
        """Queue all the choices of a response, or none. They are of one tenant and class."""
        policy = self.policy
        classified = []
        for choice in choices:
            assert choice.id not in self.unended, "the front end mints a new id for each request"
            why = refusal(choice.prompt_tokens, choice.max_tokens, self.max_model_len)
            settled = why or span_refusal(choice, self.limits) or with_class(choice, policy.classes)
            if isinstance(settled, str):
                return self.turn_away(choices, Outcome.REFUSED, settled)
            classified.append(settled)
        if policy.aging_ns:
            self.unstarted.age(self._clock() - policy.aging_ns)
        class_priority = policy.class_priority(classified[0].priority)
        if classified[0].output:  # Its client is being answered, so no bound turns it away.
            pairs = zip(classified, grammars, strict=True)
            return [self._add(choice, class_priority, grammar, None) for choice, grammar in pairs]
        if self._sheds_early:
            share = self.shares.index_of(class_priority, classified[0].tenant)
            if why := self._overload.refusal(classified, share, policy, self._clock()):
                return self.turn_away(choices, Outcome.SHED, why, Rejection.OVERLOADED)
        shed = self.unstarted.make_room(classified, class_priority, self._class(class_priority))
        if isinstance(shed, Full):
            return self.turn_away(choices, Outcome.SHED, shed.why, shed.bound)
        for other in shed:
            other.rejection = Rejection.DISPLACED
            self.end(other, Outcome.SHED, DISPLACED)
        added: list[Request] = []
        for choice, grammar in zip(classified, grammars, strict=True):
            twin = added[-1] if added and choice.has_prompt_of(added[-1].submission) else None
            added.append(self._add(choice, class_priority, grammar, twin))
        if len(added) > 1:
            for request in added:
                request.choices = added
        return added

    def turn_away(
        self,
        choices: Sequence[Submission],
        outcome: Outcome,
        why: str,
        rejection: Rejection | None = None,
    ) -> list[Request]:
        """End requests that never queued. They are on record in their class, if they have one."""
        ended = []
        for choice in choices:
            account = self.ledger.open(0, array("i"), choice.tenant)
            self.ledger.close(account)
            submission = in_class(choice, self.policy.classes)
            ended.append(Request(submission=submission, account=account, rejection=rejection))
            self.end(ended[-1], outcome, why)
        return ended

    def abort(self, request_id: str, outcome: Outcome = Outcome.ABORTED, detail: str = "") -> None:
        """End a request now. One that has ended already is left as it is."""
        self.expire()  # a client that leaves at its deadline has not changed its mind
        if request := self.unended.get(request_id):
            self.end(request, outcome, detail)

    def expire(self) -> None:
        now = self._clock()
        for request in sorted(self._deadlines.up_to(now), key=by_number):
            self.end(request, Outcome.EXPIRED, PAST_DEADLINE)
        for request in self.unstarted.overdue(now):
            request.rejection = Rejection.QUEUE_TIMEOUT
            self.end(request, Outcome.SHED, QUEUE_TIMED_OUT)

    def _add(
        self,
        submission: Submission,
        class_priority: int,
        grammar: Grammar | None,
        twin: Request | None,
    ) -> Request:
        self._submitted += 1
        prompt = array("i", submission.prompt)
        account = self.ledger.open(
            self._submitted,
            prompt,
            submission.scope,
            twin.account if twin else None,
            submission.images,
        )
        request = Request(
            submission=submission,
            account=account,
            number=self._submitted,
            class_priority=class_priority,
            image_bytes=0 if twin else submission.image_bytes,
        )
        if not submission.sampling.plain:
            request.sampler_state = SamplerState(
                sampling=submission.sampling,
                tokens=request.tokens,
                prompt_tokens=request.prompt_tokens,
                stop_token_ids=submission.stop_token_ids,
                grammar=grammar,
            )
        if submission.sampling.prompt_logprobs is not None and not submission.output:
            request.prompt_logprobs = []
            account.reads_cache = False  # a hit would have no logits
        if submission.stop:
            assert self._stop_watcher is not None
            request.hits_stop_string = self._stop_watcher(submission)
        ended_already = request.take_earlier_output()
        self.ledger.learn_output(account)
        if parcel := self.ledger.parcels.expected.pop(request.id, None):
            self.ledger.parcels.claim(parcel, account, submission.scope)
            request.brought_tokens = account.brought
        if submission.deadline_ns is not None:
            self._deadlines.add(request, submission.deadline_ns)
        self.shares.follow(self.policy)
        request.share = self.shares.join(request)
        request.index = self.table.add(request)
        if self._sheds_early:
            borrowed = self._prompts.add(request) * self.ledger.footprint.block_size
            self.table.columns.borrowed[request.index] = borrowed
        self.by_number[request.number] = request
        self.unended[request.id] = request
        self.unstarted.add(request)
        if submission.output:
            self.unstarted.keep(request, self._class(class_priority))
        self._enqueue(request)
        self._journal.turn.arrivals.append(request)
        self.upset()
        if ended_already:
            self.end(request, ended_already)
        return request

    def end(
        self, request: Request, outcome: Outcome, detail: str = "", turn: Turn | None = None
    ) -> None:
        """`turn` is that of the step whose token ends it. Any other end goes with the next step."""
        if request.number in self.by_number:
            self._retire(request)
        if request.number:  # else it is turned away
            del self.unended[request.id]
            self.table.remove(request.index)
        request.phase = Phase.ENDED
        request.notable = ANY_TOKEN  # a launched step may have a row for it
        request.outcome = outcome
        request.detail = detail
        request.ended_ns = self._clock()
        if request.number and self._sheds_early:
            self._overload.note_end(request, self.policy)
        self._journal.note_end(request, self._journal.turn if turn is None else turn)

    def _retire(self, request: Request) -> None:
        """Free all that a request holds."""
        if request.waits:
            self._dequeue(request)
        if request.phase is Phase.WAITING:
            self._stop_queueing(request)
        self._prompts.discard(request)
        self.ledger.close(request.account)
        if self.drafter:
            self.drafter.forget(request.number)
        self.table.retire(request.index)
        self.shares.leave(request)
        self._deadlines.discard(request)
        del self.by_number[request.number]
        self.version = self.version._replace(departures=self.version.departures + 1)

    def _stop_queueing(self, request: Request) -> None:
        self.unstarted.discard(request)
        self.shares.stop_queueing(request)
        request.choices = ()

    def _class(self, class_priority: int) -> int:
        """The service class, by its own priority. There are few, however many priorities."""
        return class_of(class_priority, self.policy.classes).priority

    def upset(self) -> None:
        """No plan that is on its way, and no lease, holds any longer."""
        self.version = self.version._replace(upsets=self.version.upsets + 1)

    # Between waiting and running. The ledger moves the blocks of a whole plan at once.

    def admit(self, request: Request) -> None:
        self._dequeue(request)
        if request.phase is Phase.WAITING:
            self.table.columns.started[request.index] = True
            for choice in request.choices:
                self.unstarted.keep(choice, self._class(choice.class_priority))
                choice.choices = ()
            self._stop_queueing(request)
        request.phase = Phase.RUNNING
        self.table.columns.resident[request.index] = True

    def preempt(self, victim: Request, swap: bool) -> None:
        victim.furthest = max(victim.furthest, victim.account.computed)
        victim.preemptions += 1
        victim.swaps += swap
        victim.phase = Phase.PREEMPTED
        self.table.columns.resident[victim.index] = False
        self.table.columns.drafter_read[victim.index] = 0
        self._enqueue(victim)

    def charge(self, indexes: Column, tokens: Column) -> None:
        """Count tokens towards their tenants' fair shares."""
        if self.policy.fair_shares:
            self.shares.charge(self.table.columns.share[indexes], tokens)

    def finish(self, request: Request) -> None:
        """Its last token is being computed, so it needs nothing more."""
        self._retire(request)
        request.phase = Phase.FINISHING

    def flip_late(self, request: Request) -> None:
        if request.waits:
            self._dequeue(request)
        request.late = not request.late
        self.table.columns.late[request.index] = request.late
        if request.waits:
            self._enqueue(request)

    def take_hidden(self) -> list[Request]:
        """Those that have gone beyond their queue's window since the last call."""
        hidden = self._newly_hidden
        self._newly_hidden = []
        return hidden

    def _enqueue(self, request: Request) -> None:
        self.table.columns.visible[request.index] = True
        if hidden := self.waiting.add(request):
            self.table.columns.visible[hidden.index] = False
            self._newly_hidden.append(hidden)

    def _dequeue(self, request: Request) -> None:
        if shown := self.waiting.remove(request):
            self.table.columns.visible[shown.index] = True
