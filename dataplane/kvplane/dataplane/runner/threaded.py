"""Runs a CPU's steps on a thread, so that the engine can ask ahead meanwhile."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kvplane.dataplane.runner.interface import Batch, Runner


class Threaded:
    def __init__(self, executor: Runner) -> None:
        self.swap, self.duplicate = executor.swap, executor.duplicate
        self._executor, self._thread = executor, ThreadPoolExecutor(1, "steps")
        self._tokens: Future[list[int]] = Future()

    def submit(self, batch: Batch) -> None:
        tables = [table[:] for table in batch.block_tables]
        self._tokens = self._thread.submit(self._run, replace(batch, block_tables=tables))

    def collect(self) -> list[int]:
        return self._tokens.result()

    def _run(self, batch: Batch) -> list[int]:
        self._executor.submit(batch)
        return self._executor.collect()
