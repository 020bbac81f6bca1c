"""All that touches a real GPU. It makes no decisions, so that the emulator can take its place."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kvplane.kernels.cuda.compiler import INSTALL, cubin
from kvplane.kernels.cuda.launch import LONGEST_GRID, Grid, Launch, Module
from kvplane.kernels.interface import KernelError

OLDEST_ARCHITECTURE = 80
"""The first with asynchronous copies and bfloat16 products."""

RESERVED_SHARED_BYTES = 1024
"""What the driver takes from a multiprocessor's shared memory for each block."""


class Device(Protocol):
    where: torch.device
    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor

    def load(self, variant: Module) -> None: ...

    def stream(self) -> AbstractContextManager[object]:
        """Within this, launches are in order with torch's operations."""

    def launch(self, launch: Launch, grid: Grid) -> None: ...

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record what `run` puts on the stream. `run` may be executed, and allocates nothing."""

    def fence(self) -> Callable[[], None]:
        """A function that waits for all that is on the stream now, and for no more."""

    def staging(self, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Host memory for a copy that does not wait. It is not reused until the copy is done."""

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that kernels can reach."""


def start(device: Device, launch: Launch, grid: Grid) -> None:
    assert grid[1] <= LONGEST_GRID
    if all(grid):  # CuPy would raise a 0 to 1
        device.launch(launch, grid)


def blocks_at_once(device: Device, shared_bytes: int, most_blocks: int) -> int:
    """`most_blocks` is how many a multiprocessor has registers for."""
    fitting = device.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
    return device.multiprocessors * min(fitting, most_blocks)


class Gpu:
    def __init__(self, where: torch.device) -> None:
        try:
            import cupy
        except ImportError as error:
            raise KernelError(f"CuPy does not load ({error}); {INSTALL}") from error
        self._cupy: Any = cupy
        index = torch.cuda.current_device() if where.index is None else where.index
        self.where = torch.device("cuda", index)
        torch.cuda.set_device(index)
        device = cupy.cuda.Device(index)
        device.use()
        self.architecture = int(device.compute_capability)
        self.name = f"{torch.cuda.get_device_name(index)}, sm_{self.architecture}"
        if self.architecture < OLDEST_ARCHITECTURE:
            raise KernelError(
                f"they need sm_{OLDEST_ARCHITECTURE} or later, and this is a {self.name}"
            )
        self.multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.shared_bytes: int = device.attributes["MaxSharedMemoryPerMultiprocessor"]
        self._functions: dict[Module, dict[str, Any]] = {}
        self._capture_stream = torch.cuda.Stream(self.where)  # type: ignore[no-untyped-call]

    def load(self, variant: Module) -> None:
        if variant in self._functions:
            return
        with tempfile.TemporaryDirectory(prefix="kvplane-") as folder:
            path = Path(folder, "kernels.cubin")
            path.write_bytes(cubin(variant, self.architecture))
            module = self._cupy.RawModule(path=str(path))
            functions = {kernel: module.get_function(kernel) for kernel in variant.kernels}
        for kernel, function in functions.items():
            function.max_dynamic_shared_size_bytes = variant.shared_bytes(kernel)
        self._functions[variant] = functions

    @contextmanager
    def stream(self) -> Iterator[None]:
        # Looked up each time, since capturing changes torch's stream.
        with self._cupy.cuda.Stream.from_external(torch.cuda.current_stream(self.where)):
            yield

    def launch(self, launch: Launch, grid: Grid) -> None:
        function = self._functions[launch.variant][launch.kernel]
        function(grid, (launch.threads,), (launch.parameters,), shared_mem=launch.shared_bytes)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        side = self._capture_stream
        torch.cuda.synchronize(self.where)
        with torch.cuda.stream(side):
            run()  # cuBLAS loads kernels and takes a workspace for each stream on first use
            side.synchronize()
            with _no_collection():
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        return graph.replay

    def fence(self) -> Callable[[], None]:
        event: torch.cuda.Event = torch.cuda.current_stream(self.where).record_event()
        return event.synchronize

    def staging(self, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(count, dtype=dtype, pin_memory=True)

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # torch would round the size up to a power of two, and keep the memory for good.
        memory = self._cupy.cuda.PinnedMemory(math.prod(shape) * dtype.itemsize)
        pointer = self._cupy.cuda.PinnedMemoryPointer(memory, 0)
        return torch.frombuffer(pointer, dtype=dtype).view(shape)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph or pinned memory during a capture would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
