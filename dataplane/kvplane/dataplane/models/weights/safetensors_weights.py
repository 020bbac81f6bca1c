"""The weights in a folder of safetensors files."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.files import Stored, locate_tensors
from kvplane.dataplane.models.weights.stored import Checkpoint

FLOATS = ("F64", "F32", "BF16", "F16")


@dataclass(frozen=True)
class Plain:
    tensor: Stored
    format = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Tensor:
        """The file is opened each time, so that pages already copied do not stay mapped."""
        with safe_open(self.tensor.path, framework="pt") as file:
            index = tuple(slice(axis.start, axis.stop) for axis in taken)
            part: Tensor = file.get_slice(self.tensor.key)[index]
        return part.to(dtype)


def safetensors_weights(folder: Path, config: ModelConfig) -> Checkpoint:
    tensors = locate_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dtype not in FLOATS:
            raise UserError(
                f"{name} is stored as {tensor.dtype}, and quantised weights are not supported. "
                "Choose the model's float32, bfloat16 or float16 checkpoint."
            )
    return {name: Plain(tensor) for name, tensor in tensors.items()}
