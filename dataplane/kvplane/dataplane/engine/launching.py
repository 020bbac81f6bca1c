"""From a plan to a running step: what each stage of engine.py does to the live requests."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Plan, Verdict
from kvplane.contract.safety import safety_fault
from kvplane.dataplane.engine.images import Encoding
from kvplane.dataplane.engine.records.journal import BEYOND_WINDOW, Journal, verdict_codes
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import ANY_TOKEN, Phase, Request
from kvplane.dataplane.engine.step import Allowance, Grants, PendingPlan, Step
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.ledger import Moves


def evicts(plan: Plan) -> bool:
    return bool(np.count_nonzero(plan.rows.verdict == Verdict.PREEMPTED.value))


class Launcher:
    def __init__(self, requests: LiveRequests, encoding: Encoding, journal: Journal) -> None:
        self._requests = requests
        self._table = requests.table
        self._ledger = requests.ledger
        self._encoding = encoding
        self._journal = journal

    def swaps_in(self, pending: PendingPlan, plan: Plan) -> bool:
        """Whether the plan admits a request that has KV in swap space."""
        admits = (
            (plan.rows.tokens > 0) & ~pending.snapshot.resident & pending.still_live(self._table)
        )
        return any(r.account.swapped for r in self._table.requests(pending.indexes[admits]))

    def outgrown(self, pending: PendingPlan, plan: Plan) -> bool:
        """Whether drafts that were accepted after the snapshot have made its plan unsafe."""
        snapshot = pending.snapshot
        seen = snapshot.requests
        gained = self._table.columns.known[pending.indexes] - seen.known
        gained *= pending.still_live(self._table)
        if not gained.any():
            return False
        held = snapshot.footprint.held
        taken = int((held(seen.computed + gained) - held(seen.computed)).sum())
        grown = seen._replace(known=seen.known + gained, computed=seen.computed + gained)
        now = replace(snapshot, requests=grown, free_blocks=snapshot.free_blocks - taken)
        return evicts(plan) or safety_fault(now, plan) is not None

    def apply(self, pending: PendingPlan, plan: Plan) -> tuple[Grants, Moves, list[Request]]:
        """Admit and evict as a plan says. The list has those that get KV for the first time."""
        live = pending.still_live(self._table)
        rows = (plan.rows.tokens * live).nonzero()[0]
        decodes = pending.snapshot.decodes[rows]
        grants = Grants(self._table, pending.indexes[rows], plan.rows.tokens[rows], decodes)
        if np.count_nonzero(drafts := plan.rows.draft[rows]):
            acceptance = pending.snapshot.requests.acceptance[rows]
            grants.allowance = Allowance(tokens=drafts, acceptance=acceptance)
        admitted = [grants.requests[row] for row in grants.prefills if grants.requests[row].waits]
        first_time = [request for request in admitted if request.phase is Phase.WAITING]
        for request in admitted:
            self._requests.admit(request)
        moves = self.grow(grants, self._evict(pending.indexes, plan))
        for request in first_time:
            # A resumed request's hit may reach into its output.
            request.cached_tokens = min(request.account.computed, request.prompt_tokens - 1)
        late = plan.rows.outlook == Outlook.LATE.value
        flipped = pending.indexes[live & (self._table.columns.late[pending.indexes] != late)]
        for request in self._table.requests(flipped):
            self._requests.flip_late(request)
        return grants, moves, first_time

    def decodes(self, indexes: Column) -> Grants:
        return Grants.to_decode(self._table, indexes)

    def grow(self, grants: Grants, victims: Sequence[tuple[Account, bool]] = ()) -> Moves:
        block_size = self._ledger.footprint.block_size
        return self._ledger.apply(victims, grants.needing_blocks(self._table.columns, block_size))

    def prepare(self, number: int, grants: Grants, moves: Moves) -> Step:
        batch, sampled = grants.batch(self._table.columns)
        if self._ledger.footprint.state_blocks:
            batch.state_tables = [account.state for account in grants.accounts]
            batch.checkpoints = self._ledger.checkpoints(grants.accounts, grants.lengths)
        step = Step(
            number=number,
            grants=grants,
            batch=batch,
            requests=grants.requests,
            indexes=grants.indexes,
            sampled=sampled,
            moves=moves,
        )
        if batch.images:
            self._encoding.prepare(step)
        return step

    def reserve(self, step: Step) -> None:
        """Count a step as if it had run, and given a token to each row that samples."""
        table = self._table.columns
        grants = step.grants
        for row in grants.prefills:
            request = grants.requests[row]
            start = step.batch.starts[row]
            again = min(start + grants.lengths[row], request.furthest) - start
            request.recomputed_tokens += max(0, again)
        self._ledger.reserve(grants.accounts, grants.lengths)
        table.computed[grants.indexes] += grants.chunks
        table.known[step.sampled] += 1
        self._requests.charge(grants.indexes, grants.chunks)
        is_last = (table.known - table.prompt == table.max_tokens)[step.sampled]
        step.finishing = self._table.requests(step.sampled[is_last])
        for request in step.finishing:
            request.notable = ANY_TOKEN

    def last_tokens(self, indexes: Column) -> list[int]:
        tokens: list[int] = self._table.columns.last_token[indexes].tolist()
        return tokens

    def note_start(self, step: Step) -> None:
        table = self._table.columns
        table.last_token[step.sampled] = np.arange(-1, -1 - len(step.sampled), -1)
        step.turn.encodes = step.encodes
        for request, _, length in step.encodes:
            if request.phase is not Phase.ENDED:  # else the step before has its end on record
                request.encoded_tokens += length
        if not (step.applied and step.turn.decision):
            return
        indexes = step.applied.pending.indexes
        codes = verdict_codes(step.applied.answer.plan.rows)
        changed = (table.verdict_code[indexes] != codes) & step.applied.pending.still_live(
            self._table
        )
        if np.count_nonzero(changed):
            table.verdict_code[indexes[changed]] = codes[changed]
            self._journal.note_verdicts(step.turn, changed, self._requests.by_number)
        for request, window in step.applied.hidden:
            if request.waits and table.verdict_code[request.index] != BEYOND_WINDOW:
                table.verdict_code[request.index] = BEYOND_WINDOW
                self._journal.note_hidden(step.turn, request, window)
        for request in step.applied.admitted:
            request.admitted_ns = step.turn.decision.at_ns
            step.turn.admissions.append(request)

    def project(self, running: Step) -> None:
        first_token_ns = self._table.columns.first_token_ns
        first_token_ns[running.sampled[first_token_ns[running.sampled] == 0]] = running.due_ns
        self.retire_finishing(running)

    def retire_finishing(self, step: Step) -> None:
        for request in step.finishing:
            if request.phase is Phase.RUNNING:
                self._requests.finish(request)

    def _evict(self, indexes: Column, plan: Plan) -> list[tuple[Account, bool]]:
        rows = (plan.rows.verdict == Verdict.PREEMPTED.value).nonzero()[0]
        victims = []
        for victim, row in zip(self._table.requests(indexes[rows]), rows.tolist(), strict=True):
            swap = bool(plan.rows.swap[row])
            self._requests.preempt(victim, swap)
            victims.append((victim.account, swap))
        return victims
