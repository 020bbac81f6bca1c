"""Reads a checkpoint one tensor at a time, so that no second copy of the weights builds up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from kvplane.common.errors import UserError
from kvplane.dataplane.models.weights.files import Stored, locate_tensors
from kvplane.dataplane.models.weights.shard import Cut, Shard
from kvplane.kernels.host import release_freed_memory

ReadTensor = Callable[[str, tuple[int, ...]], Tensor]
"""Gives a worker's part of the tensor of a name, which must have the given shape."""

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def open_checkpoint(folder: Path, shard: Shard, dtype: torch.dtype) -> Iterator[ReadTensor]:
    stored = locate_tensors(folder)
    cuts = shard.cuts()
    for name, cut in cuts.items():
        _check(folder, name, stored.get(name), cut)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        release_freed_memory()  # or the copies made on the way to the back end build up
        # Opened for each tensor, so that pages already copied do not stay mapped.
        with safe_open(stored[name].path, framework="pt") as file:
            tensor: Tensor = file.get_slice(stored[name].key)[cuts[name].index].to(dtype)
        assert tensor.shape == shape
        progress.update(tensor.nbytes)
        return tensor

    total = shard.parameters * dtype.itemsize
    quiet = True if shard.worker else None  # None draws on a terminal only, and so spoils no log
    with tqdm(
        total=total, desc="Loading weights", unit="B", unit_scale=True, disable=quiet
    ) as progress:
        yield read


def _check(folder: Path, name: str, stored: Stored | None, cut: Cut) -> None:
    cure = "Take the config and the weights from the same model."
    if stored is None:
        raise UserError(f"The weights in {folder} lack {name}, which config.json calls for. {cure}")
    if stored.dtype not in ("F32", "BF16", "F16"):
        raise UserError(
            f"{name} is stored as {stored.dtype}, and quantised weights are not supported. "
            "Choose the model's float32, bfloat16 or float16 checkpoint."
        )
    if stored.shape != cut.shape:
        raise UserError(
            f"{name} has shape {stored.shape}, but config.json calls for {cut.shape}. {cure}"
        )
