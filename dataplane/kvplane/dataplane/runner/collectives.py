"""What the workers compute together, on torch.distributed: NCCL on GPUs and gloo on CPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvplane.dataplane.runner.profiling import is_out_of_memory


@contextmanager
def _or_exit() -> Iterator[None]:
    """When a worker is lost, the others can only stop. A traceback would point at the wrong one."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise SystemExit(f"The workers have lost touch: {error}") from None


@_or_exit()
def join(rendezvous: str, index: int, workers: int, device: torch.device, timeout_s: float) -> None:
    """Meet the other workers through a file. All are on this host, so they listen on loopback."""
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, own in interfaces if any(a.address == "127.0.0.1" for a in own))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    on_gpu = device.type == "cuda"
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=distributed.FileStore(rendezvous, workers),  # type: ignore[attr-defined]
        rank=index,
        world_size=workers,
        timeout=timedelta(seconds=timeout_s),
        device_id=device if on_gpu else None,
    )


@_or_exit()
def all_reduce(tensor: Tensor) -> None:
    if tensor.numel():
        distributed.all_reduce(tensor)


@_or_exit()
def broadcast(tensor: Tensor) -> None:
    """Give every worker the tensor of worker 0. On a GPU the host does not wait."""
    distributed.broadcast(tensor, src=0)


def gather_columns(part: Tensor, widths: Sequence[int]) -> Tensor:
    """On worker 0, every worker's columns side by side. The others get their own part back."""
    if not len(part):
        return part.new_empty(0, sum(widths))
    padded = functional.pad(part, (0, max(widths) - part.shape[1])).contiguous()
    parts = [torch.empty_like(padded) for _ in widths] if distributed.get_rank() == 0 else None
    with _or_exit():
        distributed.gather(padded, parts, dst=0)
    if parts is None:
        return part
    return torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], dim=1)
