"""The operations that a model's forward pass is made of. `reference/` defines what each computes.

Buffers hold float32, though a back end may keep a product's inputs and outputs in the model's
dtype, and may round what multiplies quantised weights to 8 bits. Every tensor of an operation
that is not in a matrix is float32, contiguous and on the back end's device.

The cache has the model's dtype or float8_e4m3fn, and the same shape on every back end:
[layers, keys and values, blocks, KV heads, block size, head size]. Its last three axes are a
**page**. A slot that no token has filled, or that lies behind a window, may hold anything, so it
is never read.

Attention layers come in groups, and each group has a block table of its own. A block holds some
tokens' keys and values for the layers of one group, so all groups share one cache. Recurrent
state lies in the pages of other blocks of it: see `Recur`.

This module imports no torch, so that a model can be described and sized without it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvplane.kernels.weights import Weight

CLAMPED_LIMIT = 7.0
CLAMPED_SLOPE = 1.702
UNIT_EPSILON = 1e-6
"""Added to a vector's sum of squares before the delta rule scales it to length 1."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations: a row for each token of the step, or for each sampled token."""

    width: int
    sampled_only: bool = False


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights, arranged as the back end that packed them likes."""

    data: Weight
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True, eq=False)
class ExpertMatrices:
    """A matrix for each expert, all of one shape and format."""

    each: tuple[Matrix, ...]


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """Query head h reads KV head `h // (query // kv)`."""

    query: int
    kv: int
    size: int

    def cache_shape(self, layers: int, blocks: int, block_size: int) -> tuple[int, ...]:
        """Of a cache whose pages these heads fill. `layers` counts those of one group."""
        return (layers, 2, blocks, self.kv, block_size, self.size)


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # in its tanh approximation
    SIGMOID = 2  # only in Gate
    CLAMPED = 3  # only in Experts: g * sigmoid(CLAMPED_SLOPE * g) * (up + 1), with both clamped


@dataclass(frozen=True)
class Routing:
    """How a token's experts, and their weights, follow from the router's logits."""

    chosen: int  # experts for each token. Of equal scores, the first is chosen.
    sigmoid: bool = False  # whether a score is the logit's sigmoid, and not the softmax
    renormalise: bool = True  # whether the chosen scores are divided by their sum
    groups: int = 1  # of consecutive experts. A group's worth is the sum of its two best scores.
    chosen_groups: int = 1  # The experts are chosen within so many of the best groups.


class Rule(IntEnum):
    DELTA = 0  # the gated delta net
    MAMBA = 1  # Mamba-2, whose C, B and x are the queries, keys and values here


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's shape. Value head h reads key head `h // (value_heads // key_heads)`."""

    rule: Rule
    key_heads: int  # and as many query heads
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Queries, keys and values, which are convolved."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def inputs(self) -> int:
        """The channels, then each value head's step, and for the delta rule its strength."""
        return self.channels + self.value_heads * (2 if self.rule == Rule.DELTA else 1)

    @property
    def memory_lines(self) -> int:
        return self.value_heads * self.key_size

    @property
    def lines(self) -> int:
        """The state, in lines of `value_size` float32.

        First comes the memory, [value heads, key size, value size]. Then come the channels of the
        last `taps - 1` tokens before the convolution, [taps - 1, channels] with the oldest first.
        """
        return self.memory_lines + -(-(self.taps - 1) * self.channels // self.value_size)


@dataclass(frozen=True, eq=False)
class Embed:
    """out = scale * the table's row for each token, or zeros if the table has no such row.

    Row 0 is that of token `first_id`, since a worker holds only a part of the vocabulary.
    """

    table: Matrix
    out: Buffer
    scale: float = 1.0
    first_id: int = 0


@dataclass(frozen=True, eq=False)
class EmbedImages:
    """The rows of out that belong to images' tokens = scale * the embeddings in the layout.

    It comes before the workers sum `out`, so all but one of them give no embeddings.
    """

    out: Buffer
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Rotations:
    """out = scale * (cosines, then sines) of each token's position times the frequencies.

    With `axes`, each frequency takes the token's rotary position on an axis of its own (M-RoPE).
    """

    frequencies: Tensor
    scale: float
    out: Buffer
    axes: tuple[int, ...] = ()  # by frequency: 0 for time, 1 for the row, 2 for the column


@dataclass(frozen=True, eq=False)
class Project:
    """out = matrix(norm(x)), or out += that. A gated matrix gives activation(gate) * up.

    Matrices of unlike formats fill one buffer from left to right, each from its `first_column`.
    None of those accumulates or is gated, and each may spoil the columns after its own.
    """

    x: Buffer
    matrix: Matrix
    out: Buffer
    norm: Norm | None = None
    accumulate: bool = False
    activation: Activation = Activation.SILU
    first_column: int = 0


@dataclass(frozen=True, eq=False)
class Add:
    """out += norm(x), or x itself."""

    x: Buffer
    out: Buffer
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Gate:
    """out *= activation(gate). A gate of width 1 applies to every column."""

    gate: Buffer
    out: Buffer
    activation: Activation


@dataclass(frozen=True, eq=False)
class Scale:
    """out *= factor. With a cap, out then becomes cap * tanh(out / cap)."""

    out: Buffer
    factor: float = 1.0
    cap: float = 0.0


@dataclass(frozen=True, eq=False)
class MeanSquare:
    """out, of width 1, = the sum of x's squares / size."""

    x: Buffer
    out: Buffer
    size: int


@dataclass(frozen=True, eq=False)
class Normalise:
    """Normalise each `size` columns of out by themselves. The norm's weight spans all columns.

    Where workers hold parts of one such stretch, `mean_square` has that of the whole.
    """

    out: Buffer
    norm: Norm
    size: int
    mean_square: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Experts:
    """out = the weighted sum of each token's experts' down(gate_up(norm(x))), or out += that."""

    x: Buffer
    logits: Buffer  # the router's, with a column for each expert
    routing: Routing
    gate_up: ExpertMatrices  # gated
    down: ExpertMatrices
    out: Buffer
    norm: Norm | None = None
    accumulate: bool = False
    activation: Activation = Activation.SILU
    choice_bias: Tensor | None = None  # by expert: added to its score, for the choice alone
    scales: Tensor | None = None  # by expert: multiplies its weight, last of all


@dataclass(frozen=True, eq=False)
class Recur:
    """Convolve the channels causally, apply SiLU, and take each value head's memory M a token on.

    With step = softplus(the head's step + step_bias) and M *= exp(rate * step):

        MAMBA   M += step * k v'                               out = M'q + skip * v
        DELTA   M += sigmoid(strength) * k (v - M'k)'          out = M'q / sqrt(key size)

    where the delta rule first scales q and k to length 1. `x` may be overwritten.

    A request's state has the lines of all its layers, in float32 whatever the cache's dtype. A page
    holds as many whole lines as fit. With P = 2 * the cache's layers, page p of a state is
    `cache.flatten(0, 1)[p % P, table[p // P]]`, for a table of `Layout.state_tables`. A row that
    starts at position 0 begins with zeros, and does not read its state.
    """

    x: Buffer  # see `Recurrence.inputs`
    shape: Recurrence
    first_line: int
    out: Buffer
    filters: Tensor  # [taps, channels], with the tap of the oldest token first
    filter_bias: Tensor  # by channel
    rate: Tensor  # by value head, and negative
    step_bias: Tensor  # by value head
    skip: Tensor | None = None  # by value head, for MAMBA


@dataclass(frozen=True, eq=False)
class Attend:
    """Normalise and rotate queries and keys, cache keys and values, and attend causally.

    `qkv` holds the query, key and value heads side by side, and may be overwritten. The cache
    holds keys and values divided by their `cache_scales`. In FP8 they saturate at 448. With any
    other cache a model's scales are 1, and a back end may require that.

    Layers may differ in their heads. Those that are narrower than the cache's share a page.
    """

    qkv: Buffer
    rotations: Buffer | None  # If narrower than a head, they turn only its first columns.
    heads: Heads
    layer: int  # within its group, and so the index into the cache
    out: Buffer
    scale: float  # of the scores, before the softmax
    group: int = 0  # which of the layout's tables to use
    window: int = 0  # a token sees itself and the `window - 1` before it; with 0, all before it
    head_norms: tuple[Norm, Norm] | None = None  # of each query head, and of each key head
    cache_scales: tuple[float, float] = (1.0, 1.0)
    value_norm: Norm | None = None  # of each value head
    sinks: Tensor | None = None  # by query head: one more score in the softmax, with no value
    borrows: bool = False  # `qkv` has only queries, since an earlier layer has cached the rest
    page_column: int = 0  # Its part of a page begins at item `page_column * block size`.
    score_cap: float = 0.0  # Scores become cap * tanh(score / cap). Only the reference has this.
    bidirectional: bool = False  # An image's token also sees the rest of it, whatever the window.

    def pages(self, cache: Tensor) -> Tensor:
        """A view of the layer's part: [keys and values, blocks, KV heads, block size, size]."""
        block_size = cache.shape[-2]
        shape = self.heads.kv, block_size, self.heads.size
        items = self.heads.kv * block_size * self.heads.size
        own = cache[self.layer].flatten(2).narrow(2, self.page_column * block_size, items)
        return own.view(*own.shape[:2], *shape)


@dataclass(frozen=True, eq=False)
class KeepSampled:
    """out = the rows of x that belong to sampled tokens."""

    x: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class AllReduce:
    """out = the sum of every worker's out.

    `all_reduce` does that in place, on torch's current stream, to a contiguous tensor. The tensor
    may have 16 bits or padding, or be empty, so long as it is alike on every worker. The call may
    be captured in a graph, which all workers then capture and replay in the same steps.
    """

    out: Buffer
    all_reduce: Callable[[Tensor], None]


Operation = (
    Embed
    | EmbedImages
    | Rotations
    | Project
    | Add
    | Gate
    | Scale
    | MeanSquare
    | Normalise
    | Experts
    | Recur
    | Attend
    | KeepSampled
    | AllReduce
)
