"""The roster: which requests are live, where each waits, and what each holds.

Every request that it is given ends exactly once.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Plan, Verdict
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.contract.snapshot import Backlog, Snapshot, columns
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.grants import Grants
from kvplane.dataplane.engine.records.journal import Journal
from kvplane.dataplane.engine.requests import classify
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.queues import Queues, by_number
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.requests.shedding import Full, Unstarted
from kvplane.dataplane.engine.requests.table import RequestTable, survey
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.ledger import Ledger, Moves
from kvplane.dataplane.protocol.limits import QueueBounds, refusal
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.runner.interface import Grammar, SamplerState
from kvplane.dataplane.scheduler_client.decider import Decider

StopWatcher = Callable[[Submission], Callable[[int], bool]]
"""Makes, for a request with stop strings, a function that is fed its tokens and spots one."""

_LONGEST_RETRY_HINT_S = 60


class Roster(ABC):
    def __init__(
        self,
        ledger: Ledger,
        limits: Limits,
        decider: Decider,
        max_model_len: int,
        bounds: QueueBounds,
        stop_watcher: StopWatcher | None,
        clock: Callable[[], int],
    ) -> None:
        assert limits.kv_blocks == ledger.kv_blocks
        longest = ledger.footprint.blocks(max_model_len, limits.max_num_batched_tokens)
        assert longest <= limits.kv_blocks, "max_model_len must fit an empty pool"
        self.ledger, self.limits, self.max_model_len = ledger, limits, max_model_len
        self._board = RequestTable()
        self.journal = Journal(self._board)
        self.live: dict[int, Request] = {}  # by number
        self.unended: dict[str, Request] = {}  # by id: the live, and those retired a token early
        self.waiting = Queues(self._board, limits.waiting_window)
        self.meter = CostMeter()
        self.next_step = 1
        self._decider, self._clock = decider, clock
        self.bounds, self._stop_watcher = bounds, stop_watcher
        self._unstarted, self._shares = Unstarted(bounds), Shares()
        self._with_deadline: set[Request] = set()
        self._submitted = 0

    @abstractmethod
    def _outdate_plans(self, vacated_slot: int | None) -> None:
        """A request has left its slot, or with None, one has arrived."""

    @property
    def policy(self) -> PolicySettings:
        return self._decider.settings

    @property
    def unstarted_tokens(self) -> int:
        return self._unstarted.tokens

    @property
    def retry_after_s(self) -> int:
        """About how long the prompts in the queue take to compute."""
        seconds = self._unstarted.tokens * self.meter.cost.token_ps // 10**12
        return min(seconds + 1, _LONGEST_RETRY_HINT_S)

    def submit(self, submission: Submission, grammar: Grammar | None = None) -> Request:
        assert submission.id not in self.unended, "the front end mints a new id for each request"
        policy, prompt_tokens = self._decider.settings, submission.prompt_tokens
        if why := refusal(prompt_tokens, submission.max_tokens, self.max_model_len):
            return self.turn_away(submission, Outcome.REFUSED, why)
        if isinstance(settled := classify.with_class(submission, policy.classes), str):
            return self.turn_away(submission, Outcome.REFUSED, settled)
        submission = settled
        aged_by = self._clock() - policy.aging_ns if policy.aging_ns else -1
        level = policy.level(submission.priority)
        shed = self._unstarted.make_room(submission, level, aged_by)
        if isinstance(shed, Full):
            return self.turn_away(submission, Outcome.SHED, shed.why, shed.bound)
        for other in shed:
            why = "The queue is full, and a request with a better claim came. Try again later."
            other.rejection = Rejection.DISPLACED
            self._end(other, Outcome.SHED, why)
        return self._accept(submission, level, grammar)

    def turn_away(
        self, submission: Submission, outcome: Outcome, why: str, rejection: Rejection | None = None
    ) -> Request:
        account = self.ledger.open(0, array("i"), submission.tenant)
        self.ledger.close(account)
        request = Request(submission, account, submission.prompt_tokens, rejection=rejection)
        self._note_end(request, outcome, why)
        return request

    def abort(self, request_id: str, outcome: Outcome = Outcome.ABORTED, detail: str = "") -> None:
        """End a request now. One that has ended already is left as it is."""
        self._expire()  # a client that leaves at its deadline has not changed its mind
        if request := self.unended.get(request_id):
            self._end(request, outcome, detail)

    def snapshot(self, not_before_ns: int = 0) -> tuple[Snapshot, Column]:
        """The state to decide on, and each row's slot on the board."""
        for number, holding in self.ledger.changed_holdings():
            self._board.set_holding(self.live[number].slot, holding)
        self._shares.follow(self.policy)
        slots, cells = self._board.gather()
        requests, runs = survey(cells, self.ledger, self._shares)
        snapshot = Snapshot(
            step=self.next_step,
            now_ns=max(self._clock(), not_before_ns),
            limits=self.limits,
            footprint=self.ledger.footprint,
            free_blocks=self.ledger.free_blocks,
            requests=requests,
            runs=runs,
            backlog=Backlog(*columns(self.waiting.backlog(), len(Backlog._fields))),
            free_swap_blocks=self.ledger.free_swap_blocks,
            cost=self.meter.cost,
        )
        return snapshot, slots

    def _accept(self, submission: Submission, level: int, grammar: Grammar | None) -> Request:
        self._submitted += 1
        prompt = array("i", submission.prompt)
        account = self.ledger.open(self._submitted, prompt, scope=submission.scope)
        request = Request(submission, account, len(prompt), self._submitted, level)
        if not (how := submission.sampling).plain:
            stops = submission.stop_token_ids
            request.steering = SamplerState(how, prompt, len(prompt), stops, grammar)
            if how.prompt_logprobs is not None:  # a hit would have no logits
                request.steering.prompt_logprobs, account.reads_cache = [], False
        if submission.stop:
            assert self._stop_watcher is not None
            request.hits_stop_string = self._stop_watcher(submission)
        if submission.deadline_ns is not None:
            self._with_deadline.add(request)
        self.live[request.number] = self.unended[request.id] = request
        self._board.add(request, self._shares.join(request, self._unstarted.has))
        self._unstarted.add(request)
        self.waiting.add(request)
        self.journal.turn.arrivals.append(request)
        self._outdate_plans(None)
        return request

    def _seat(self, grants: Grants, plan: Plan, slots: Column, now: int) -> Moves:
        """Admit and evict as a plan says."""
        prefills = (grants.requests[row] for row in grants.prefills)
        admitted = [request for request in prefills if not request.account.table]
        for request in admitted:
            self.waiting.remove(request)
            self._board.cells.resident[request.slot] = 1
        victims = self._evict(plan, slots)
        moves = self._grow(grants, victims)
        for request in admitted:
            if request.admitted_ns is None:
                request.admitted_ns, request.cached_tokens = now, request.account.computed
                self._unstarted.remove(request)
                self.journal.turn.admissions.append(request)
        self._mark_late(plan, slots)
        return moves

    def _grow(self, grants: Grants, victims: Sequence[tuple[Account, bool]] = ()) -> Moves:
        return self.ledger.apply(victims, grants.needing_blocks(self.ledger.footprint.block_size))

    def _evict(self, plan: Plan, slots: Column) -> list[tuple[Account, bool]]:
        victims = []
        for row in (plan.rows.verdict == Verdict.PREEMPTED.value).nonzero()[0].tolist():
            victim, swap = self._board.requests[slots[row]], bool(plan.rows.swap[row])
            victim.furthest = max(victim.furthest, victim.account.computed)
            victim.preemptions += 1
            victim.swaps += swap
            self._board.cells.resident[victim.slot] = 0
            self.waiting.add(victim)
            victims.append((victim.account, swap))
        return victims

    def _mark_late(self, plan: Plan, slots: Column) -> None:
        for slot in slots[
            self._board.cells.late[slots] != (plan.rows.outlook == Outlook.LATE.value)
        ].tolist():
            request = self._board.requests[slot]
            if waits := not request.account.table:
                self.waiting.remove(request)
            self._board.cells.late[slot] = request.late = not request.late
            if waits:
                self.waiting.add(request)

    def _expire(self) -> None:
        now = self._clock()
        due = [r for r in self._with_deadline if now >= (r.submission.deadline_ns or 0)]
        for request in sorted(due, key=by_number):
            self._end(request, Outcome.EXPIRED, "The request's deadline has passed.")
        for request in self._unstarted.overdue(now):
            why = "The request has waited for as long as --queue-timeout allows. Try again later."
            request.rejection = Rejection.QUEUE_TIMEOUT
            self._end(request, Outcome.SHED, why)

    def _end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        if request.number in self.live:
            self._retire(request)
        del self.unended[request.id]
        self._note_end(request, outcome, detail)

    def _retire(self, request: Request) -> None:
        """Free all that a request holds. Its last token may be still to come."""
        if not request.account.table:
            self.waiting.remove(request)
        if request.admitted_ns is None:
            self._unstarted.remove(request)
        self.ledger.close(request.account)
        self._board.remove(request)
        self._shares.leave(request)
        del self.live[request.number]
        self._with_deadline.discard(request)
        self._outdate_plans(request.slot)

    def _note_end(self, request: Request, outcome: Outcome, detail: str) -> None:
        request.outcome, request.detail, request.ended_ns = outcome, detail, self._clock()
        self.journal.note_end(request)
