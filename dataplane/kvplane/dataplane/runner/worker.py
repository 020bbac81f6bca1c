"""One device's part of a model: its weights, its KV cache and its part of each step.

Every worker gets the same calls in the same order, with the same block ids.
"""

import atexit
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.implementation import TransformersConfig, config_for
from kvplane.dataplane.models.layers import cache_dtype, forward_pass
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.checkpoint import ReadTensor, as_stored, open_checkpoint
from kvplane.dataplane.models.weights.dummy import dummy_weights
from kvplane.dataplane.models.weights.shard import footprint_of, split
from kvplane.dataplane.runner import collectives, memory, profiling
from kvplane.dataplane.runner.backend import (
    choose_device,
    choose_dtype,
    choose_kernels,
    choose_tower_dtype,
)
from kvplane.dataplane.runner.encoder_room import EncoderRoom
from kvplane.dataplane.runner.image_spans import spans_of
from kvplane.dataplane.runner.interface import Batch, Copies
from kvplane.dataplane.runner.options import ModelOptions, check_speculation, with_kv_cache
from kvplane.dataplane.runner.remote_workers import StepTooLargeError
from kvplane.dataplane.sampling.sampler import SCORED_AT_ONCE, Sampler
from kvplane.kernels.host import free_memory, usable_threads
from kvplane.kernels.interface import BLOCK_AXIS, BLOCKS_PER_COPY
from kvplane.kernels.layout import Layout

if TYPE_CHECKING:
    from kvplane.dataplane.runner.encoder import Encoder

log = logging.getLogger(__name__)

SUPPRESSED_LOGIT = -10_000.0
"""It is finite, since a prompt may have such a token and ask for its logprob."""


