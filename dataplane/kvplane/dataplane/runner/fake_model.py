"""The model behind `--fake-step-ms`: it needs no weights and no torch, and only takes time."""

import time
from itertools import accumulate
from pathlib import Path

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.families.fields import Fields
from kvplane.dataplane.runner.interface import Batch, Copies

_DEFAULT_POOL_TOKENS = 1 << 20


class FakeModel:
    """A token depends on the one before and its position, so no disturbance changes it."""

    block_bytes = 0

    def __init__(
        self, folder: Path, block_size: int, step_ms: int, overrides: Fields | None = None
    ) -> None:
        config = read_config(folder, overrides)
        self.vocab_size, self.eos_token_ids = config.vocab_size, config.eos_token_ids
        self.max_position_embeddings = config.longest_context
        self.footprint = config.footprint(block_size)
        self.description = f"no device: tokens are made up, in steps of {step_ms} ms"
        self._step_s, self._done_at = step_ms / 1000, 0.0
        self._tokens: list[int] = []

    def blocks_in_free_memory(self, max_num_batched_tokens: int, max_num_seqs: int) -> int:
        return _DEFAULT_POOL_TOKENS // self.footprint.block_size * len(self.footprint.windows)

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

    def submit(self, batch: Batch) -> None:
        self._done_at = time.monotonic() + self._step_s
        ends, tokens = accumulate(batch.lengths), batch.token_ids
        self._tokens = [
            (tokens[end - 1] * 31 + (start + length) * 7919) % self.vocab_size
            for end, start, length, how in zip(
                ends, batch.starts, batch.lengths, batch.sampling, strict=True
            )
            if how is not None
        ]

    def collect(self) -> list[int]:
        time.sleep(max(0.0, self._done_at - time.monotonic()))
        return self._tokens
