"""Which part of a stored tensor a worker holds. With one worker, the part is the whole."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from kvplane.kernels.formats import SMALLEST_GROUP, Format

INNER_UNIT = 8
"""The CUDA kernels need an MLP's width to be a multiple of this."""


@dataclass(frozen=True)
class Axis:
    """A dimension of the whole model, and the stretches of it that one worker holds."""

    whole: int
    taken: tuple[range, ...]

    @classmethod
    def of(cls, size: int) -> "Axis":
        return cls(size, (range(size),))

    def __len__(self) -> int:
        return sum(map(len, self.taken))

    def __mul__(self, size: int) -> "Axis":
        """From heads to their columns."""
        stretches = (range(each.start * size, each.stop * size) for each in self.taken)
        return Axis(self.whole * size, tuple(stretches))

    def __add__(self, other: "Axis") -> "Axis":
        """One after the other, as in a fused matrix."""
        moved = (range(self.whole + each.start, self.whole + each.stop) for each in other.taken)
        return Axis(self.whole + other.whole, (*self.taken, *moved))

    @property
    def start(self) -> int:
        return self.taken[0].start

    def part(self, taken: range) -> "Axis":
        return Axis(self.whole, (taken,))


@dataclass(frozen=True)
class Cut:
    """A stored tensor. Only its first axis may have several stretches."""

    axes: tuple[Axis, ...]
    delicate: bool = False  # a small matrix that is usually left unquantised, such as a router
    copies: int = 1  # that the model has, where the first expert's tensor stands for every expert's

    @classmethod
    def of(cls, *axes: Axis | int, delicate: bool = False) -> "Cut":
        return cls(tuple(Axis.of(a) if isinstance(a, int) else a for a in axes), delicate)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.whole for axis in self.axes)

    @cached_property
    def taken_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @cached_property
    def pieces(self) -> list[tuple[range, ...]]:
        """What to read, as a stretch of each axis. The worker's tensor is their rows, joined."""
        if self.taken_shape == self.shape:
            return [tuple(map(range, self.shape))]
        return list(product(*(axis.taken for axis in self.axes)))

    @property
    def first_column(self) -> int:
        return self.axes[1].start

    @cached_property
    def size(self) -> int:
        return math.prod(self.taken_shape)

    def nbytes(self, format: Format | None, itemsize: int) -> int:
        return format.nbytes(*self.taken_shape) if format else self.size * itemsize


Cuts = dict[str, Cut]
"""By the tensors' names."""


def linear(
    name: str,
    outputs: Axis | int,
    inputs: Axis | int,
    *,
    bias: bool = False,
    delicate: bool = False,
) -> Cuts:
    """Where workers divide the inputs they sum the outputs, so only the first has the bias."""
    weight = Cut.of(outputs, inputs, delicate=delicate)
    cuts = {f"{name}.weight": weight}
    if bias and weight.first_column == 0:
        cuts[f"{name}.bias"] = Cut.of(outputs)
    return cuts


def norms(size: int, *names: str) -> Cuts:
    return {f"{name}.weight": Cut.of(size) for name in names}


def of_first_expert(name: str) -> str:
    """The same tensor of the layer's first expert, or the name itself if it is no expert's."""
    layer, experts, rest = name.partition(".experts.")
    return f"{layer}{experts}0.{rest.partition('.')[2]}" if experts else name


def even_parts(whole: range, count: int) -> list[range]:
    return [whole[len(whole) * i // count : len(whole) * (i + 1) // count] for i in range(count)]


def split_heads(readers: Axis, shared: Axis, workers: int) -> list[tuple[Axis, Axis]]:
    """Heads, and the fewer heads that groups of them share, as evenly as whole heads allow.

    With too few shared heads, several workers hold the same one.
    """
    group = readers.whole // shared.whole
    if workers <= shared.whole:
        return [
            (shared.part(some) * group, shared.part(some))
            for some in even_parts(range(shared.whole), workers)
        ]
    return [
        (readers.part(some), shared.part(range(head, head + 1)))
        for head, holders in enumerate(even_parts(range(workers), shared.whole))
        for some in even_parts(range(head * group, (head + 1) * group), len(holders))
    ]


def split_width(inner: Axis, workers: int, formats: Collection[Format]) -> list[Axis]:
    """An MLP's width, between the groups of its quantised weights.

    The unit is the largest that leaves some for each worker. The last unit may be short.
    """
    width = inner.whole
    units = [INNER_UNIT] if width % INNER_UNIT == 0 else []
    if formats:
        finest = math.lcm(*(format.subgroup or SMALLEST_GROUP for format in formats))
        units = [math.lcm(*(format.group or finest for format in formats)), finest]
    unit = next((unit for unit in units if width >= unit * workers), 1)
    parts = even_parts(range(-(-width // unit)), workers)
    return [inner.part(range(width)[part.start * unit : part.stop * unit]) for part in parts]
