"""The gated MLP."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvplane.dataplane.models.blocks.cuts import Axis, Cuts, linear, split_width
from kvplane.kernels.formats import Format
from kvplane.kernels.operations import Activation, Norm, Project

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder

DOWN_MATRICES = (".down_proj.weight", ".output_linear.weight")
"""How the names end of those whose inputs are an MLP's inner width."""


@dataclass(frozen=True, kw_only=True)
class Mlp:
    inner: Axis
    activation: Activation
    name: str = "mlp"
    bias: bool = False
    fused: bool = False  # as Granite stores it: gate and up in one matrix, under other names

    @property
    def gate_and_up(self) -> list[str]:
        parts = ("input_linear",) if self.fused else ("gate_proj", "up_proj")
        return [f"{self.name}.{part}" for part in parts]

    @property
    def down(self) -> str:
        return f"{self.name}.{'output_linear' if self.fused else 'down_proj'}"

    @property
    def most_workers(self) -> int:
        return self.inner.whole

    def floats_per_token(self, hidden: int) -> int:
        return len(self.inner)

    def split(self, workers: int, formats: Collection[Format]) -> list[Mlp]:
        return [replace(self, inner=part) for part in split_width(self.inner, workers, formats)]

    def miniature(self) -> Mlp:
        return self

    def tensors(self, hidden: int) -> Cuts:
        outputs = self.inner + self.inner if self.fused else self.inner
        cuts: Cuts = {}
        for name in self.gate_and_up:
            cuts |= linear(name, outputs, hidden, bias=self.bias)
        return cuts | linear(self.down, hidden, self.inner, bias=self.bias)

    def add(self, model: Builder, norm: Norm, output_norm: Norm | None) -> None:
        model.add([self.last_product(model, norm)], output_norm)

    def last_product(self, model: Builder, norm: Norm) -> Project:
        """Emit all that comes before it."""
        inner = model.buffer("inner", len(self.inner))
        gate_up = model.matrix(*self.gate_and_up, gated=True)
        model.emit(Project(model.hidden, gate_up, inner, norm=norm, activation=self.activation))
        return model.back_to_hidden(self.down, inner)
