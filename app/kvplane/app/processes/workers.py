"""Loads a model. With tensor parallelism, each worker but the first is a child process."""

import logging
import os
import shutil
import tempfile
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kvplane.common import logs
from kvplane.common.child import Child
from kvplane.dataplane.runner.fake_model import FakeModel
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.remote_workers import RemoteWorker, follow
from kvplane.kernels.host import usable_threads

if TYPE_CHECKING:
    from kvplane.dataplane.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

_LAST_RECORD_S = 1


def load_model(
    folder: Path,
    options: ModelOptions,
    block_size: int,
    fake_step_ms: int | None = None,
    draft_folder: Path | None = None,
) -> "ModelRunner | FakeModel":
    """The other workers live as long as this process, and it ends if one of them is lost."""
    if fake_step_ms is not None:
        return FakeModel(folder, block_size, fake_step_ms, options)
    # Started first, so that all workers import torch at once.
    remotes = (
        _start_remotes(folder, options, block_size) if options.tensor_parallel_size > 1 else []
    )
    from kvplane.dataplane.runner.model_runner import ModelRunner

    settings = vars(options)
    return ModelRunner(
        folder, block_size=block_size, remotes=remotes, draft_folder=draft_folder, **settings
    )


def _start_remotes(folder: Path, options: ModelOptions, block_size: int) -> list[RemoteWorker]:
    workers = options.tensor_parallel_size
    scratch = tempfile.mkdtemp(prefix="kvplane-workers-")
    os.environ["OMP_NUM_THREADS"] = str(max(1, usable_threads() // workers))
    children = {
        index: Child(f"{__name__}:main", index, folder, options, block_size, scratch)
        for index in range(1, workers)
    }
    first_loss = threading.Lock()

    def give_up(index: int, how: str) -> NoReturn:
        first_loss.acquire()
        log.error("Worker %d %s. The model cannot run without it, so the engine stops", index, how)
        for child in children.values():
            child.process.kill()
        shutil.rmtree(scratch, ignore_errors=True)
        # A step under way now fails, and the engine records its requests' ends. But an idle
        # engine notices nothing, and NCCL would wait for its timeout.
        time.sleep(_LAST_RECORD_S)
        os._exit(1)

    return [
        RemoteWorker(child.connection, f"{scratch}/rendezvous", partial(give_up, index))
        for index, child in children.items()
    ]


def main(
    engine: Connection,
    index: int,
    folder: Path,
    options: ModelOptions,
    block_size: int,
    scratch: str,
) -> None:
    logs.configure(f"worker {index}")

    def make_worker() -> object:
        from kvplane.dataplane.runner.worker import Worker

        return Worker(folder, options, block_size, index)

    follow(engine, make_worker, partial(shutil.rmtree, scratch, ignore_errors=True))
