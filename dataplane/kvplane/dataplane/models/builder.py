"""What a layer's blocks build with: their weights, buffers, and the list of operations so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from kvplane.dataplane.models import rope
from kvplane.dataplane.models.blocks.attention import Rope
from kvplane.dataplane.models.cache_map import Place
from kvplane.dataplane.models.config import LAYERS, ModelConfig
from kvplane.dataplane.models.weights.checkpoint import ReadTensor
from kvplane.kernels.interface import Kernels
from kvplane.kernels.operations import (
    Add,
    AllReduce,
    Buffer,
    Embed,
    EmbedImages,
    ExpertMatrices,
    Experts,
    KeepSampled,
    Matrix,
    Norm,
    Operation,
    Project,
    Rotations,
)
from kvplane.kernels.weights import Weight, as_tensor, format_of, joined

SumOverWorkers = Callable[[Tensor], None]
"""In place."""


@dataclass(frozen=True)
class Linear:
    """A module's tensors, before a back end packs them."""

    weight: Weight
    bias: Tensor | None = None

    @classmethod
    def stacked(cls, parts: Sequence["Linear"]) -> "Linear":
        biases = [part.bias for part in parts if part.bias is not None]
        return cls(joined([part.weight for part in parts]), torch.cat(biases) if biases else None)

    def rows(self, taken: range) -> "Linear":
        rows = slice(taken.start, taken.stop)
        return Linear(self.weight[rows], None if self.bias is None else self.bias[rows])

    def split(self, sizes: Sequence[int]) -> list["Linear"]:
        return [self.rows(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


class Builder:
    """Names are those of the checkpoint, below the current layer if there is one.

    A model that scales what each block adds keeps its hidden state divided by that factor instead,
    which costs no operation. Only the embeddings and the norms of the hidden state know.
    """

    def __init__(
        self,
        config: ModelConfig,
        read: ReadTensor,
        kernels: Kernels,
        all_reduce: SumOverWorkers | None,
    ) -> None:
        self.config = config
        self.operations: list[Operation] = []
        self.layer = 0
        self._prefix = ""
        self._cuts = config.tensors()
        self._cache = config.cache_map
        self._read = read
        self._kernels = kernels
        self._all_reduce = all_reduce
        self._sampled_only = False
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._rotations: dict[tuple[Rope, int], Buffer] = {}
        self._shared: dict[str, Linear] = {}
        self.table = self.matrix("model.embed_tokens")

    def enter(self, layer: int) -> None:
        self.layer = layer
        self._prefix = f"{LAYERS}{layer}."

    def leave_layers(self) -> None:
        self._prefix = ""

    @property
    def kv_place(self) -> Place:
        return self._cache.places[self.layer]

    @property
    def first_state_line(self) -> int:
        return self._cache.first_lines[self.layer]

    # Weights

    def linear(self, name: str) -> Linear:
        """With its bias, if the worker has one."""
        has_bias = f"{self._prefix}{name}.bias" in self._cuts
        bias = as_tensor(self._weight(f"{name}.bias")) if has_bias else None
        return Linear(self._weight(f"{name}.weight"), bias)

    def outside(self, name: str) -> Linear:
        """A module outside the layers."""
        return Linear(self._read(f"{name}.weight", self._cuts[f"{name}.weight"].taken_shape))

    def shared(self, name: str) -> Linear:
        """One that each layer takes a part of."""
        if name not in self._shared:
            self._shared[name] = self.outside(name)
        return self._shared[name]

    def pack(self, linear: Linear, *, gated: bool = False) -> Matrix:
        return self._kernels.pack(linear.weight, linear.bias, gated=gated)

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        return self.pack(self._stacked(names), gated=gated)

    def expert_matrices(
        self, names: Sequence[Sequence[str]], *, gated: bool = False
    ) -> ExpertMatrices:
        """`names` has the modules to stack for each expert."""
        experts = ((each.weight, each.bias) for each in map(self._stacked, names))
        return self._kernels.pack_experts(experts, len(names), gated=gated)

    def tensor(self, name: str) -> Tensor:
        return self.floats(self._weight(name))

    def floats(self, weight: Weight) -> Tensor:
        return as_tensor(weight).to(self._kernels.device, torch.float32, copy=True)

    def ones(self, size: int) -> Tensor:
        return torch.ones(size, device=self._kernels.device)

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors))

    def norm(self, name: str) -> Norm:
        weight = self.tensor(f"{name}.weight") + self.config.traits.norm_offset
        return Norm(weight, self.config.rms_norm_eps)

    def hidden_norm(self, name: str) -> Norm:
        epsilon = self.config.rms_norm_eps / self.config.traits.branch_scale**2
        return replace(self.norm(name), epsilon=epsilon)

    def plain_norm(self, size: int) -> Norm:
        return Norm(self.ones(size), self.config.rms_norm_eps)

    def _weight(self, name: str) -> Weight:
        return self._read(self._prefix + name, self._cuts[self._prefix + name].taken_shape)

    def _stacked(self, names: Sequence[str]) -> Linear:
        return Linear.stacked([self.linear(name) for name in names])

    # Buffers

    def buffer(self, role: str, width: int) -> Buffer:
        """Layers reuse it."""
        key = role, width, self._sampled_only
        return self._buffers.setdefault(key, Buffer(width, self._sampled_only))

    @property
    def hidden(self) -> Buffer:
        return self.buffer("hidden", self.config.hidden_size)

    @cached_property
    def embeddings(self) -> Buffer:
        """A copy that no layer changes."""
        return self.embed_prompt("embeddings", scale=1.0)

    def rotations(self, settings: Rope, head_size: int) -> Buffer:
        if (settings, head_size) not in self._rotations:
            frequencies = rope.frequencies(settings, head_size).to(self._kernels.device)
            self._rotations[settings, head_size] = out = Buffer(2 * len(frequencies))
            vision = self.config.vision
            axes = vision.rotary_axes(len(frequencies)) if vision else ()
            self.emit(Rotations(frequencies, rope.amplitude(settings), out, axes=axes))
        return self._rotations[settings, head_size]

    def drop_unsampled_tokens(self) -> None:
        """Once the last mixer has seen them, the other tokens have no reader."""
        every_token = self.hidden
        self._sampled_only = True
        self.emit(KeepSampled(every_token, self.hidden))

    def sampled(self, x: Buffer) -> Buffer:
        out = Buffer(x.width, sampled_only=True)
        self.emit(KeepSampled(x, out))
        return out

    # Operations

    def emit(self, *operations: Operation) -> None:
        self.operations += operations

    def embed(self, role: str, table: Matrix, scale: float) -> Buffer:
        out = self._look_up(role, table, scale)
        self.all_reduce(out)
        return out

    def embed_prompt(self, role: str, scale: float) -> Buffer:
        """The tokens' usual embeddings, with the encoder's for the tokens of images."""
        out = self._look_up(role, self.table, self.config.traits.embedding_scale * scale)
        if self.config.vision:
            self.emit(EmbedImages(out, scale))
        self.all_reduce(out)
        return out

    def _look_up(self, role: str, table: Matrix, scale: float) -> Buffer:
        out = self.buffer(role, table.inputs)
        self.emit(Embed(table, out, scale, first_id=self.config.vocabulary.start))
        return out

    def project(
        self, role: str, parts: Sequence[Linear], norm: Norm | None = None, x: Buffer | None = None
    ) -> Buffer:
        """The parts' outputs side by side, by default of the hidden state.

        That is one product, unless their formats differ.
        """
        out = self.buffer(role, sum(len(part.weight) for part in parts))
        column = 0
        for _, alike in groupby(parts, lambda part: format_of(part.weight)):
            matrix = self.pack(Linear.stacked(list(alike)))
            self.emit(Project(x or self.hidden, matrix, out, norm=norm, first_column=column))
            column += matrix.outputs
        return out

    def back_to_hidden(self, name: str, x: Buffer) -> Project:
        """A term for `add` or `summed`."""
        return Project(x, self.matrix(name), self.hidden, accumulate=True)

    def add(self, terms: Sequence[Project | Experts], norm: Norm | None = None) -> None:
        """Add to the hidden state the terms of all workers, or the norm of their sum."""
        if norm is None and self._all_reduce is None:
            self.emit(*terms)
        else:
            # Workers sum the branch, which a GPU keeps in 16 bits, and not the residual stream.
            self.emit(Add(self.summed("branch", terms), self.hidden, norm))

    def summed(self, role: str, terms: Sequence[Project | Experts]) -> Buffer:
        out = self.buffer(role, self.config.hidden_size)
        self.emit(*(replace(term, out=out, accumulate=i > 0) for i, term in enumerate(terms)))
        self.all_reduce(out)
        return out

    def all_reduce(self, buffer: Buffer) -> None:
        if self._all_reduce is not None:
            self.emit(AllReduce(buffer, self._all_reduce))
