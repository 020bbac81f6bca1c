"""Real workers in two processes, each with an emulated GPU. Their sums go over gloo."""

import os
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import distributed

from kvplane.common.child import Child
from kvplane.dataplane.runner import worker
from kvplane.dataplane.runner.model_runner import ModelRunner
from kvplane.dataplane.runner.options import ModelOptions
from kvplane.dataplane.runner.remote_workers import RemoteWorker, follow
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from support.cuda.emulator import Emulator

BLOCK_SIZE = 8
OPTIONS = {"device": "cpu", "tensor_parallel_size": 2}

# As an operation of torch, a sum over gloo goes into a graph, as one over NCCL does on a GPU.
_LIBRARY = torch.library.Library("emulated", "DEF")
_LIBRARY.define("all_reduce(Tensor(a!) tensor) -> Tensor(a!)")


def emulate(patch):
    """Have this process's worker run on an emulator. Return a list of the dtypes that it sums."""
    summed = []
    over_gloo = distributed.all_reduce

    def all_reduce(tensor):
        summed.append(tensor.dtype)
        over_gloo(tensor)
        return tensor

    _LIBRARY.impl("all_reduce", all_reduce, "CPU", allow_override=True)
    patch.setattr(distributed, "all_reduce", torch.ops.emulated.all_reduce)
    kernels = CudaKernels(Emulator(), Variant(torch.float16))
    patch.setattr(worker, "choose_kernels", lambda *_: kernels)
    return summed


def main(connection, folder):
    emulate(pytest.MonkeyPatch())
    second = worker.Worker(folder, ModelOptions(**OPTIONS), BLOCK_SIZE, index=1)
    follow(connection, lambda: second, clean_up=lambda: None)


@contextmanager
def two_workers(folder, scratch, patch):
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        patch.setenv(name, "")  # so that what `join` sets is undone
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = Child(f"{__name__}:main", folder, env=env)
    remote = RemoteWorker(child.connection, str(scratch / "rendezvous"), on_loss=print)
    try:
        yield ModelRunner(folder, block_size=BLOCK_SIZE, remotes=[remote], **OPTIONS)
    finally:
        child.kill()
        if distributed.is_initialized():
            distributed.destroy_process_group()
