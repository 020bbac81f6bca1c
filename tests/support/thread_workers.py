"""A second tensor-parallel worker as a thread, since a process would take seconds to start."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvplane.dataplane.runner import collectives
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.worker import Worker


class ThreadWorker:
    """Stands in for a RemoteWorker, and for the collectives that join it to worker 0."""

    rendezvous = ""

    def __init__(self, monkeypatch, folder, block_size, **options):
        self._worker = Worker(folder, ModelOptions(**options), block_size, index=1)
        self._thread = ThreadPoolExecutor(1)
        self._meeting = threading.Barrier(2, timeout=120)
        self._posted = [None, None]
        self._first = threading.current_thread()
        monkeypatch.setattr(Worker, "join", lambda *_: None)
        monkeypatch.setattr(collectives, "all_reduce", lambda x: x.copy_(sum(self._both(x))))
        monkeypatch.setattr(collectives, "broadcast", lambda x: x.copy_(self._both(x)[0]))
        monkeypatch.setattr(collectives, "gather_columns", lambda x, _: torch.cat(self._both(x), 1))

    def send(self, message):
        method, arguments, _ = pickle.loads(message)
        self._result = self._thread.submit(getattr(self._worker, method), *arguments)

    def answer(self):
        return self._result.result()

    def _both(self, tensor):
        self._posted[threading.current_thread() is not self._first] = tensor.clone()
        self._meeting.wait()
        both = list(self._posted)
        self._meeting.wait()
        return both
