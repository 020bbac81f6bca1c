"""Turns batches into tokens, on one worker or several. Worker 0 is here, and alone samples."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvplane.common.errors import SettingsError
from kvplane.dataplane.drafting.draft_model import DraftModel
from kvplane.dataplane.drafting.options import blaming_draft_model
from kvplane.dataplane.models.weights.shard import formats_in_words
from kvplane.dataplane.runner.image_spans import without_pixels
from kvplane.dataplane.runner.interface import Batch, Copies, StepOutput
from kvplane.dataplane.runner.options import ModelOptions, of_draft_model
from kvplane.dataplane.runner.prompt_passes import split_off_prompts
from kvplane.dataplane.runner.remote_workers import RemoteWorker, call
from kvplane.dataplane.runner.worker import Worker
from kvplane.dataplane.sampling.sampler import Draws, Scores
from kvplane.kernels.host import free_memory

DEFAULT_SWAP_GIB = {"cpu": 0, "cuda": 4}
"""For each worker. On a CPU, the memory serves better as part of the pool."""

_CHECKPOINTS_A_SLOT = 6  # of recurrent state: three for its request, and as many for ended ones


class _PromptScores(NamedTuple):
    rows: list[int]  # of the batch, for each score
    scores: Scores


class _Encoded(NamedTuple):
    duration_ns: int = 0  # 0 on a GPU, where the work is only queued
    failed_rows: Sequence[int] = ()


_NOTHING_ENCODED = _Encoded()


class _Forwarded(NamedTuple):
    logits: Tensor
    prompt_scores: list[_PromptScores]
    encoded: _Encoded


class ModelRunner:
    def __init__(
        self,
        folder: Path,
        *,
        block_size: int = 16,
        remotes: Sequence[RemoteWorker] = (),
        draft_folder: Path | None = None,
        **options: Any,
    ) -> None:
        """`options` are the fields of ModelOptions, and `remotes` are the workers from 1 on."""
        self._options = ModelOptions(**options)
        assert len(remotes) == self._options.tensor_parallel_size - 1
        self._worker = Worker(folder, self._options, block_size, index=0)
        self._remotes = remotes
        self._ask("check_weights_fit")
        back_ends, block_bytes = zip(*self._ask("load"), strict=True)
        if remotes:
            for remote in remotes:
                remote.patience_s = self._options.distributed_timeout_seconds
            self._require_alike(back_ends)
            self._ask("join", remotes[0].rendezvous)
        self._sampler = self._worker.sampler
        self.draft_model = self._load_draft_model(draft_folder) if draft_folder else None
        self._forwarded: _Forwarded | None = None
        self._draws: Draws | None = None
        self._prompt_scores: list[_PromptScores] = []  # of the step that `_draws` is of
        self._encoded = _NOTHING_ENCODED  # likewise

        config = self._worker.whole
        device = self._worker.device
        self.vocab_size = config.vocab_size
        self.max_position_embeddings = config.longest_context
        self.eos_token_ids = config.eos_token_ids
        self.expert_permille = config.expert_permille
        self.encoder_room = self._worker.encoder_room
        self.why_no_images = config.why_no_images
        self._whole_spans = config.vision is not None and config.vision.whole_spans
        self.on_cpu = device.type == "cpu"
        self.footprint = self._worker.footprint
        self.shard_bytes: Sequence[int] = block_bytes
        self.block_bytes: int = sum(block_bytes) + self._worker.side_bytes
        place = f"{len(remotes) + 1} {device.type} workers" if remotes else device
        dtype = str(self._worker.dtype).removeprefix("torch.")
        self.fp8_kv = config.fp8_kv
        kv = " with FP8 KV" if config.fp8_kv else ""
        weights = f", weights {formats_in_words(config)}" if config.formats else ""
        self.description = f"{place}, {dtype}{kv}{weights}, {back_ends[0]}"

    def blocks_in_free_memory(self, max_num_batched_tokens: int, max_num_seqs: int) -> int:
        """A safe pool. Unless its bytes are given, no more than the longest requests can fill."""
        fitting: int = min(self._ask("affordable_blocks", max_num_batched_tokens, max_num_seqs))
        given = self._options.kv_cache_memory_bytes
        if given is None:
            longest = self.footprint.blocks(self.max_position_embeddings, max_num_batched_tokens)
            checkpoints = _CHECKPOINTS_A_SLOT * self.footprint.state_blocks
            return min(fitting, max_num_seqs * (longest + checkpoints))
        if fitting < 1:
            raise SettingsError(
                f"--kv-cache-memory-bytes is {given}, which holds no KV block of "
                f"{self.block_bytes} bytes. Raise it, or leave it out to have the pool fitted."
            )
        return fitting

    def allocate(self, kv_blocks: int) -> None:
        if kv_blocks < 1:
            raise SettingsError(f"--kv-blocks is {kv_blocks}. It must be at least 1.")
        self._ask("allocate", kv_blocks)
        if self.draft_model:
            self.draft_model.allocate(kv_blocks)

    def allocate_swap(self, gibibytes: float | None) -> int:
        """Reserve swap space in host memory, for all workers together, and return its blocks."""
        free = free_memory()
        if gibibytes is None:
            default = DEFAULT_SWAP_GIB[self._worker.device.type] * (len(self._remotes) + 1)
            gibibytes = min(default, free / 2**31)
        size = int(gibibytes * 2**30)
        if size > free:
            raise SettingsError(
                f"--swap-space is {gibibytes:g} GiB, but the host has {free / 2**30:.1f} GiB free."
                " Lower it."
            )
        blocks = size // sum(self.shard_bytes)  # A draft model's KV is not swapped.
        self._ask("allocate_swap", blocks)
        return blocks

    def warm_up(self, max_num_batched_tokens: int, max_num_seqs: int, max_model_len: int) -> None:
        """Do now what the first requests would otherwise wait for."""
        self._ask("warm_up", max_num_batched_tokens, max_num_seqs, max_model_len)
        if self.draft_model:
            self.draft_model.warm_up(max_num_batched_tokens, max_num_seqs, max_model_len)

    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        call(self._remotes, "swap", outgoing, incoming)
        self._worker.swap(outgoing, incoming)

    def duplicate(self, copies: Copies) -> None:
        call(self._remotes, "duplicate", copies)
        self._worker.duplicate(copies)

    def kv_layout(self) -> str:
        return "; ".join(self._ask("kv_layout"))

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return self._ask("read_blocks", blocks)

    def write_blocks(self, blocks: list[int], shards: list[bytes]) -> None:
        for remote, shard in zip(self._remotes, shards[1:], strict=True):
            call([remote], "write_blocks", blocks, shard)
        self._worker.write_blocks(blocks, shards[0])

    def forward(self, batch: Batch) -> None:
        encoded = self._encode(batch)
        passes, rest = split_off_prompts(batch, whole_spans=self._whole_spans)
        prompt_scores = []
        for each in passes:
            logits = self.logits(each.batch)
            if each.rows:
                scores = self._sampler.score(logits, each.following, each.alternatives)
                prompt_scores.append(_PromptScores(rows=each.rows, scores=scores))
        self._forwarded = _Forwarded(
            logits=self.logits(rest), prompt_scores=prompt_scores, encoded=encoded
        )

    def sample(self, batch: Batch) -> None:
        assert self._forwarded is not None, "sample without forward"
        self._draws = self._sampler.draw(self._forwarded.logits, batch)
        self._prompt_scores = self._forwarded.prompt_scores
        self._encoded = self._forwarded.encoded
        self._forwarded = None

    def collect(self) -> StepOutput:
        assert self._draws is not None, "collect without sample"
        output = self._draws.wait()
        output.encode_ns = self._encoded.duration_ns
        output.unencoded += self._encoded.failed_rows
        for rows, scores in self._prompt_scores:
            for row, logprobs in zip(rows, scores.on_host(), strict=True):
                output.prompt_logprobs.setdefault(row, []).append(logprobs)
        return output

    def logits(self, batch: Batch) -> Tensor:
        """Run a step. The logits that the batch wants are good until the next one."""
        if not batch.lengths:
            return torch.empty(0, self.vocab_size, device=self._worker.device)
        if self._remotes:
            without_sampling = Batch(
                token_ids=batch.token_ids,
                starts=batch.starts,
                lengths=batch.lengths,
                block_tables=list(batch.block_tables),
                state_tables=list(batch.state_tables),
                checkpoints=batch.checkpoints,
                images=without_pixels(batch),
                scored=batch.wanted(),
            )
            call(self._remotes, "logits", without_sampling)
        return self._worker.logits(batch, drawn=self._draws.tokens if self._draws else None)

    def _encode(self, batch: Batch) -> _Encoded:
        if not (encoder := self._worker.encoder):
            return _NOTHING_ENCODED
        began_ns = time.monotonic_ns()
        encoder.update(batch.forgets, batch.encodes)
        is_done = batch.encodes and self._worker.device.type == "cpu"
        return _Encoded(
            duration_ns=time.monotonic_ns() - began_ns if is_done else 0,
            failed_rows=encoder.failed_rows(batch),
        )

    def _load_draft_model(self, folder: Path) -> DraftModel:
        config = self._options.speculative_config
        assert config is not None
        target = self._worker.footprint
        options = of_draft_model(self._options)
        threads = torch.get_num_threads()
        with blaming_draft_model(config.model):
            worker = Worker(folder, options, target.block_size, index=0, drafts=True)
            worker.check_weights_fit()
            worker.load()
        torch.set_num_threads(threads)  # as suits the target's back end
        self._worker.share_device(worker)
        return DraftModel(worker, target, self._sampler, config.num_speculative_tokens)

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of Worker on all workers at once, and return what each returns."""
        call(self._remotes, method, *arguments, answered=True)
        return [
            getattr(self._worker, method)(*arguments),
            *(remote.answer() for remote in self._remotes),
        ]

    def _require_alike(self, back_ends: Sequence[str]) -> None:
        """Back ends pad their buffers differently, so a sum over unlike workers would be wrong."""
        if len(set(back_ends)) > 1:
            raise SettingsError(
                f"The workers differ in their back ends: {'; '.join(back_ends)}. "
                "The log above says why. Name one that works on all with --kernels."
            )
