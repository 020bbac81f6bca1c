"""The recurrent kernels against the reference, with NaN in every state that they must not read."""

from dataclasses import replace
from math import prod

import pytest
import torch

from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.plan import Bucket
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import Heads, Recurrence, Rule
from kvplane.kernels.reference.backend import ReferenceKernels
from support.cuda.emulator import ORDERS, Emulator
from support.cuda.steps import (
    GRANITE_4,
    QWEN_3_5,
    Pool,
    blocks_of_state,
    never_waiting,
    recurrence_alone,
    row_error,
    vast_cache,
)

DTYPE = torch.float16
TOLERANCE = 1e-3
"""Of a row's norm. The inputs are exact, and only the result is rounded to 16 bits."""

DELTA = replace(QWEN_3_5, key_heads=1, value_heads=2)
MAMBA = replace(GRANITE_4, value_heads=3)
ODD_DELTA = Recurrence(Rule.DELTA, key_heads=3, value_heads=3, key_size=12, value_size=36, taps=2)
ODD_MAMBA = Recurrence(Rule.MAMBA, key_heads=2, value_heads=4, key_size=200, value_size=4, taps=9)

PAGE = Heads(3, 3, 64)
"""With 36 values, a page does not end with a line."""

LAYERS = 2
FIRST_LINE = 7
SPARE_STATES = 6

STEPS = [
    ([(0, 21), (0, 2), (0, 1)], {0: 3, 7: 4, 8: 5, 20: 6, 22: 7}),
    ([(21, 1), (2, 18), (1, 2)], {1: 8, 19: 3}),
    ([(22, 1), (20, 1), (3, 1)], {2: 4}),
    ([(23, 1), None, (0, 1)], {}),
]
"""Chunks, and the state that gets each checkpoint. At the end, a new request takes an old state."""


class Run:
    def __init__(self, kernels, shape, cache):
        kept = torch.float32 if isinstance(kernels, ReferenceKernels) else None
        self.program = kernels.prepare(recurrence_alone(kernels, DTYPE, shape, kept, FIRST_LINE))
        self.cache = cache

    def __call__(self, layout):
        return self.program(layout, self.cache).clone()

    @property
    def floats(self):
        return self.cache.flatten(3).view(torch.float32).cpu()


class Case:
    def __init__(self, shape, steps=STEPS, cache_dtype=DTYPE, page=PAGE):
        self._shape = shape
        blocks = blocks_of_state(shape, page, cache_dtype, LAYERS, FIRST_LINE)
        rows = zip(*(chunks for chunks, _ in steps), strict=True)
        ends = [max(sum(chunk) for chunk in row if chunk) for row in rows]
        self.pool = Pool(ends, state_blocks=blocks, spare_states=SPARE_STATES)
        self.layouts = [self.pool.layout(chunks, checkpoints=marks) for chunks, marks in steps]
        self.cache_shape = page.cache_shape(LAYERS, self.pool.blocks, 16)
        self._cache_dtype = cache_dtype

    def run_by(self, kernels):
        """Every byte is 255, which is NaN in every type."""
        cache = torch.empty(self.cache_shape, dtype=self._cache_dtype, device=kernels.device)
        cache.view(torch.uint8).fill_(255)
        return Run(kernels, self._shape, cache)

    def on(self, device, graphs=False):
        return self.run_by(CudaKernels(device, variant_for(DTYPE), graphs))

    def check(self, device, graphs=False):
        ours = self.on(device, graphs)
        reference = self.run_by(ReferenceKernels(device.where))
        for layout in self.layouts:
            assert row_error(ours(layout), reference(layout)) < TOLERANCE
            torch.testing.assert_close(
                ours.floats, reference.floats, rtol=1e-4, atol=1e-4, equal_nan=True
            )
        return ours.program


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(DELTA, id="delta"),
        pytest.param(MAMBA, id="mamba"),
        pytest.param(ODD_DELTA, id="odd delta", marks=pytest.mark.system),
        pytest.param(ODD_MAMBA, id="odd mamba", marks=pytest.mark.system),
    ],
)
def test_results_states_and_checkpoints_match_the_reference(device, shape):
    Case(shape).check(device)


