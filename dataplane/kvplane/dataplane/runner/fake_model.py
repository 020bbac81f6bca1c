"""The model behind `--fake-step-ms`: it needs no weights and no torch, and only takes time."""

import time
from pathlib import Path

import numpy as np

from kvplane.contract.cost import DENSE
from kvplane.dataplane.models.implementation import config_for
from kvplane.dataplane.runner.encoder_room import EncoderRoom
from kvplane.dataplane.runner.interface import Batch, Copies, StepOutput
from kvplane.dataplane.runner.options import DTYPE_BYTES, ModelOptions, settle_dtype, with_kv_cache
from kvplane.dataplane.sampling.lookahead import along

_DEFAULT_POOL_TOKENS = 1 << 20


class FakeModel:
    """A token depends on the one before and its position, so no disturbance changes it."""

    block_bytes = 0
    shard_bytes = ()
    fp8_kv = False
    expert_permille = DENSE  # whatever the config says, since every step takes as long

    def __init__(self, folder: Path, block_size: int, step_ms: int, options: ModelOptions) -> None:
        config = with_kv_cache(config_for(folder, options), options)
        dtype = settle_dtype(options.dtype, config)  # it sets how many blocks a state takes
        self.vocab_size, self.eos_token_ids = config.vocab_size, config.eos_token_ids
        self.max_position_embeddings = config.longest_context
        self.footprint = config.footprint(block_size, DTYPE_BYTES[dtype])
        self.encoder_room = config.vision and EncoderRoom.of(config.vision, options, on_cpu=True)
        self.why_no_images = config.why_no_images
        self.description = f"no device: tokens are made up, in steps of {step_ms} ms"
        self.step_s = step_ms / 1000
        self._busy_until = 0.0  # with all that is queued
        self._sampled_at = 0.0
        self._output = StepOutput(tokens=[], counts=[])

    def blocks_in_free_memory(self, max_num_batched_tokens: int, max_num_seqs: int) -> int:
        footprint = self.footprint
        kv_blocks = _DEFAULT_POOL_TOKENS // footprint.block_size * len(footprint.windows)
        return kv_blocks + max_num_seqs * footprint.state_blocks

    def allocate(self, kv_blocks: int) -> None:
        """There is no KV."""

    def allocate_swap(self, gibibytes: float | None) -> int:
        return 0

    def warm_up(self, max_num_batched_tokens: int, max_num_seqs: int, max_model_len: int) -> None:
        """There is nothing to prepare."""

    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        """There is no KV."""

    def duplicate(self, copies: Copies) -> None:
        """There is no KV."""

    def kv_layout(self) -> str:
        return "no KV"

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return []

    def write_blocks(self, blocks: list[int], shards: list[bytes]) -> None:
        """There is no KV."""

    def forward(self, batch: Batch) -> None:
        self._busy_until = max(self._busy_until, time.monotonic()) + self.step_s

    def sample(self, batch: Batch) -> None:
        self._sampled_at = self._busy_until
        drawn = self._output.tokens
        lasts = [batch.token_ids[index] for index in batch.wanted()]
        lasts = [token if token >= 0 else drawn[-1 - token] for token in lasts]
        rows = [row for row, how in enumerate(batch.sampling) if how is not None]
        ends = [start + length for start, length in zip(batch.starts, batch.lengths, strict=True)]
        positions = [
            position
            for row in rows
            for position in range(ends[row] - batch.drafts.get(row, 0), ends[row] + 1)
        ]
        tokens = list(map(self.token_after, lasts, positions))
        checked = self._follow_grammars(batch, rows, tokens, positions) if batch.states else None
        self._output = StepOutput.of_draws(batch, tokens, checked=checked)

    def token_after(self, last: int, position: int) -> int:
        return (last * 31 + position * 7919) % self.vocab_size

    def collect(self) -> StepOutput:
        time.sleep(max(0.0, self._sampled_at - time.monotonic()))
        return self._output

    def _follow_grammars(
        self, batch: Batch, rows: list[int], tokens: list[int], positions: list[int]
    ) -> dict[int, int]:
        """Replace each token with one that its grammar allows. Return how far each draft can go."""
        drafts = batch.drafted()
        checked = {}
        first = 0
        for row in rows:
            draft = drafts.get(row, [])
            state = batch.states.get(row)
            if state and state.grammar:
                prospects = along(state, positions[first], draft)
                checked[row] = len(prospects) - 1
                for draw, prospect in enumerate(prospects, first):
                    mask = np.frombuffer(prospect.mask, np.uint8)
                    allowed = np.unpackbits(mask, bitorder="little")[: self.vocab_size].nonzero()[0]
                    if len(allowed):
                        tokens[draw] = int(allowed[tokens[draw] % len(allowed)])
            first += 1 + len(draft)
        return checked
