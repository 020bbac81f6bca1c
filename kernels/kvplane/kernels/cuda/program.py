"""A model's program on a GPU: its buffers, its launches and its graphs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from torch import Tensor

from kvplane.kernels.cuda.attention import attention_shapes
from kvplane.kernels.cuda.calls import Call, Calls
from kvplane.kernels.cuda.device import Device
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.cuda.lowering import Lowering
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.plan import Bucket, Capacity, Sizes
from kvplane.kernels.cuda.products import Products
from kvplane.kernels.cuda.recurrence import state_blocks
from kvplane.kernels.cuda.state_plan import state_entries
from kvplane.kernels.interface import Program
from kvplane.kernels.layout import Layout, all_below
from kvplane.kernels.operations import Attend, Operation

DECODE_TOKENS = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32))
MIXED_TOKENS = (16, *range(32, 513, 32))
"""The sizes that get a graph. A step is padded to the next one, and a larger one runs eagerly."""


class CudaProgram(Program):
    """Runs a step without waiting for the device. A small step replays a graph.

    What is captured and replayed follows from the calls and their layouts alone, never from the
    device or the shard. NCCL needs that: all workers must capture a sum together, and replay it so.
    """

    preallocates = True

    def __init__(
        self,
        device: Device,
        variant: Variant,
        operations: Sequence[Operation],
        graphs: bool,
        fp8_products: bool,
    ) -> None:
        self._device = device
        self._variant = variant
        self._operations = tuple(operations)
        self._eager = not graphs
        self._fp8_products = fp8_products
        by_group = {op.group: op.window for op in operations if isinstance(op, Attend)}
        groups = 1 + max(by_group, default=0)
        self.windows = tuple(by_group.get(group, 0) for group in range(groups))
        self._shapes = attention_shapes(device, variant.dtype, operations)
        self._least = Capacity()
        self._memory: Memory | None = None
        self._cache: Tensor | None = None
        self._state_blocks = 0
        self._calls: list[Call] = []
        self.graphs: dict[Bucket, Callable[[], None]] = {}

    def reserve(self, tokens: int, rows: int, table_width: int, samples: int = 0) -> None:
        rows = self._padded(min(rows, tokens), mixed=False)
        self._least = Capacity(
            tokens=max(self._padded(tokens, mixed=True), rows),
            samples=max(samples, rows),
            rows=rows,
            entries=rows * table_width * len(self.windows),
        )
        self.release()

    def release(self) -> None:
        # Graphs must go all at once: with any of them, torch frees the cuBLAS workspace they share.
        self.graphs = {}
        self._calls = []
        self._memory = None
        self._cache = None

    def capture_graphs(self, cache: Tensor) -> None:
        memory = self._bind(self._least, cache)
        if self._eager:
            return
        buckets = [Bucket(n, mixed=False) for n in DECODE_TOKENS if n <= self._least.rows]
        buckets += [Bucket(n, mixed=True) for n in MIXED_TOKENS if n <= self._least.tokens]
        for bucket in sorted(buckets, reverse=True):
            self._graph(bucket, memory)

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        tokens = len(layout.token_ids)
        samples = len(layout.sampled)
        rows = len(layout.row_offsets) - 1
        drawn_rows = layout.drawn_rows
        # The kernels check nothing, so a caller's bug must stop here and not corrupt memory.
        assert layout.groups == len(self.windows)
        assert samples <= tokens
        assert all_below(layout.block_tables, cache.shape[2]), "a block outside the pool"
        assert all_below(layout.state_tables, cache.shape[2]), "a state outside the pool"
        assert all_below(layout.sampled, tokens), "a sample outside the step"
        # No graph can point at an image's embeddings, which lie wherever the encoder left them.
        bucket = None if layout.image_pieces else self._bucket(tokens, mixed=tokens > rows)
        # Room for all the checkpoints that the engine may ask for, or they would cost the graphs.
        tables = 2 * self._least.rows + self._least.tokens // cache.shape[-2]
        needed = Capacity(
            tokens=bucket.tokens if bucket else tokens,
            samples=max(samples, drawn_rows),
            rows=rows,
            entries=len(layout.block_tables),
            state_entries=state_entries(layout, tables),
        )
        memory = self._bind(needed, cache)
        assert layout.state_tables.shape[1] >= self._state_blocks, "a short state table"
        replay = self._graph(bucket, memory) if bucket else None  # before the plan is uploaded
        padded = memory.planner.graph_sizes(bucket) if bucket else None
        staging = self._device.staging(memory.planner.words(needed.entries + state_entries(layout)))
        sizes = memory.planner.write(staging.numpy(), layout, padded)
        memory.plan[: len(staging)].copy_(staging, non_blocking=True)
        if drawn_rows:
            assert drawn is not None
            assert drawn_rows <= len(drawn), "a token that was not drawn"
            memory.drawn[:drawn_rows].copy_(drawn[:drawn_rows])
        if replay:
            replay()
        else:
            self._run(sizes)
        out = self._operations[-1].out
        return memory[out][: samples if out.sampled_only else tokens]

    def _bucket(self, tokens: int, mixed: bool) -> Bucket | None:
        sizes = MIXED_TOKENS if mixed else DECODE_TOKENS
        if self._eager or tokens > sizes[-1]:
            return None
        return Bucket(sizes[bisect_left(sizes, tokens)], mixed)

    def _padded(self, tokens: int, mixed: bool) -> int:
        bucket = self._bucket(tokens, mixed)
        return bucket.tokens if bucket else tokens

    def _bind(self, needed: Capacity, cache: Tensor) -> Memory:
        capacity = (self._memory.capacity if self._memory else self._least).holding(needed)
        if self._memory is None or capacity != self._memory.capacity or cache is not self._cache:
            assert cache.device == self._device.where
            self.release()
            memory = Memory(self._device, self._variant, self._operations, self._shapes, capacity)
            products = Products(self._device, self._operations, self._fp8_products)
            lowering = Lowering(Calls(self._device, self._variant), memory, products, cache)
            self._calls = lowering.lower(self._operations)
            self._memory = memory
            self._cache = cache
            self._state_blocks = state_blocks(self._operations, cache)
        return self._memory

    def _graph(self, bucket: Bucket, memory: Memory) -> Callable[[], None]:
        if bucket not in self.graphs:
            # A capture runs the step, and a state must not take a token twice. So all is padding.
            memory.plan.zero_()
            memory.listed("entries").fill_(-1)
            sizes = memory.planner.graph_sizes(bucket)
            self.graphs[bucket] = self._device.capture(lambda: self._run(sizes))
        return self.graphs[bucket]

    def _run(self, sizes: Sizes) -> None:
        with self._device.stream():
            for call in self._calls:
                call(sizes)
