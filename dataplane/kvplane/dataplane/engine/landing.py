"""A step has landed: its tokens go to their requests, and end some of them."""

from itertools import chain, count, repeat

import numpy as np

from kvplane.dataplane.engine.images import Encoding
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import BAD_GRAMMAR, Phase, Request
from kvplane.dataplane.engine.step import Step
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.runner.interface import StepOutput

NOT_NUMBERS = "The model's logits were not numbers. Try --dtype float32 or bfloat16."
NOT_ENCODED = "An image could not be encoded, and the node's log says why. Try again."


class Lander:
    def __init__(self, requests: LiveRequests, encoding: Encoding) -> None:
        self._requests = requests
        self._table = requests.table
        self._ledger = requests.ledger
        self._encoding = encoding

    def accept(self, step: Step, output: StepOutput) -> None:
        """Give each request its tokens, up to the one that ends it."""
        turn = step.turn
        for row in output.unencoded:
            self._fail(step.requests[row], NOT_ENCODED, turn)
        for row in output.failed:
            self._fail(step.requests[row], NOT_NUMBERS, turn)
        for row, logprobs in output.prompt_logprobs.items():
            so_far = step.requests[row].prompt_logprobs
            assert so_far is not None
            so_far += logprobs
        owners = step.requests
        indexes = step.indexes
        if output.counts.count(1) < len(owners):
            owners = list(chain.from_iterable(map(repeat, owners, output.counts)))
            indexes = indexes.repeat(output.counts)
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

    def _fail(self, request: Request, why: str, turn: Turn) -> None:
        if request.phase is not Phase.ENDED:
            self._requests.end(request, Outcome.ERROR, why, turn)
        self._ledger.distrust(request.account)
        self._encoding.distrust(request)
        self._requests.upset()

    def _judge(self, request: Request, token: int, logprobs: Logprobs | None, step: Step) -> None:
        """Take a closer look at a request's newest token."""
        if logprobs:
            step.turn.logprobs.setdefault(request.id, []).append(logprobs)
        if request.first_token_ns is None:
            self._note_first_token(request, step)
        if outcome := request.take(token):
            detail = BAD_GRAMMAR if outcome is Outcome.REFUSED else ""
            self._ledger.settle(request.account)  # so that the cache has all of its output
            self._requests.end(request, outcome, detail, step.turn)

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
            reach = table.known[request.index] - request.prompt_tokens
            if step.batch.drafts:  # a resumed request may have one with its first token here
                reach += step.batch.drafts.get(step.requests.index(request), 0)
            goes_on = reach < request.submission.max_tokens
            if goes_on and not (request.sampler_state or request.hits_stop_string):
                request.notable = request.submission.stop_token_ids
