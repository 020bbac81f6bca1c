"""What a back end offers.

A model describes its forward pass once, as a list of operations over buffers. A back end turns
that list into a program, which runs a whole step in one call.

Buffers hold float32. The KV cache has the model's dtype and the same shape on every back end.
A slot of the cache that no token has filled may hold anything, so it is never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvplane.kernels.layout import Layout


class KernelError(Exception):
    """A back end cannot be built, or disagrees with the reference."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations: a row for each token of the step, or for each sampled token."""

    width: int
    sampled_only: bool = False


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights, arranged as the back end that packed them likes."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation. The weight is float32, on the back end's device."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """Query head h reads KV head `h // (query // kv)`."""

    query: int
    kv: int
    size: int

    def cache_shape(self, layers: int, blocks: int, block_size: int) -> tuple[int, ...]:
        """The second axis holds keys, then values."""
        return (layers, 2, blocks, self.kv, block_size, self.size)


@dataclass(frozen=True, eq=False)
class Embed:
    """out = the table's row for each token."""

    table: Matrix
    out: Buffer


@dataclass(frozen=True, eq=False)
class Rotations:
    """out = scale * (cosines, then sines) of each token's position times the frequencies."""

    frequencies: Tensor
    scale: float
    out: Buffer


@dataclass(frozen=True, eq=False)
class Project:
    """out = matrix(norm(x)), or out += that. A gated matrix gives silu(gate) * up."""

    x: Buffer
    matrix: Matrix
    out: Buffer
    norm: Norm | None = None
    accumulate: bool = False


@dataclass(frozen=True, eq=False)
class Attend:
    """Rotate queries and keys, add keys and values to the cache, and attend causally.

    `qkv` holds the query, key and value heads side by side, and may be overwritten.
    """

    qkv: Buffer
    rotations: Buffer
    heads: Heads
    layer: int
    out: Buffer


@dataclass(frozen=True, eq=False)
class KeepSampled:
    """out = the rows of x that belong to sampled tokens."""

    x: Buffer
    out: Buffer


Operation = Embed | Rotations | Project | Attend | KeepSampled


class Program(Protocol):
    def __call__(self, layout: Layout, cache: Tensor) -> Tensor:
        """Run a step. The result is the last operation's output, good until the next call."""


class Kernels(Protocol):
    device: torch.device
    description: str
    torch_threads: int  # how many threads torch may use without getting in the back end's way

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy [outputs, inputs] weights. Gated ones are the gate's rows, then as many more."""

    def prepare(self, operations: Sequence[Operation]) -> Program:
        """Make a program of operations whose matrices this back end packed."""
