"""How much of the node's time requests ask for, going by its step cost and by recent requests."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import PERMILLE, PS_PER_NS, pairs
from kvplane.contract.footprint import Column, Footprint
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.requests.request import Request

Floats = NDArray[np.float64]

_TYPICAL_OF = 64  # requests


class Demand(NamedTuple):
    """For each request."""

    prefill_ns: Floats
    decode_ns: Floats
    room: Floats  # the part of the slots or of the pool that it takes, whichever is more


@dataclass(slots=True)
class _Typical:
    """Running means."""

    requests: int = 0
    prompt_tokens: float = 1
    uncached_tokens: float = 1
    output_tokens: float = 1


class LivePrompts:
    """A hit on a prompt that is itself still waiting does not show in the prefix cache yet."""

    def __init__(self) -> None:
        self._newest: dict[bytes, int] = {}  # by a block's hash, the request that last had it

    def add(self, request: Request) -> int:
        """Return how many of its first blocks a live request has too."""
        hashes = request.account.hashes
        shared = bisect_left(hashes, True, key=lambda each: each not in self._newest)
        self._newest.update(dict.fromkeys(hashes, request.number))
        return shared

    def discard(self, request: Request) -> None:
        for each in request.account.hashes if self._newest else ():
            if self._newest.get(each) == request.number:
                del self._newest[each]


class Estimator:
    def __init__(self, meter: CostMeter, limits: Limits, footprint: Footprint) -> None:
        self._meter = meter
        self._limits = limits
        self._footprint = footprint
        self._typical: dict[int, _Typical] = defaultdict(_Typical)  # by class

    def learn(self, request: Request, class_index: int) -> None:
        """From a request that has ended with some output."""
        typical = self._typical[class_index]
        typical.requests += 1
        weight = 1 / min(typical.requests, _TYPICAL_OF)
        uncached_tokens = request.prompt_tokens - request.cached_tokens
        typical.prompt_tokens += weight * (request.prompt_tokens - typical.prompt_tokens)
        typical.uncached_tokens += weight * (uncached_tokens - typical.uncached_tokens)
        typical.output_tokens += weight * (request.output_tokens - typical.output_tokens)

    def uncached(self, class_index: int, prompt_tokens: int) -> int:
        """For an arrival, whose prompt has not been looked up yet."""
        typical = self._typical[class_index]
        return int(prompt_tokens * typical.uncached_tokens / typical.prompt_tokens)

    def demand(
        self,
        classes: Column,
        known: Column,
        owed: Column,
        to_encode: Column,
        most_output: Column,
        tpot_ns: Column,
    ) -> Demand:
        typical: Sequence[_Typical] = [self._typical[each] for each in range(classes.max() + 1)]
        outputs = np.minimum(most_output, np.array([t.output_tokens for t in typical])[classes])
        context = known + (outputs / 2).astype(np.int64)

        limits = self._limits
        cost = self._meter.cost
        room = np.maximum(self._footprint.held(context) / limits.kv_blocks, 1 / limits.max_num_seqs)
        # A step is no longer than its streams' pace, so its fixed cost comes that often.
        pace_ps = tpot_ns[classes] * float(PS_PER_NS) - cost.base_ps
        pace_ps = np.where((outputs > 1) & (pace_ps > cost.floor_ps), pace_ps, np.inf)

        def time_ns(tokens: Floats, other_ps: Floats, least_steps: Floats) -> Floats:
            """`other_ps` is all but the matrix products. A part of a step counts as that part."""
            steps = np.maximum(least_steps, (other_ps + cost.token_ps * tokens) / pace_ps)
            steps = np.clip(steps, tokens / limits.max_num_batched_tokens, tokens)
            at_floor_ps = cost.floor_ps * steps + cost.floor_token_ps * tokens
            if cost.expert_permille:
                per_step = np.divide(tokens, steps, out=np.zeros_like(steps), where=steps > 0)
                unread = (1 - cost.expert_permille / PERMILLE) ** per_step
                at_floor_ps -= cost.floor_ps * unread * steps
            products_ps = np.maximum(at_floor_ps, cost.token_ps * tokens)
            total_ps: Floats = cost.base_ps * steps + products_ps + other_ps
            return total_ps / PS_PER_NS

        prompt = owed.astype(np.float64)
        attention_ps = pairs(known - owed, owed).astype(np.float64) * cost.pair_ps
        prompt_ps = attention_ps + to_encode.astype(np.float64) * cost.encode_ps
        decoding_ps = outputs * (cost.sample_ps + cost.context_ps * context)
        prefill_ns = time_ns(prompt, prompt_ps, np.zeros_like(prompt))
        total_ns = time_ns(prompt + outputs, prompt_ps + decoding_ps, outputs * room)
        return Demand(prefill_ns, total_ns - prefill_ns, room)
