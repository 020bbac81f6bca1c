"""What a step runs, in order: kernel launches and torch calls.

A call allocates nothing and depends only on the step's sizes, so it can be captured.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvplane.kernels.cuda.device import Device, start
from kvplane.kernels.cuda.launch import ROW_THREADS, VECTOR, Grid, Launch, Module, Variant
from kvplane.kernels.cuda.plan import Sizes
from kvplane.kernels.operations import Buffer

Call = Callable[[Sizes], object]


class Calls:
    """The lowering of each family of operations adds its calls here."""

    def __init__(self, device: Device, variant: Variant) -> None:
        self.device = device
        self.variant = variant
        self.listed: list[Call] = []

    def launch(
        self,
        kernel: str,
        grid_of: Callable[[Sizes], Grid],
        module: Module | None = None,
        **arguments: Any,
    ) -> None:
        """The kernel is the variant's, unless `module` is given."""
        device = self.device
        launch = Launch.of(module or self.variant, kernel, **arguments)
        device.load(launch.variant)
        self.listed.append(lambda sizes: start(device, launch, grid_of(sizes)))

    def with_rows(self, buffer: Buffer, function: Callable[[int], object]) -> None:
        """Call `function` with the number of the buffer's rows in the step, unless it is 0."""

        def call(sizes: Sizes) -> None:
            if rows := rows_of(buffer, sizes):
                function(rows)

        self.listed.append(call)

    def torch(self, buffer: Buffer, function: Callable[..., object], *tensors: Tensor) -> None:
        """Call `function` with as many rows of each tensor as the buffer has in the step."""
        self.with_rows(buffer, lambda rows: function(*[tensor[:rows] for tensor in tensors]))


def rows_of(buffer: Buffer, sizes: Sizes) -> int:
    return sizes.samples if buffer.sampled_only else sizes.tokens


def over_rows(buffer: Buffer, columns: int) -> Callable[[Sizes], Grid]:
    """The grid that gives each thread one vector of a row."""
    runs = -(-columns // (ROW_THREADS * VECTOR))
    return lambda sizes: (rows_of(buffer, sizes), runs)
