"""Runs a CPU's steps on a thread, which stands in for a GPU's queue."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from kvplane.dataplane.runner.interface import Batch, BlockStore, Copies, Runner, StepOutput


class _Model(Runner, BlockStore, Protocol):
    pass


class Threaded:
    def __init__(self, runner: _Model) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "steps")
        self._queued: list[Future[None]] = []  # since the last `sample`, which raises their errors
        self._output: Future[StepOutput] = Future()

    @property
    def shard_bytes(self) -> Sequence[int]:
        return self._runner.shard_bytes

    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        self._thread.submit(self._runner.swap, outgoing, incoming).result()

    def duplicate(self, copies: Copies) -> None:
        self._queued.append(self._thread.submit(self._runner.duplicate, copies))

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return self._thread.submit(self._runner.read_blocks, blocks).result()

    def write_blocks(self, blocks: list[int], shards: list[bytes]) -> None:
        self._queued.append(self._thread.submit(self._runner.write_blocks, blocks, shards))

    def forward(self, batch: Batch) -> None:
        own = replace(batch, block_tables=[table[:] for table in batch.block_tables])
        self._queued.append(self._thread.submit(self._runner.forward, own))

    def sample(self, batch: Batch) -> None:
        self._output = self._thread.submit(self._finish, batch, self._queued)
        self._queued = []

    def collect(self) -> StepOutput:
        return self._output.result()

    def _finish(self, batch: Batch, earlier: list[Future[None]]) -> StepOutput:
        for job in earlier:
            job.result()
        self._runner.sample(batch)
        return self._runner.collect()