class Worker:
    def __init__(
        self, folder: Path, options: ModelOptions, block_size: int, index: int, drafts: bool = False
    ) -> None:
        """With `drafts` it holds a draft model, whose logits go to the target's sampler."""
        self.whole = config_for(folder, options)
        self._ours = not isinstance(self.whole, TransformersConfig)
        if self._ours and options.load_format != "dummy":
            self.whole = as_stored(self.whole, folder, quiet=index > 0)
        self.whole = with_quantisation(self.whole, options.quantization)
        self.whole = with_kv_cache(self.whole, options)
        check_speculation(self.whole, options)
        self.dtype = choose_dtype(options.dtype, self.whole)
        self._cache_dtype = cache_dtype(self.whole, self.dtype)
        self.device = _device_of(index, options)
        self._folder = folder
        self._options = options
        self._shards = split(self.whole, options.tensor_parallel_size)
        self._shard = self._shards[index]
        self.footprint = footprint_of(self._shards, block_size, self.dtype.itemsize)
        self._config = _as_computed_in(self.dtype, self._shard.config)
        self._block_bytes = memory.block_bytes(self._config, block_size, self.dtype.itemsize)
        self._drafts = drafts
        self._draft_model: Worker | None = None
        self._cache: Tensor | None = None
        self._swap_space = torch.empty(0)
        self._tower_dtype = choose_tower_dtype(self.dtype, self.device)
        self.encoder: Encoder | None = None
        self.encoder_room: EncoderRoom | None = None
        if self.whole.vision and index == 0:
            on_cpu = self.device.type == "cpu"
            self.encoder_room = EncoderRoom.of(self.whole.vision, options, on_cpu=on_cpu)

    def check_weights_fit(self) -> None:
        """On a CPU, running out of memory would kill the process without a word."""
        on_cpu = self.device.type == "cpu"
        shards = self._shards if on_cpu else [self._shard]
        needed = sum(shard.weight_bytes(self.dtype.itemsize) for shard in shards)
        if self.encoder_room:
            needed += self.encoder_room.weight_bytes(self._tower_dtype.itemsize)
        free = free_memory() if on_cpu else self._free_bytes()
        if needed > free:
            splits = self._ours and not on_cpu
            cure = "a larger --tensor-parallel-size" if splits else "a smaller model"
            rounds = self._ours and not self.whole.formats
            raise UserError(
                f"The weights take {needed / 2**20:,.0f} MiB, but {self.device} has "
                f"{free / 2**20:,.0f} MiB free. Free some memory, or choose "
                f"{'--dtype bfloat16' if self.dtype == torch.float32 else cure}"
                f"{', or --quantization int8' if rounds else ''}"
                f"{', or --language-model-only' if self.encoder_room else ''}."
            )

    def load(self) -> tuple[str, int]:
        """Return the back end's description and the bytes of a block."""
        torch.set_num_threads(usable_threads())
        if self.encoder_room:
            self._load_encoder(self.encoder_room)
        description = self._load_ours() if self._ours else self._load_through_transformers()
        self.sampler = Sampler(self._kernels, self.whole.vocab_size)  # Only worker 0 uses its own.
        return description, self._block_bytes

    def _load_encoder(self, room: EncoderRoom) -> None:
        # Here, since importing transformers' models takes seconds.
        from kvplane.dataplane.models.vision.loading import NoTowerError, load_tower
        from kvplane.dataplane.runner.encoder import Encoder

        folder = None if self._options.load_format == "dummy" else self._folder
        try:
            tower = load_tower(room.vision, folder, self._tower_dtype, self.device)
        except NoTowerError as error:
            log.warning("The model takes no images. %s", error)
            self.whole = self.whole.text_only(str(error))
            self.encoder_room = None
        else:
            self.encoder = Encoder(room.vision, tower)
            if room.budget < room.vision.most_tokens:
                log.warning(
                    "An image can have %d tokens, and those of over %d will be refused. Have "
                    "pictures scaled down with --mm-processor-kwargs (Qwen3.5's max_pixels), or "
                    "raise --max-num-encoder-input-tokens",
                    room.vision.most_tokens,
                    room.budget,
                )

    def _load_through_transformers(self) -> str:
        # Here, since importing transformers' models takes seconds.
        from kvplane.dataplane.runner import through_transformers

        assert isinstance(self.whole, TransformersConfig)
        self._kernels, self._program = through_transformers.load(
            self._folder,
            self.whole,
            self._options,
            device=self.device,
            dtype=self.dtype,
            block_size=self.footprint.block_size,
        )
        return f"transformers, with attention on {self._kernels.description}"

    def _load_ours(self) -> str:
        all_reduce = collectives.all_reduce if len(self._shards) > 1 else None
        kernels = choose_kernels(
            self._options.kernels,
            self.device,
            self._config,
            self.dtype,
            self.footprint.block_size,
            self._options.enforce_eager,
        )
        with self._open_weights() as read:
            operations = forward_pass(self._config, read, kernels, all_reduce)
        torch.set_num_threads(kernels.torch_threads)
        self._kernels = kernels
        self._program = kernels.prepare(operations)
        return kernels.description

    def join(self, rendezvous: str) -> None:
        # Later than the watch on heartbeats, which can say which worker is at fault.
        timeout_s = 2 * self._options.distributed_timeout_seconds
        collectives.join(rendezvous, self._shard.worker, len(self._shards), self.device, timeout_s)
        # NCCL cannot shut down while a graph holds one of its operations.
        atexit.register(self._program.release)

    def share_device(self, draft_model: "Worker") -> None:
        """From now on, leave room for its steps, and for its KV beside each block."""
        self._draft_model = draft_model

    @property
    def side_bytes(self) -> int:
        """What the draft model keeps beside a block."""
        if not (draft := self._draft_model):
            return 0
        return memory.side_bytes(draft._config, self.footprint.block_size, draft.dtype.itemsize)

    def affordable_blocks(self, tokens: int, rows: int) -> int:
        """The pool that leaves room for a step of so many tokens and rows."""
        block_bytes = self._block_bytes + self.side_bytes
        if self._options.kv_cache_memory_bytes is not None:
            return self._options.kv_cache_memory_bytes // block_bytes
        spare = self._free_bytes() - self._step_bytes(tokens, rows) - self._encoder_bytes()
        if self._draft_model:
            spare -= self._draft_model._step_bytes(tokens, rows)
        if self.device.type == "cpu":
            pool = spare * memory.HOST_POOL_FRACTION / self._options.nodes_on_host
        else:
            total = torch.cuda.mem_get_info(self.device)[1]
            pool = spare - total * (1 - self._options.gpu_memory_utilization)
        return int(max(0, pool)) // block_bytes

    def allocate(self, kv_blocks: int) -> None:
        """Reserve the pool. On a CPU, a page costs memory only once a token is written to it."""
        self._cache = None
        free = self._free_bytes()
        block_bytes = self._block_bytes + self.side_bytes
        size = kv_blocks * block_bytes
        need = f"{kv_blocks} KV blocks take {size / 2**20:,.0f} MiB"
        flag = "--kv-blocks"
        most = free // block_bytes
        if kv_blocks == (self._options.kv_cache_memory_bytes or 0) // block_bytes:
            flag = "--kv-cache-memory-bytes"
            most = free
        if size > free:
            raise SettingsError(
                f"{need}, but {self.device} has {free / 2**20:,.0f} MiB free. Lower {flag} "
                f"to under {most}, or leave it out to have the pool fitted."
            )
        try:
            shape = self._cache_shape(kv_blocks)
            self._cache = torch.empty(shape, dtype=self._cache_dtype, device=self.device)
        except RuntimeError as error:
            raise SettingsError(
                f"{need}, which {self.device} refuses to allocate. Lower {flag}."
            ) from error

    def allocate_swap(self, blocks: int) -> None:
        try:
            self._swap_space = self._kernels.swap_space(
                self._cache_shape(blocks), self._cache_dtype
            )
        except RuntimeError as error:
            raise SettingsError(
                f"The host refuses to pin {blocks * self._block_bytes / 2**20:,.0f} MiB of swap "
                f"space ({error}). Lower --swap-space, or set it to 0."
            ) from error

    def warm_up(self, tokens: int, rows: int, context: int) -> None:
        """On a GPU, make the buffers and graphs for steps up to this size, and run the largest."""
        assert self._cache is not None, "a warm-up before allocate"
        samples = self._shard.worker == 0 and not self._drafts
        draws = self._most_draws(tokens, rows)
        table_width = -(-context // self.footprint.block_size)
        self._program.reserve(tokens, rows, table_width, samples=max(SCORED_AT_ONCE, draws))
        try:
            self.sampler.reserve(rows if samples else 0)
            if not self._program.preallocates:
                return
            batch = profiling.largest_step(
                self.footprint, self.whole.vocab_size, tokens, rows, draws
            )
            logits = self.logits(batch)
            if samples:
                self.sampler.draw(logits, batch).wait()
            if self.encoder and self.encoder_room:
                self.encoder.run_largest_call(self.encoder_room.budget)
            self._program.capture_graphs(self._cache)  # last: a step that grows buffers drops them
        except RuntimeError as error:
            if not profiling.is_out_of_memory(error):
                raise
            raise StepTooLargeError(
                f"The largest step does not fit beside the weights and a KV pool of "
                f"{self._cache.nbytes / 2**20:,.0f} MiB on {self.device}. Lower "
                f"{'--max-num-encoder-input-tokens, ' if self.encoder else ''}"
                "--max-num-batched-tokens or --max-num-seqs, or the flag that sizes the pool."
            ) from error

    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        assert self._cache is not None, "a swap before allocate"
        self._kernels.copy_blocks(self._cache, self._swap_space, outgoing)
        self._kernels.copy_blocks(self._swap_space, self._cache, incoming)
        wait = self._kernels.fence()
        wait()  # The engine times this call, to weigh swap and recompute.

    def duplicate(self, copies: Copies) -> None:
        assert self._cache is not None, "a copy before allocate"
        self._kernels.copy_blocks(self._cache, self._cache, copies)

    def kv_layout(self) -> str:
        """All that says what a block's bytes mean."""
        kernels = type(self._kernels).__name__
        return f"{kernels} {self.dtype} {self._cache_dtype} {self._cache_shape(1)}"

    def read_blocks(self, blocks: list[int]) -> bytes:
        by_block = self._bytes_by_block()
        parts = (by_block[some].cpu().contiguous().numpy() for some in self._by_few(blocks))
        return b"".join(part.data for part in parts)

    def write_blocks(self, blocks: list[int], data: bytes) -> None:
        by_block = self._bytes_by_block()
        received = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        parts = torch.split(received.view(-1, *by_block.shape[1:]), BLOCKS_PER_COPY)
        for some, part in zip(self._by_few(blocks), parts, strict=True):
            by_block[some] = part.to(self.device)

    def logits(self, batch: Batch, drawn: Tensor | None = None) -> Tensor:
        """Run a step. Worker 0 gets the logits of the whole vocabulary.

        The token id -1 - r stands for `drawn[r]`, a token of the step before that is still on the
        device. Only worker 0 is given `drawn`.
        """
        assert self._cache is not None, "a step before allocate"
        vision = self._config.vision
        layout = Layout.of(
            batch.token_ids,
            batch.starts,
            batch.lengths,
            batch.block_tables,
            batch.wanted(),
            self.footprint.block_size,
            self.footprint.windows,
            states=batch.state_tables,
            checkpoints=batch.checkpoints,
            spans=spans_of(batch, self.encoder.embeddings if self.encoder else None),
            image_token_id=vision.stand_in_token if vision else 0,
        )
        if vision and layout.images and layout.images.cut:
            assert not vision.whole_spans, "a chunk that ends inside a whole span"
        assert layout.token_ids.max() < self.whole.vocab_size, "a token outside the vocabulary"
        rows = layout.drawn_rows
        drawn = self._drawn_by_worker_0(drawn, rows) if rows else None
        logits = self._program(layout, self._cache, drawn)
        if len(self._shards) > 1:
            logits = collectives.gather_columns(logits, [s.config.vocab_size for s in self._shards])
        if self._shard.worker == 0:
            for token in self.whole.suppress_tokens:
                logits[:, token].fill_(SUPPRESSED_LOGIT)
        return logits

    def _drawn_by_worker_0(self, drawn: Tensor | None, rows: int) -> Tensor:
        if self._shard.worker > 0:
            drawn = torch.empty(rows, dtype=torch.int64, device=self.device)
        assert drawn is not None, "a negative token id, and no drawn tokens"
        assert rows <= len(drawn), "a token that was not drawn"
        if len(self._shards) > 1:
            collectives.broadcast(drawn[:rows])
        return drawn

    def _open_weights(self) -> AbstractContextManager[ReadTensor]:
        if self._options.load_format == "dummy":
            return nullcontext(dummy_weights(self._shard, self.dtype, self.device))
        return open_checkpoint(self._folder, self._shard, self.dtype, self.device)

    def _bytes_by_block(self) -> Tensor:
        assert self._cache is not None, "a copy before allocate"
        return self._cache.view(torch.uint8).movedim(BLOCK_AXIS, 0)

    def _by_few(self, blocks: list[int]) -> tuple[Tensor, ...]:
        """A gather is a temporary that the pool's sizing does not count."""
        return torch.split(torch.tensor(blocks, device=self.device), BLOCKS_PER_COPY)

    def _cache_shape(self, blocks: int) -> tuple[int, ...]:
        return self._config.cache_map.shape(blocks, self.footprint.block_size)

    def _free_bytes(self) -> int:
        if self.device.type == "cpu":
            return free_memory() // len(self._shards)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def _step_bytes(self, tokens: int, rows: int) -> int:
        """An upper estimate of what the largest step takes besides weights and cache."""
        if self._program.preallocates:
            size = profiling.bytes_taken(self.device, lambda: self._run_largest_step(tokens, rows))
            self._program.release()
            return size
        draws = self._most_draws(tokens, rows)
        size = memory.step_bytes(self._config, self.whole.vocab_size, tokens, rows, draws)
        return size + self._program.context_bytes(tokens, self.whole.longest_context)

    def _encoder_bytes(self) -> int:
        """Of its cache, and of its largest call unless that is measured with the largest step."""
        if self.encoder_room is None:
            return 0
        size = self.encoder_room.cache_bytes(self._tower_dtype.itemsize)
        if not self._program.preallocates:
            size += self.encoder_room.activation_bytes(self._tower_dtype.itemsize)
        return size

    def _most_draws(self, tokens: int, rows: int) -> int:
        return min(tokens, rows) if self._drafts else self._options.most_draws(tokens, rows)

    def _run_largest_step(self, tokens: int, rows: int) -> None:
        self._cache = torch.zeros(self._cache_shape(1), dtype=self._cache_dtype, device=self.device)
        self.warm_up(tokens, rows, self.whole.longest_context)


def _as_computed_in(dtype: torch.dtype, config: ModelConfig) -> ModelConfig:
    """transformers rounds the embeddings' scale to the dtype, which moves it by up to 0.4%."""
    scale = torch.tensor(config.traits.embedding_scale, dtype=dtype).item()
    return replace(config, traits=replace(config.traits, embedding_scale=scale))


def _device_of(index: int, options: ModelOptions) -> torch.device:
    """On GPUs, the workers take consecutive ones."""
    device = choose_device(options.device, options.kernels)
    workers = options.tensor_parallel_size
    if device.type == "cpu":
        return device
    first = device.index or 0
    present = torch.cuda.device_count()
    if first + workers > present:
        raise SettingsError(
            f"--tensor-parallel-size {workers} needs GPUs {first} to {first + workers - 1}, "
            f"but torch sees {present}. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(first + index)
    return torch.device("cuda", first + index)
