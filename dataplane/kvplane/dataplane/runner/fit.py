"""What a model needs of a GPU's memory, and what is left for requests, from its config alone."""

from dataclasses import dataclass, replace

import msgspec

from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.shard import footprint_of, split
from kvplane.dataplane.runner import memory
from kvplane.dataplane.runner.encoder_room import EncoderRoom
from kvplane.dataplane.runner.options import DTYPE_BYTES, ModelOptions, settle_dtype


@dataclass(frozen=True)
class Budget:
    """Bytes are those of the worker that has room for the fewest blocks, since it sets the pool."""

    dtype: str
    kv_cache_dtype: str
    usable_bytes: int
    weight_bytes: int
    activation_bytes: int
    kv_bytes_per_token: int  # in every layer, so before any window has moved
    block_bytes: int
    encoder_bytes: int = 0  # a vision tower's weights, its activations and its cache

    @property
    def bytes_beside_kv(self) -> int:
        return self.weight_bytes + self.activation_bytes + self.encoder_bytes

    @property
    def kv_blocks(self) -> int:
        return (self.usable_bytes - self.bytes_beside_kv) // self.block_bytes


@dataclass(frozen=True)
class Gpus:
    """The flags of the same names."""

    options: ModelOptions
    memory: int
    block_size: int
    max_num_batched_tokens: int
    max_num_seqs: int
    draft_model: ModelConfig | None = None

    def budget(self, config: ModelConfig) -> Budget:
        dtype = settle_dtype(self.options.dtype, config)
        size = DTYPE_BYTES[dtype]
        draws = self.options.most_draws(self.max_num_batched_tokens, self.max_num_seqs)
        budgets = [
            Budget(
                dtype=dtype,
                kv_cache_dtype="fp8" if config.fp8_kv else dtype,
                usable_bytes=int(self.memory * self.options.gpu_memory_utilization),
                weight_bytes=shard.weight_bytes(size),
                activation_bytes=memory.step_bytes(
                    shard.config,
                    config.vocab_size,
                    self.max_num_batched_tokens,
                    self.max_num_seqs,
                    draws,
                ),
                kv_bytes_per_token=memory.kv_bytes(shard.config, size),
                block_bytes=memory.block_bytes(shard.config, self.block_size, size),
                encoder_bytes=0 if shard.worker else self._encoder_bytes(config, size),
            )
            for shard in split(config, self.options.tensor_parallel_size)
        ]
        if self.draft_model:
            budgets[0] = self._with_draft_model(budgets[0], self.draft_model, config)
        return min(budgets, key=lambda budget: budget.kv_blocks)

    def _encoder_bytes(self, config: ModelConfig, size: int) -> int:
        if config.vision is None:
            return 0
        room = EncoderRoom.of(config.vision, self.options, on_cpu=False)
        return room.weight_bytes(size) + room.activation_bytes(size) + room.cache_bytes(size)

    def _with_draft_model(self, budget: Budget, draft: ModelConfig, target: ModelConfig) -> Budget:
        size = DTYPE_BYTES[settle_dtype(self.options.dtype, draft)]
        tokens = self.max_num_batched_tokens
        rows = min(tokens, self.max_num_seqs)
        activations = memory.step_bytes(draft, draft.vocab_size, tokens, rows, draws=rows)
        side_bytes = memory.side_bytes(draft, self.block_size, size)
        groups = len(target.cache_map.groups.windows)
        return replace(
            budget,
            weight_bytes=budget.weight_bytes + split(draft, 1)[0].weight_bytes(size),
            activation_bytes=budget.activation_bytes + activations,
            kv_bytes_per_token=budget.kv_bytes_per_token + groups * side_bytes // self.block_size,
            block_bytes=budget.block_bytes + side_bytes,
        )

    def footprint(self, config: ModelConfig) -> Footprint:
        shards = split(config, self.options.tensor_parallel_size)
        return footprint_of(
            shards, self.block_size, DTYPE_BYTES[settle_dtype(self.options.dtype, config)]
        )

    def blocks_for(self, config: ModelConfig, tokens: int) -> int:
        return self.footprint(config).blocks(tokens, self.max_num_batched_tokens)

    def requests(self, config: ModelConfig, tokens: int) -> int:
        """How many requests of a length the pool holds, with each at its peak."""
        return max(0, self.budget(config).kv_blocks) // self.blocks_for(config, tokens)

    def max_model_len(self, config: ModelConfig) -> int:
        blocks = self.budget(config).kv_blocks
        longest = config.longest_context
        footprint = self.footprint(config)
        return footprint.most_tokens(blocks, self.max_num_batched_tokens, longest)


def without_windows(config: ModelConfig) -> ModelConfig:
    """The model as an engine sees it that keeps every token's KV in every layer."""
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, window=FULL_ATTENTION))
        if isinstance(layer.mixer, Attention)
        else layer
        for layer in config.layers
    )
    return msgspec.structs.replace(config, layers=layers)
