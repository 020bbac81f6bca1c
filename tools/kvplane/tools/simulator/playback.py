"""Stand-ins for recorded requests: token ids that share blocks exactly where the real ones did."""

from statistics import median_low

import numpy as np

from kvplane.contract.cost import StepCost
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.runner.interface import Batch
from kvplane.tools.simulator.simulated_model import STOP_TOKENS, TimedModel, stand_in
from kvplane.tools.simulator.simulator import COMPLETED
from kvplane.tools.simulator.traffic import Recorded, Traffic, name_of
from kvplane.tools.traces.trace import END, FIRST_PROMPT_TOKEN

# Ids below this come from hashes. Each request has one of its own above it, for all the rest.
_SHARED_IDS = 2**30


class Playback(TimedModel):
    """A model that gives each request its recorded output. The seed says which request it is."""

    def __init__(self, traffic: Traffic, cost: StepCost, block_size: int) -> None:
        super().__init__(cost, block_size, traffic.node.windows)
        self._traffic = traffic
        self._recorded_block = traffic.node.block_size
        records = [each.record for each in traffic.requests]
        typical = median_low([r.output_tokens for r in records if r.outcome in COMPLETED] or [0])
        self._scripts = [self._script(each, typical) for each in traffic.requests]

    def submission(self, index: int, arrived_ns: int, max_model_len: int) -> Submission:
        record = self._traffic.requests[index].record
        tokens = np.full(record.prompt_tokens + record.earlier_tokens, _own_id(index), np.int32)
        known = np.repeat(self._scripts[index][0], self._recorded_block)[: len(tokens)]
        tokens[: len(known)] = known
        shift_ns = arrived_ns - record.arrived_ns
        first_token_ns = record.first_token_ns or record.arrived_ns  # only an end has it
        max_tokens = record.max_tokens
        if record.prompt_tokens + max_tokens == self._traffic.node.max_model_len:
            # It asked for all the room there was, as a client does that names no limit.
            max_tokens = max(1, min(max_tokens, max_model_len - record.prompt_tokens))
        return Submission(
            id=name_of(record.id, record.attempt),
            prompt=tokens[: record.prompt_tokens].tobytes(),
            max_tokens=max_tokens,
            arrived_ns=arrived_ns,
            sampling=SamplingParams(seed=index, prompt_logprobs=0 if record.skips_cache else None),
            stop_token_ids=STOP_TOKENS,
            priority=record.priority,
            tenant=record.tenant,
            cache_scope="",  # the hashes have told the scopes apart already
            images=tuple(stand_in(span.start, span.length, span.image) for span in record.images),
            attempt=record.attempt,
            output=tokens[record.prompt_tokens :].tobytes(),
            first_token_ns=first_token_ns + shift_ns if record.earlier_tokens else None,
        )

    def draw(self, batch: Batch) -> list[int]:
        rows = zip(batch.starts, batch.lengths, batch.sampling, strict=True)
        return [self.token(how, start + size) for start, size, how in rows if how]

    def token(self, sampling: SamplingParams, position: int) -> int:
        index = sampling.seed
        ids, stops_at = self._scripts[index]
        if position + 1 == stops_at:
            return END
        block = position // self._recorded_block
        return ids[block] if block < len(ids) else _own_id(index)

    @staticmethod
    def _script(recorded: Recorded, typical_output: int) -> tuple[list[int], int | None]:
        """An id for each known block, and the length at which the model stops, if it does."""
        record = recorded.record
        output = None
        if record.outcome == Outcome.STOP:
            output = record.output_tokens
        elif record.outcome in (Outcome.SHED, Outcome.EXPIRED) and typical_output:
            output = max(record.output_tokens + 1, typical_output)  # nobody knows the real one
        ids = (recorded.hashes % _SHARED_IDS + FIRST_PROMPT_TOKEN).tolist()
        return ids, output and record.prompt_tokens + output


def _own_id(index: int) -> int:
    return FIRST_PROMPT_TOKEN + _SHARED_IDS + index
