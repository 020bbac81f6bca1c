"""The engine: it reports its state, applies the plan that it gets, and runs the model.

It makes no scheduling decision of its own. Every request that it accepts ends exactly once.
"""

import time
from array import array
from collections.abc import Callable
from operator import attrgetter

import numpy as np

from kvplane.contract.plan import Verdict
from kvplane.contract.settings import Limits
from kvplane.contract.snapshot import Backlog, Requests, Runs, Snapshot, columns
from kvplane.dataplane.engine import door
from kvplane.dataplane.engine.decider import Decider
from kvplane.dataplane.engine.executor import NO_TOKEN, Batch, Executor
from kvplane.dataplane.engine.journal import Decision, Journal, Step
from kvplane.dataplane.engine.queues import Queues, by_number
from kvplane.dataplane.engine.request import Outcome, Request, Submission
from kvplane.dataplane.kv.ledger import Ledger

StopWatcher = Callable[[Submission], Callable[[int], bool]]
"""Makes, for a request with stop strings, a function that is fed its tokens and spots one."""

_fixed_columns = attrgetter("number", "submission.priority", "tenant_number", "prompt_tokens")


class Engine:
    def __init__(
        self,
        executor: Executor,
        ledger: Ledger,
        limits: Limits,
        *,
        max_model_len: int,
        max_queued: int | None = None,
        stop_watcher: StopWatcher | None = None,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        assert limits.kv_blocks == ledger.kv_blocks
        longest = ledger.footprint.blocks(max_model_len, limits.max_num_batched_tokens)
        assert longest <= limits.kv_blocks, "max_model_len must fit an empty pool"
        self.ledger, self.limits, self.max_model_len = ledger, limits, max_model_len
        self.journal = Journal()
        self.live: dict[int, Request] = {}  # by number
        self.residents: set[Request] = set()
        self.waiting = Queues()
        self.next_step = 1
        self._executor, self._clock = executor, clock
        self._max_queued, self._stop_watcher = max_queued, stop_watcher
        self._by_id: dict[str, Request] = {}
        self._with_deadline: set[Request] = set()
        self._tenants: dict[str, int] = {}
        self._submitted = 0
        self._grants: list[tuple[Request, int]] = []
        self._lease = 0  # steps for which `_grants` may still repeat

    def submit(self, submission: Submission) -> Request:
        assert submission.id not in self._by_id, "the front end mints a new id for each request"
        prompt_tokens = submission.prompt_tokens
        if why := door.refusal(prompt_tokens, submission.max_tokens, self.max_model_len):
            return self._turn_away(submission, Outcome.REFUSED, why)
        if self._max_queued is not None and len(self.waiting) >= self._max_queued:
            why = f"The node's queue is full: {len(self.waiting)} requests wait. Try again later."
            return self._turn_away(submission, Outcome.SHED, why)
        self._submitted += 1
        account = self.ledger.open(array("i", submission.prompt), scope=submission.tenant)
        tenant = self._tenants.setdefault(submission.tenant, len(self._tenants))
        request = Request(submission, account, prompt_tokens, self._submitted, tenant)
        if submission.stop:
            assert self._stop_watcher is not None
            request.hits_stop_string = self._stop_watcher(submission)
        if submission.deadline_ns is not None:
            self._with_deadline.add(request)
        self.live[request.number] = self._by_id[request.id] = request
        self.waiting.add(request)
        self.journal.note_arrival(request)
        self._lease = 0
        return request

    def abort(self, request_id: str, outcome: Outcome = Outcome.ABORTED, detail: str = "") -> None:
        """End a request now. One that has ended already is left as it is."""
        self._expire()  # a client that leaves at its deadline has not changed its mind
        if request := self._by_id.get(request_id):
            self._end(request, outcome, detail)

    def step(self, decider: Decider) -> None:
        """Run one step, if any request is live. The journal has what happened."""
        self._expire()
        if not self.live:
            return
        victims = [] if self._lease else self._decide(decider)
        self._lease -= 1
        self._apply(victims)
        self._run()
        self.next_step += 1

    def snapshot(self) -> tuple[Snapshot, list[Request]]:
        """The state to decide on, and the request of each row."""
        rows, backlog = self.waiting.window(self.limits.waiting_window)
        rows += self.residents
        rows.sort(key=by_number)
        accounts = [request.account for request in rows]
        holdings, runs = self.ledger.describe(accounts)
        number, priority, tenant, prompt = columns([*map(_fixed_columns, rows)], 4)
        computed, leaf, private = columns(holdings, 3)
        known = np.array([len(account.tokens) for account in accounts], np.int64)
        resident = np.array([bool(account.table) for account in accounts], np.int64)
        snapshot = Snapshot(
            step=self.next_step,
            now_ns=self._clock(),
            limits=self.limits,
            footprint=self.ledger.footprint,
            free_blocks=self.ledger.free_blocks,
            requests=Requests(
                number, priority, tenant, prompt, known, computed, resident, leaf, private
            ),
            runs=Runs(*columns(runs, len(Runs._fields))),
            backlog=Backlog(*columns(backlog, len(Backlog._fields))),
        )
        return snapshot, rows

    def _decide(self, decider: Decider) -> list[Request]:
        """Get a new plan. Return its victims."""
        snapshot, rows = self.snapshot()
        plan, fallback = decider(snapshot)
        decision = Decision(snapshot, plan, fallback, self._clock() - snapshot.now_ns)
        self.journal.note_decision(decision, rows, self.live)
        self._grants = [(r, n) for r, n in zip(rows, plan.rows.tokens.tolist(), strict=True) if n]
        self._lease = plan.lease
        return [rows[row] for row in np.flatnonzero(plan.rows.verdict == Verdict.PREEMPTED)]

    def _apply(self, victims: list[Request]) -> None:
        admitted = [request for request, _ in self._grants if not request.account.table]
        for victim in victims:
            victim.furthest = max(victim.furthest, victim.account.computed)
            victim.preemptions += 1
            self.residents.remove(victim)
            self.waiting.add(victim)
        self.ledger.apply(
            [victim.account for victim in victims],
            [(request.account, chunk) for request, chunk in self._grants],
        )
        for request in admitted:
            self.waiting.remove(request)
            self.residents.add(request)
            if request.admitted_ns is None:
                request.admitted_ns = self._clock()
                request.cached_tokens = request.account.computed
                self.journal.turn.admissions.append(request)

    def _run(self) -> None:
        batch, yielding = Batch(), []
        for request, chunk in self._grants:
            account = request.account
            start, end = account.computed, account.computed + chunk
            batch.token_ids += account.tokens[start:end]
            batch.starts.append(start)
            batch.lengths.append(chunk)
            batch.block_tables.append(account.table)
            if end == len(account.tokens):
                batch.sampling.append(request.submission.sampling)
                yielding.append(request)
            else:
                batch.sampling.append(None)
            if start < request.furthest:
                request.recomputed_tokens += min(end, request.furthest) - start
        started = self._clock()
        self._executor.submit(batch)
        tokens = self._executor.collect()
        now = self._clock()
        self.journal.turn.step = Step(self.next_step, started, now - started)

        results = list(zip(yielding, tokens, strict=True))
        if NO_TOKEN in tokens:
            # End these first: KV that gave no number must not reach the prefix cache.
            for request, token in results:
                if token == NO_TOKEN:
                    why = "The model's logits were not numbers. Try --dtype float32 or bfloat16."
                    self._end(request, Outcome.ERROR, why)
            results = [(request, token) for request, token in results if token != NO_TOKEN]
        self.ledger.advance([(r.account, chunk) for r, chunk in self._grants if not r.outcome])
        for request, token in results:
            self._take_token(request, token, now)

    def _take_token(self, request: Request, token: int, now: int) -> None:
        submission, tokens = request.submission, request.account.tokens
        tokens.append(token)
        self.journal.turn.yielded.append(request)
        self.journal.turn.tokens.append(token)
        if request.first_token_ns is None:
            request.first_token_ns = now
        if token in submission.stop_token_ids or (
            request.hits_stop_string and request.hits_stop_string(token)
        ):
            self._end(request, Outcome.STOP)
        elif len(tokens) - request.prompt_tokens == submission.max_tokens:
            self._end(request, Outcome.LENGTH)

    def _expire(self) -> None:
        now = self._clock()
        due = [r for r in self._with_deadline if now >= (r.submission.deadline_ns or 0)]
        for request in sorted(due, key=by_number):
            self._end(request, Outcome.EXPIRED, "The request's deadline has passed.")

    def _turn_away(self, submission: Submission, outcome: Outcome, why: str) -> Request:
        account = self.ledger.open(array("i"), submission.tenant)
        request = Request(submission, account, submission.prompt_tokens)
        self._note_end(request, outcome, why)
        return request

    def _end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        if request.account.table:
            self.residents.remove(request)
        else:
            self.waiting.remove(request)
        self.ledger.release(request.account)
        del self.live[request.number], self._by_id[request.id]
        self._with_deadline.discard(request)
        self._lease = 0
        self._note_end(request, outcome, detail)

    def _note_end(self, request: Request, outcome: Outcome, detail: str) -> None:
        request.outcome, request.detail, request.ended_ns = outcome, detail, self._clock()
        self.journal.note_end(request)
