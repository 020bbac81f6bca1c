"""A model's program on a GPU: its buffers, its launches and its graphs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from torch import Tensor

from kvplane.kernels.cuda.device import Device
from kvplane.kernels.cuda.launch import (
    Variant,
)
from kvplane.kernels.cuda.lowering import Call, Lowering
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.plan import Capacity, Shape, Sizes
from kvplane.kernels.interface import (
    Attend,
    Operation,
    Program,
)
from kvplane.kernels.layout import Layout, all_below

BUCKETS = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32))
"""The batch sizes that get a graph. A step of decodes is padded to the next one."""

RESERVED_SHARED_BYTES = 1024
"""What the driver takes from a multiprocessor's shared memory for each block."""


class CudaProgram(Program):
    """Runs a step without waiting for the device. A step of decodes replays a graph."""

    preallocates = True

    def __init__(
        self, device: Device, variant: Variant, operations: Sequence[Operation], graphs: bool
    ) -> None:
        self._device, self._variant, self._operations = device, variant, tuple(operations)
        self.buckets = BUCKETS if graphs else ()
        attends = [op for op in operations if isinstance(op, Attend)]
        (heads,) = {op.heads for op in attends}
        by_group = {op.group: op.window for op in attends}
        self.windows = tuple(by_group.get(group, 0) for group in range(max(by_group) + 1))

        def wave(kernel: str, most_blocks: int = 32) -> int:
            fitting = device.shared_bytes // (variant.shared_bytes(kernel) + RESERVED_SHARED_BYTES)
            return max(1, device.multiprocessors * min(fitting, most_blocks) // heads.kv)

        self._shape = Shape(
            heads=heads,
            windows=tuple(sorted(set(self.windows))),
            prefill_rows=variant.constants["PREFILL_ROWS"],
            prefill_keys=variant.constants["PREFILL_KEYS"],
            decode_wave=wave("decode_attention"),
            prefill_wave=wave("prefill_attention", most_blocks=2),  # for its registers
        )
        self._least = Capacity()
        self._memory: Memory | None = None
        self._cache: Tensor | None = None
        self._calls: list[Call] = []
        self.graphs: dict[int, Callable[[], None]] = {}

    def reserve(self, tokens: int, rows: int, table_width: int, samples: int = 0) -> None:
        rows = self._bucket(min(rows, tokens)) or min(rows, tokens)
        entries = rows * table_width * len(self.windows)
        self._least = Capacity(max(tokens, rows), max(samples, rows), rows, entries)
        self.release()

    def release(self) -> None:
        # Graphs must go all at once: with any of them, torch frees the cuBLAS workspace they share.
        self._memory, self._cache, self._calls, self.graphs = None, None, [], {}

    def capture_graphs(self, cache: Tensor) -> None:
        memory = self._bind(self._least, cache)
        memory.plan.zero_()
        memory.listed("entries").fill_(-1)
        for bucket in reversed(self.buckets):
            if bucket <= self._least.rows:
                self._graph(bucket)

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        tokens = len(layout.token_ids)
        samples = len(layout.sampled)
        rows = len(layout.row_offsets) - 1
        entries = len(layout.block_tables)
        # The kernels check nothing, so a caller's bug must stop here and not corrupt memory.
        assert layout.groups == len(self.windows)
        assert all_below(layout.block_tables, cache.shape[2]), "a block outside the pool"
        assert all_below(layout.sampled, tokens), "a sample outside the step"
        bucket = self._bucket(rows) if samples <= tokens == rows else 0
        drawn_rows = layout.drawn_rows
        needed = Capacity(
            bucket or tokens, max(bucket or samples, drawn_rows), bucket or rows, entries
        )
        memory = self._bind(needed, cache)
        staging = self._device.staging(memory.planner.words(entries))
        padded = self._shape.decode_sizes(bucket) if bucket else None
        sizes = memory.planner.write(staging.numpy(), layout, padded)
        memory.plan[: len(staging)].copy_(staging, non_blocking=True)
        if drawn_rows:
            assert drawn is not None
            assert drawn_rows <= len(drawn), "a token that was not drawn"
            memory.drawn[:drawn_rows].copy_(drawn[:drawn_rows])
        if bucket:
            self._graph(bucket)()
        else:
            self._run(sizes)
        out = self._operations[-1].out
        return memory[out][: samples if out.sampled_only else tokens]

    def _bucket(self, rows: int) -> int:
        index = bisect_left(self.buckets, rows)
        return self.buckets[index] if index < len(self.buckets) else 0

    def _bind(self, needed: Capacity, cache: Tensor) -> Memory:
        capacity = (self._memory.capacity if self._memory else self._least).holding(needed)
        if self._memory is None or capacity != self._memory.capacity or cache is not self._cache:
            heads = self._shape.heads
            assert (cache.shape[3], cache.shape[5]) == (heads.kv, heads.size)
            assert cache.device == self._device.where
            assert cache.shape[2:5].numel() < 2**32, "more slots than the kernels count"
            self.release()
            device, variant = self._device, self._variant
            memory = Memory(device, variant, self._operations, self._shape, capacity)
            self._calls = Lowering(device, variant, memory, cache).lower(self._operations)
            self._memory, self._cache = memory, cache
        return self._memory

    def _graph(self, bucket: int) -> Callable[[], None]:
        if bucket not in self.graphs:
            sizes = self._shape.decode_sizes(bucket)
            self.graphs[bucket] = self._device.capture(lambda: self._run(sizes))
        return self.graphs[bucket]

    def _run(self, sizes: Sizes) -> None:
        with self._device.stream():
            for call in self._calls:
                call(sizes)
