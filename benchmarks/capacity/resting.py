"""Spares vLLM's Scheduler the decodes about which it has nothing to decide.

vLLM walks its running requests in order. A decode that has only decodes ahead of it, needs no
new block and does not end gets one token whatever else happens, unless it is evicted. Such a
decode *rests*: it is left out of the call, with its slot and its token of budget. It catches up
when it wakes, and all wake for a step that might evict. `vllm_sweep.py --confirm` checks that a
run comes out the same to the nanosecond without this.
"""

from contextlib import contextmanager
from typing import NamedTuple

from workloads import BLOCK_SIZE

from kvplane.tools.traces.trace import FILLER


class _Rest(NamedTuple):
    since: int  # these three are step counts
    wakes: int
    ends: int


class RestingDecodes:
    def __init__(self, scheduler, final_length):
        self.context = 0  # tokens that the resting attend to in the next step
        self._scheduler, self._final_length = scheduler, final_length
        self._budget = scheduler.max_num_scheduled_tokens
        self._slots = scheduler.max_num_active_reqs
        self._rests = {}
        self._step = 0
        self._room_is_sure = False

    def __len__(self):
        return len(self._rests)

    @contextmanager
    def left_out(self):
        """Inside, the scheduler sees only the requests that are awake."""
        scheduler, rests, step = self._scheduler, self._rests, self._step
        everyone = scheduler.running
        due = [r for r in everyone if r not in rests or rests[r].wakes <= step]
        if rests and len(due) < 2:  # vLLM lifts the chunk cap for a request that is alone
            due = [r for r in everyone if r is everyone[0] or r in due]
        self._wake(due)
        if not self._room_is_sure and self._most_blocks(due) > self._free_blocks():
            self._wake(everyone)
            for request in everyone:
                scheduler.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
            due = everyone
        self._room_is_sure = False
        scheduler.running = list(due)
        scheduler.max_num_scheduled_tokens = self._budget - len(rests)
        scheduler.max_num_active_reqs = self._slots - len(rests)
        yield
        awake = scheduler.running
        if not rests:
            everyone = awake
        elif awake != due:
            everyone = [r for r in everyone if r in rests or not r.is_finished()]
            everyone += [r for r in awake if r not in due]
        scheduler.running = everyone
        self._advance(1)
        self._put_to_rest(awake)

    def steps_with_no_news(self):
        """How many steps can pass before a request is about to end or the pool might run out."""
        if len(self._rests) < len(self._scheduler.running):
            return 0
        room = self._free_blocks() // len(self._rests) * BLOCK_SIZE - 1
        return min(room, min(rest.ends for rest in self._rests.values()) - self._step)

    def skip(self, steps):
        """vLLM allocates the blocks of these steps in its next call, before it admits anyone."""
        self._advance(steps)
        self._room_is_sure = steps > 0

    def _advance(self, steps):
        self._step += steps
        self.context += steps * len(self._rests)

    def _put_to_rest(self, awake):
        for request in awake:
            computed, known = request.num_computed_tokens, request.num_tokens
            decodes = computed + 1 == known > request.num_prompt_tokens
            if not decodes or len(self._rests) + 1 >= self._budget:
                return
            ends = self._step + self._final_length[request.request_id] - known - 1
            wakes = min(ends, self._step + -computed % BLOCK_SIZE)
            self._rests[request] = _Rest(self._step, wakes, ends)
            self.context += known

    def _wake(self, requests):
        for request in requests:
            if rest := self._rests.pop(request, None):
                if steps := self._step - rest.since:
                    request.append_output_token_ids([FILLER] * steps)
                    request.num_computed_tokens += steps
                self.context -= request.num_tokens

    def _most_blocks(self, requests):
        owed = (min(self._budget, r.num_tokens - r.num_computed_tokens) for r in requests)
        return sum(-(-tokens // BLOCK_SIZE) for tokens in owed)

    def _free_blocks(self):
        return self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
