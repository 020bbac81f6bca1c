"""Mixers that keep a state of fixed size in place of keys and values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from kvplane.dataplane.models.blocks.cuts import Axis, Cut, Cuts, linear, norms, split_heads
from kvplane.kernels.operations import (
    Activation,
    Buffer,
    Gate,
    MeanSquare,
    Norm,
    Normalise,
    Recur,
    Recurrence,
    Rule,
)

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    rule: ClassVar[Rule]

    key_heads: Axis
    value_heads: Axis
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads.whole % self.key_heads.whole or not self.value_size:
            raise ValueError(
                f"its recurrent layers have {self.value_heads.whole} heads of size "
                f"{self.value_size} in {self.key_heads.whole} groups, which must divide them"
            )

    @property
    def shape(self) -> Recurrence:
        return Recurrence(
            rule=self.rule,
            key_heads=len(self.key_heads),
            value_heads=len(self.value_heads),
            key_size=self.key_size,
            value_size=self.value_size,
            taps=self.taps,
        )

    @property
    def keys(self) -> Axis:
        return self.key_heads * self.key_size

    @property
    def values(self) -> Axis:
        return self.value_heads * self.value_size

    @property
    def most_workers(self) -> int:
        return self.value_heads.whole

    @property
    def floats_per_token(self) -> int:
        return 2 * self.shape.inputs + 2 * len(self.values)

    def split(self, workers: int) -> list[Self]:
        parts = split_heads(self.value_heads, self.key_heads, workers)
        return [replace(self, value_heads=values, key_heads=keys) for values, keys in parts]

    def miniature(self) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrent):
    rule = Rule.DELTA
    output: ClassVar[str] = "linear_attn.out_proj"

    def tensors(self, hidden: int) -> Cuts:
        channels = self.keys + self.keys + self.values
        by_head = Cut.of(self.value_heads)
        return {
            **linear("linear_attn.in_proj_qkv", channels, hidden),
            **linear("linear_attn.in_proj_z", self.values, hidden),
            **linear("linear_attn.in_proj_a", self.value_heads, hidden, delicate=True),
            **linear("linear_attn.in_proj_b", self.value_heads, hidden, delicate=True),
            **linear(self.output, hidden, self.values),
            **norms(self.value_size, "linear_attn.norm"),
            "linear_attn.conv1d.weight": Cut.of(channels, 1, self.taps),
            "linear_attn.A_log": by_head,
            "linear_attn.dt_bias": by_head,
        }

    def mix(self, model: Builder, norm: Norm) -> Buffer:
        """The input of the matrix `output`."""
        inputs = [model.linear(f"linear_attn.in_proj_{part}") for part in ("qkv", "a", "b")]
        x = model.project("qkv", inputs, norm)
        gate = model.project("gate", [model.linear("linear_attn.in_proj_z")], norm)
        out = model.buffer("mixed", len(self.values))
        filters = model.tensor("linear_attn.conv1d.weight")[:, 0].T.contiguous()
        # Unlike the model's other norms, this one stores its weight as it is.
        gains = model.tensor("linear_attn.norm.weight").repeat(len(self.value_heads))
        model.emit(
            Recur(
                x=x,
                shape=self.shape,
                first_line=model.first_state_line,
                out=out,
                filters=filters,
                filter_bias=filters.new_zeros(self.shape.channels),
                rate=-model.tensor("linear_attn.A_log").exp(),
                step_bias=model.tensor("linear_attn.dt_bias"),
            ),
            Normalise(out, Norm(gains, model.config.rms_norm_eps), self.value_size),
            Gate(gate, out, Activation.SILU),
        )
        return out


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    """Mamba-2. Its groups are the key heads, and its x, B and C the values, keys and queries."""

    rule = Rule.MAMBA
    output: ClassVar[str] = "mamba.out_proj"

    bias: bool = False
    filter_bias: bool = True

    @property
    def most_workers(self) -> int:
        """The norm spans a group, and only all workers together can sum over one."""
        return self.value_heads.whole if self.key_heads.whole == 1 else self.key_heads.whole

    def tensors(self, hidden: int) -> Cuts:
        channels = self.values + self.keys + self.keys
        by_head = Cut.of(self.value_heads)
        return {
            **linear(
                "mamba.in_proj", self.values + channels + self.value_heads, hidden, bias=self.bias
            ),
            **linear(self.output, hidden, self.values, bias=self.bias),
            **({"mamba.conv1d.bias": Cut.of(channels)} if self.filter_bias else {}),
            "mamba.conv1d.weight": Cut.of(channels, 1, self.taps),
            "mamba.norm.weight": Cut.of(self.values),
            "mamba.A_log": by_head,
            "mamba.dt_bias": by_head,
            "mamba.D": by_head,
        }

    def mix(self, model: Builder, norm: Norm) -> Buffer:
        """The input of the matrix `output`."""
        width = len(self.values)
        channels = [width, len(self.keys), len(self.keys)]
        in_proj = model.linear("mamba.in_proj")
        z, values, keys, queries, steps = in_proj.split([width, *channels, len(self.value_heads)])
        x = model.project("qkv", [queries, keys, values, steps], norm)
        gate = model.project("gate", [z], norm)
        out = model.buffer("mixed", width)
        filters = model.tensor("mamba.conv1d.weight")[:, 0]
        biases = filters.new_zeros(len(filters))
        if self.filter_bias:
            biases = model.tensor("mamba.conv1d.bias")
        model.emit(
            Recur(
                x=x,
                shape=self.shape,
                first_line=model.first_state_line,
                out=out,
                filters=model.joined(filters.split_with_sizes(channels)[::-1]).T.contiguous(),
                filter_bias=model.joined(biases.split_with_sizes(channels)[::-1]),
                rate=-model.tensor("mamba.A_log").exp(),
                step_bias=model.tensor("mamba.dt_bias"),
                skip=model.tensor("mamba.D"),
            ),
            Gate(gate, out, Activation.SILU),
        )
        self._normalise_groups(model, out)
        return out

    def _normalise_groups(self, model: Builder, out: Buffer) -> None:
        group = self.values.whole // self.key_heads.whole
        mean_square = None
        if out.width < group:
            mean_square = model.buffer("mean square", 1)
            model.emit(MeanSquare(out, mean_square, group))
            model.all_reduce(mean_square)
        model.emit(Normalise(out, model.norm("mamba.norm"), min(group, out.width), mean_square))