def test_a_state_is_float32_in_an_fp8_cache_too(device):
    Case(MAMBA, STEPS[:2], torch.float8_e4m3fn).check(device)


def test_neither_a_capture_nor_padding_moves_a_state(device):
    """Each graph is captured in the first step that needs it, while the states are live."""
    program = Case(DELTA).check(device, graphs=True)
    assert set(program.graphs) == {Bucket(32, mixed=True), Bucket(4, False), Bucket(2, False)}


def test_checkpoints_cost_neither_the_graphs_nor_a_wait(device):
    case = Case(MAMBA)
    run = case.on(device, graphs=True)
    run.program.reserve(tokens=32, rows=3, table_width=2)
    run(case.pool.layout([(0, 1)]))  # as a node's warm-up does
    before = run.floats.nan_to_num()
    run.program.capture_graphs(run.cache)
    assert torch.equal(run.floats.nan_to_num(), before)
    captured = dict(run.program.graphs)
    with never_waiting(device):
        results = [run(layout) for layout in case.layouts]
    assert torch.cat(results).isfinite().all()
    assert run.program.graphs == captured


def test_every_thread_order_gives_the_same_bits():
    case = Case(DELTA, STEPS[:2])
    first, *others = (torch.cat([*map(case.on(Emulator(o)), case.layouts)]) for o in ORDERS)
    assert all(torch.equal(first, other) for other in others)


def test_states_beyond_32_bits_of_floats(device):
    case = Case(MAMBA, STEPS[:2])
    small = case.on(device)
    expected = torch.cat([*map(small, case.layouts)])
    skipped = 2**32 // prod(small.floats.shape[3:]) // (2 * LAYERS)  # by the last plane
    vast = case.on(device)
    vast.cache = vast_cache(device, PAGE.cache_shape(LAYERS, skipped + case.pool.blocks, 16), DTYPE)
    for layout in case.layouts:
        layout.state_tables[:] += skipped
    assert torch.equal(torch.cat([*map(vast, case.layouts)]), expected)
    written = ~small.floats.isnan()
    vast.cache = vast.cache[:, :, skipped:]
    assert torch.equal(vast.floats[written], small.floats[written])


def test_a_decode_reads_its_memory_once():
    device = Emulator()
    case = Case(DELTA, [([(5, 1)], {})])
    case.on(device)(*case.layouts)
    needed = 4 * DELTA.memory_lines * DELTA.value_size
    assert needed < device.bytes_read["scan"] < 1.1 * needed


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [QWEN_3_5, GRANITE_4], ids=["qwen3.5", "granite 4"])
@pytest.mark.parametrize("graphs", [False, True])
def test_full_size_batches_that_fill_every_multiprocessor(gpu, shape, graphs):
    prompts = [(0, 400), *[(0, 3)] * 20], {15: 21, 383: 22}
    decodes = [(400, 1), *[(3, 1)] * 20], {4: 23}
    Case(shape, [prompts, decodes], page=Heads(4, 4, 256)).check(gpu, graphs)


@pytest.mark.system
def test_the_emulator_catches_a_state_that_is_written_while_it_is_still_read():
    barrier = "__syncthreads();  // the stages, and the slab's last passage"
    device = Emulator(edit=lambda text: text.replace(barrier, "//"))
    with pytest.raises(AssertionError):
        Case(DELTA).check(device)


@pytest.mark.parametrize(
    ("entry", "message"), [(10**6, "a state outside the pool"), (None, "a short state table")]
)
def test_a_bad_state_table_never_reaches_a_kernel(entry, message):
    case = Case(MAMBA)
    layout = case.layouts[0]
    tables = layout.state_tables + entry if entry else layout.state_tables[:, 1:].copy()
    with pytest.raises(AssertionError, match=message):
        case.on(Emulator())(replace(layout, state_tables=tables))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"key_size": 256}, "keys of up to 128, and the model has keys of 256"),
        ({"value_size": 6, "value_heads": 4}, "multiples of 4.*values of 6"),
        ({"taps": 1}, "convolve 2 to 9 tokens, and the model 1"),
    ],
)
def test_a_shape_without_kernels_is_named(changed, message):
    with pytest.raises(KernelError, match=message):
        Case(replace(DELTA, **changed)).on(Emulator())
