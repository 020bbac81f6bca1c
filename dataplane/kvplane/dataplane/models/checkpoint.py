"""Reads a checkpoint one tensor at a time, so that no second copy of the weights builds up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from kvplane.contract.errors import UserError
from kvplane.dataplane.models.shards import locate_tensors

ReadTensor = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name, which must have the given shape."""

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def open_checkpoint(folder: Path, dtype: torch.dtype) -> Iterator[ReadTensor]:
    files = locate_tensors(folder)
    total = sum(path.stat().st_size for path in set(files.values()))

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in files:
            raise UserError(
                f"The weights in {folder} lack {name}, which config.json calls for. "
                "Take the config and the weights from the same model."
            )
        # Opened for each tensor, so that pages already copied do not stay mapped.
        with safe_open(files[name], framework="pt") as shard:
            tensor: Tensor = shard.get_tensor(name)
        if tensor.dtype not in DTYPES.values():
            raise UserError(
                f"{name} is stored as {tensor.dtype}, and quantised weights are not supported. "
                "Choose the model's float32, bfloat16 or float16 checkpoint."
            )
        if tensor.shape != shape:
            raise UserError(
                f"{name} has shape {tuple(tensor.shape)}, but config.json calls for {shape}. "
                "Take the config and the weights from the same model."
            )
        progress.update(tensor.nbytes)
        return tensor.to(dtype)

    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True) as progress:
        yield read
        progress.update(max(0, total - progress.n))  # headers, and tensors that are not needed
