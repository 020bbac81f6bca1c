"""The live requests: which there are, where each waits, what each holds and what each has got.

Every request that is submitted ends exactly once. Only this class changes a request's phase, the
request table or the ledger's accounts, and it keeps the three in agreement.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, repeat

import numpy as np

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Plan, Verdict
from kvplane.contract.settings import Limits, PolicySettings, class_of
from kvplane.contract.snapshot import Backlog, Mask, Requests, Runs, Snapshot, columns
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.records.journal import BEYOND_WINDOW, Journal, Turn, verdict_codes
from kvplane.dataplane.engine.requests import shortlist
from kvplane.dataplane.engine.requests.demand import Estimator, LivePrompts
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.load import streams_and_queues
from kvplane.dataplane.engine.requests.ordered import Ordered
from kvplane.dataplane.engine.requests.overload import Overload
from kvplane.dataplane.engine.requests.queues import Queues, by_number
from kvplane.dataplane.engine.requests.request import ANY_TOKEN, BAD_GRAMMAR, Phase, Request
from kvplane.dataplane.engine.requests.shedding import Full, Unstarted
from kvplane.dataplane.engine.requests.table import RequestTable
from kvplane.dataplane.engine.step import Grants, PendingPlan, Step, Version
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.ledger import Ledger, Moves
from kvplane.dataplane.kv.parcels import Parcel, places_held, seal_of
from kvplane.dataplane.protocol.classes import in_class, with_class
from kvplane.dataplane.protocol.kv_transfer import TransferError
from kvplane.dataplane.protocol.limits import QueueBounds, refusal
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.protocol.waiting import DISPLACED, PAST_DEADLINE, QUEUE_TIMED_OUT
from kvplane.dataplane.runner.interface import Grammar, SamplerState, StepOutput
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
        self.unended: dict[str, Request] = {}  # by id: the live, and those that are finishing
        self.expected: dict[str, Parcel] = {}  # by id: the KV of requests that have yet to come
        self.waiting = Queues(limits.waiting_window)
        self.unstarted = Unstarted(bounds)
        self.version = Version()
        self._decider = decider
        self._journal = journal
        self._stop_watcher = stop_watcher
        self._clock = clock
        self._live: dict[int, Request] = {}  # by number
        self._table = RequestTable()
        self._shares = Shares()
        self._overload = Overload(self._table, Estimator(meter, limits, ledger.footprint))
        self._prompts = LivePrompts()
        self._deadlines = Ordered[Request]()
        self._newly_hidden: list[Request] = []
        self._newly_left_out: list[Request] = []
        self._submitted = 0

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._live.values())

    @property
    def policy(self) -> PolicySettings:
        return self._decider.settings

    @property
    def _sheds_early(self) -> bool:
        return self.bounds.shed_early and self.policy.scheduling_policy == "slo"

    def load(self, serial: int, cost: StepCost) -> Load:
        footprint = self.ledger.footprint
        contexts, queues = streams_and_queues(
            self._table.columns, footprint, self.policy.classes, self.limits.max_num_batched_tokens
        )
        return Load(
            serial=serial,
            limits=self.limits,
            footprint=footprint,
            prefix_caching=self.ledger.prefix_caching,
            cost=cost,
            free_blocks=self.ledger.free_blocks,
            running=len(self) - len(self.waiting),
            streams=len(contexts),
            context_tokens=int(contexts.sum()),
            queues=queues,
        )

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
            settled = why or with_class(choice, policy.classes)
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
            share = self._shares.index_of(class_priority, classified[0].tenant)
            if why := self._overload.refusal(classified, share, policy, self._clock()):
                return self.turn_away(choices, Outcome.SHED, why, Rejection.OVERLOADED)
        shed = self.unstarted.make_room(classified, class_priority, self._class(class_priority))
        if isinstance(shed, Full):
            return self.turn_away(choices, Outcome.SHED, shed.why, shed.bound)
        for other in shed:
            other.rejection = Rejection.DISPLACED
            self._end(other, Outcome.SHED, DISPLACED)
        added: list[Request] = []
        for choice, grammar in zip(classified, grammars, strict=True):
            twin = added[-1] if added and added[-1].submission.prompt == choice.prompt else None
            added.append(self._add(choice, class_priority, grammar, twin))
        if len(added) > 1:
            for request in added:
                request.choices = added
        return added

    def pretend_kv_came(self, submission: Submission, tokens: int) -> None:
        """For a model without KV, before `submit`: the request brings that of so many tokens."""
        parcels = self.ledger.parcels
        parcel = self.expected[submission.id] = parcels.open()
        known = array("i", submission.prompt + submission.output)
        with suppress(TransferError):
            parcels.extend(parcel, list(places_held(self.ledger.footprint, tokens)))
            parcels.seal(parcel, seal_of(submission.scope, known, tokens))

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
            self._end(ended[-1], outcome, why)
        return ended

    def abort(self, request_id: str, outcome: Outcome = Outcome.ABORTED, detail: str = "") -> None:
        """End a request now. One that has ended already is left as it is."""
        self.expire()  # a client that leaves at its deadline has not changed its mind
        if request := self.unended.get(request_id):
            self._end(request, outcome, detail)

    def expire(self) -> None:
        now = self._clock()
        for request in sorted(self._deadlines.up_to(now), key=by_number):
            self._end(request, Outcome.EXPIRED, PAST_DEADLINE)
        for request in self.unstarted.overdue(now):
            request.rejection = Rejection.QUEUE_TIMEOUT
            self._end(request, Outcome.SHED, QUEUE_TIMED_OUT)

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
            self._submitted, prompt, submission.scope, twin.account if twin else None
        )
        request = Request(
            submission=submission,
            account=account,
            number=self._submitted,
            class_priority=class_priority,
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
        if parcel := self.expected.pop(request.id, None):
            self.ledger.parcels.claim(parcel, account, submission.scope)
            request.brought_tokens = account.brought
        if submission.deadline_ns is not None:
            self._deadlines.add(request, submission.deadline_ns)
        self._shares.follow(self.policy)
        request.share = self._shares.join(request)
        request.index = self._table.add(request)
        if self._sheds_early:
            borrowed = self._prompts.add(request) * self.ledger.footprint.block_size
            self._table.columns.borrowed[request.index] = borrowed
        self._live[request.number] = request
        self.unended[request.id] = request
        self.unstarted.add(request)
        if submission.output:
            self.unstarted.keep(request, self._class(class_priority))
        self._enqueue(request)
        self._journal.turn.arrivals.append(request)
        self._upset()
        if ended_already:
            self._end(request, ended_already)
        return request

    def _end(
        self, request: Request, outcome: Outcome, detail: str = "", turn: Turn | None = None
    ) -> None:
        """`turn` is that of the step whose token ends it. Any other end goes with the next step."""
        if request.number in self._live:
            self._retire(request)
        if request.number:  # else it is turned away
            del self.unended[request.id]
            self._table.remove(request.index)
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
        self._table.retire(request.index)
        self._shares.leave(request)
        self._deadlines.discard(request)
        del self._live[request.number]
        self.version = self.version._replace(departures=self.version.departures + 1)

    def _stop_queueing(self, request: Request) -> None:
        self.unstarted.discard(request)
        self._shares.stop_queueing(request)
        request.choices = ()

    def _class(self, class_priority: int) -> int:
        """The service class, by its own priority. There are few, however many priorities."""
        return class_of(class_priority, self.policy.classes).priority

    def _upset(self) -> None:
        self.version = self.version._replace(upsets=self.version.upsets + 1)

    def _enqueue(self, request: Request) -> None:
        self._table.columns.visible[request.index] = True
        if hidden := self.waiting.add(request):
            self._table.columns.visible[hidden.index] = False
            self._newly_hidden.append(hidden)

    def _dequeue(self, request: Request) -> None:
        if shown := self.waiting.remove(request):
            self._table.columns.visible[shown.index] = True

    # From a snapshot to a prepared step

    def snapshot(self, step: int, cost: StepCost, not_before_ns: int) -> tuple[Snapshot, Column]:
        """The state to decide on, and each row's index in the table."""
        ledger = self.ledger
        for number, holding in ledger.changed_holdings():
            self._table.set_holding(self._live[number].index, holding)
        self._shares.follow(self.policy)
        left_out = self._off_the_shortlist()
        indexes, cells = self._table.gather(but=left_out)
        backlog = self.waiting.backlog() + [self._as_backlog(group) for group in left_out]
        leaves, runs = self._shared_runs(cells.shared_run)
        zeros = np.zeros_like(cells.number)
        requests = Requests(
            number=cells.number,
            priority=cells.priority,
            tenant=cells.share,
            prompt=cells.prompt,
            known=cells.known,
            computed=cells.computed,
            resident=cells.resident,
            leaf=leaves,
            private_blocks=ledger.footprint.held(cells.computed) - cells.shared_blocks,
            swapped=cells.swapped,
            arrived_ns=cells.arrived_ns,
            first_token_ns=cells.first_token_ns,
            served=self._shares.served[cells.share],
            weight=self._shares.weights[cells.share],
            draft_room=zeros,
            acceptance=zeros,
            draft_misses=zeros,
            draft_lag=zeros,
        )
        snapshot = Snapshot(
            step=step,
            now_ns=max(self._clock(), not_before_ns),
            limits=self.limits,
            footprint=ledger.footprint,
            free_blocks=ledger.free_blocks,
            requests=requests,
            runs=runs,
            backlog=Backlog(*columns(backlog, len(Backlog._fields))),
            free_swap_blocks=ledger.free_swap_blocks,
            cost=cost,
        )
        return snapshot, indexes

    def still_live(self, pending: PendingPlan) -> Mask:
        """For each row of a snapshot."""
        same: Mask = self._table.columns.number[pending.indexes] == pending.snapshot.requests.number
        return same

    def swaps_in(self, pending: PendingPlan, plan: Plan) -> bool:
        """Whether the plan admits a request that has KV in swap space."""
        admits = (plan.rows.tokens > 0) & ~pending.snapshot.resident & self.still_live(pending)
        return any(r.account.swapped for r in self._table.requests(pending.indexes[admits]))

    def take_newly_hidden(self) -> list[tuple[Request, int]]:
        """Those that the last snapshot may be the first to leave out, each with its window."""
        visible = self._table.columns.visible
        window = self.limits.waiting_window
        hidden = [(r, window) for r in self._newly_hidden if r.waits and not visible[r.index]]
        hidden += ((r, shortlist.length(self.limits)) for r in self._newly_left_out)
        self._newly_hidden = []
        self._newly_left_out = []
        return hidden

    def apply(self, pending: PendingPlan, plan: Plan) -> tuple[Grants, Moves, list[Request]]:
        """Admit and evict as a plan says. The list has those that get KV for the first time."""
        live = self.still_live(pending)
        rows = (plan.rows.tokens * live).nonzero()[0]
        decodes = pending.snapshot.decodes[rows]
        grants = Grants(self._table, pending.indexes[rows], plan.rows.tokens[rows], decodes)
        admitted = [grants.requests[row] for row in grants.prefills if grants.requests[row].waits]
        first_time = [request for request in admitted if request.phase is Phase.WAITING]
        for request in admitted:
            self._dequeue(request)
            request.phase = Phase.RUNNING
            self._table.columns.resident[request.index] = True
        moves = self.grow(grants, self._evict(pending.indexes, plan))
        for request in first_time:
            # A resumed request's hit may reach into its output.
            request.cached_tokens = min(request.account.computed, request.prompt_tokens - 1)
            self._table.columns.started[request.index] = True
            for choice in request.choices:
                self.unstarted.keep(choice, self._class(choice.class_priority))
                choice.choices = ()
            self._stop_queueing(request)
        late = plan.rows.outlook == Outlook.LATE.value
        self._flip_late(pending.indexes[live & (self._table.columns.late[pending.indexes] != late)])
        return grants, moves, first_time

    def decodes(self, indexes: Column) -> Grants:
        return Grants.to_decode(self._table, indexes)

    def grow(self, grants: Grants, victims: Sequence[tuple[Account, bool]] = ()) -> Moves:
        block_size = self.ledger.footprint.block_size
        return self.ledger.apply(victims, grants.needing_blocks(self._table.columns, block_size))

    def prepare(self, number: int, grants: Grants, moves: Moves) -> Step:
        batch, sampled = grants.batch(self._table.columns)
        if self.ledger.footprint.state_blocks:
            batch.state_tables = [account.state for account in grants.accounts]
            batch.checkpoints = self.ledger.checkpoints(grants.accounts, grants.lengths)
        return Step(
            number=number,
            grants=grants,
            batch=batch,
            requests=grants.requests,
            indexes=grants.indexes,
            sampled=sampled,
            moves=moves,
        )

    def reserve(self, step: Step) -> None:
        """Count a step as if it had run, and given a token to each row that samples."""
        table = self._table.columns
        grants = step.grants
        for row in grants.prefills:
            request = grants.requests[row]
            start = step.batch.starts[row]
            again = min(start + grants.lengths[row], request.furthest) - start
            request.recomputed_tokens += max(0, again)
        self.ledger.reserve(grants.accounts, grants.lengths)
        table.computed[grants.indexes] += grants.chunks
        table.known[step.sampled] += 1
        if self.policy.fair_shares:
            self._shares.charge(table.share[grants.indexes], grants.chunks)
        is_last = (table.known - table.prompt == table.max_tokens)[step.sampled]
        step.finishing = self._table.requests(step.sampled[is_last])
        for request in step.finishing:
            request.notable = ANY_TOKEN

    def last_tokens(self, indexes: Column) -> list[int]:
        tokens: list[int] = self._table.columns.last_token[indexes].tolist()
        return tokens

    def _off_the_shortlist(self) -> list[Column]:
        table = self._table.columns
        most = shortlist.length(self.limits)
        self._newly_left_out = []
        if len(self.waiting) <= most:
            return []
        left_out = shortlist.left_out(table, self._shares.served, self.policy, most)
        for indexes in left_out:
            newly = indexes[table.verdict_code[indexes] != BEYOND_WINDOW]
            self._newly_left_out += self._table.requests(newly)
        return left_out

    def _as_backlog(self, indexes: Column) -> tuple[int, int, int, int]:
        """One row stands for all that a class's shortlist leaves out, under the oldest's queue."""
        table = self._table.columns
        oldest = indexes[table.number[indexes].argmin()]
        return table.priority[oldest], table.share[oldest], len(indexes), table.number[oldest]

    def _shared_runs(self, run_ids: Column) -> tuple[Column, Runs]:
        """A snapshot's table of shared runs, and each request's row in it."""
        runs: list[tuple[int, int, int]] = []
        leaves = run_ids - 1  # the root's id, less 1, is NO_RUN
        if run_ids.any():
            ids, id_of_request = np.unique(run_ids, return_inverse=True)
            rows, runs = self.ledger.shared_runs(ids.tolist())
            leaves = np.array(rows, np.int64)[id_of_request]
        return leaves, Runs(*columns(runs, len(Runs._fields)))

    def _evict(self, indexes: Column, plan: Plan) -> list[tuple[Account, bool]]:
        rows = (plan.rows.verdict == Verdict.PREEMPTED.value).nonzero()[0]
        victims = []
        for victim, row in zip(self._table.requests(indexes[rows]), rows.tolist(), strict=True):
            swap = bool(plan.rows.swap[row])
            victim.furthest = max(victim.furthest, victim.account.computed)
            victim.preemptions += 1
            victim.swaps += swap
            victim.phase = Phase.PREEMPTED
            self._table.columns.resident[victim.index] = False
            self._enqueue(victim)
            victims.append((victim.account, swap))
        return victims

    def _flip_late(self, indexes: Column) -> None:
        for request in self._table.requests(indexes):
            if request.waits:
                self._dequeue(request)
            request.late = not request.late
            self._table.columns.late[request.index] = request.late
            if request.waits:
                self._enqueue(request)

    # From a step's start to its tokens

    def note_start(self, step: Step) -> None:
        table = self._table.columns
        table.last_token[step.sampled] = np.arange(-1, -1 - len(step.sampled), -1)
        if not (step.applied and step.turn.decision):
            return
        indexes = step.applied.pending.indexes
        codes = verdict_codes(step.applied.answer.plan.rows)
        changed = (table.verdict_code[indexes] != codes) & self.still_live(step.applied.pending)
        if np.count_nonzero(changed):
            table.verdict_code[indexes[changed]] = codes[changed]
            self._journal.note_verdicts(step.turn, changed, self._live)
        for request, window in step.applied.hidden:
            if request.waits and table.verdict_code[request.index] != BEYOND_WINDOW:
                table.verdict_code[request.index] = BEYOND_WINDOW
                self._journal.note_hidden(step.turn, request, window)
        for request in step.applied.admitted:
            request.admitted_ns = step.turn.decision.at_ns
            step.turn.admissions.append(request)

    def project(self, running: Step) -> None:
        """Bring the state to where the running step is expected to leave it."""
        first_token_ns = self._table.columns.first_token_ns
        first_token_ns[running.sampled[first_token_ns[running.sampled] == 0]] = running.due_ns
        self.retire_finishing(running)

    def retire_finishing(self, step: Step) -> None:
        for request in step.finishing:
            if request.phase is Phase.RUNNING:
                self._retire(request)
                request.phase = Phase.FINISHING

    def accept(self, step: Step, output: StepOutput) -> None:
        """Give each request its tokens, up to the one that ends it."""
        turn = step.turn
        for row in output.failed:
            self._fail(step.requests[row], turn)
        for row, logprobs in output.prompt_logprobs.items():
            so_far = step.requests[row].prompt_logprobs
            assert so_far is not None
            so_far += logprobs
        owners = step.requests
        indexes = step.indexes
        if output.counts.count(1) < len(owners):
            owners = list(chain.from_iterable(map(repeat, owners, output.counts)))
            indexes = indexes.repeat(output.counts)
            self._count_extra_tokens(step, output.counts)
        unwanted = []
        for at, request, token in zip(count(), owners, output.tokens):
            if token not in request.notable:
                request.tokens.append(token)
            elif request.phase is Phase.ENDED:
                unwanted.append(at)
            else:
                request.tokens.append(token)
                self._judge(request, token, output.logprobs.get(at), step)
        turn.yielded = list(owners)
        turn.tokens = list(output.tokens)
        for at in reversed(unwanted):
            del turn.yielded[at], turn.tokens[at]
        if unwanted:  # the index of one that has ended may be a resumed request's by now
            indexes = np.delete(indexes, unwanted)
        self._table.columns.last_token[indexes] = turn.tokens

    def _count_extra_tokens(self, step: Step, counts: list[int]) -> None:
        """`reserve` counted one token for a row. Any more have no KV yet, as in a prompt."""
        for request, tokens in zip(step.requests, counts, strict=True):
            if tokens > 1 and request.phase is Phase.RUNNING:
                known = self._table.columns.known
                assert known[request.index] == len(request.tokens) + 1, "a later step is prepared"
                known[request.index] += tokens - 1
                request.notable = ANY_TOKEN
                self._upset()

    def _fail(self, request: Request, turn: Turn) -> None:
        if request.phase is not Phase.ENDED:
            why = "The model's logits were not numbers. Try --dtype float32 or bfloat16."
            self._end(request, Outcome.ERROR, why, turn)
        self.ledger.distrust(request.account)
        self._upset()

    def _judge(self, request: Request, token: int, logprobs: Logprobs | None, step: Step) -> None:
        """Take a closer look at a request's newest token."""
        if logprobs:
            step.turn.logprobs.setdefault(request.id, []).append(logprobs)
        if request.first_token_ns is None:
            self._note_first_token(request, step)
        if outcome := request.take(token):
            detail = BAD_GRAMMAR if outcome is Outcome.REFUSED else ""
            self._end(request, outcome, detail, step.turn)

    def _note_first_token(self, request: Request, step: Step) -> None:
        request.first_token_ns = step.landed_ns
        request.account.reads_cache = True
        if request.prompt_logprobs is not None:
            step.turn.prompt_logprobs[request.id] = request.prompt_logprobs
            request.prompt_logprobs = None
        if request.phase is Phase.RUNNING:
            table = self._table.columns
            if not request.submission.output:
                table.first_token_ns[request.index] = step.landed_ns
            goes_on = (
                table.known[request.index] - request.prompt_tokens < request.submission.max_tokens
            )
            if goes_on and not (request.sampler_state or request.hits_stop_string):
                request.notable = request.submission.stop_token_ids
