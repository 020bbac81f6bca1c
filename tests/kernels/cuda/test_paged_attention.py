"""The attention kernels against the reference, with NaN in every slot that they must not read."""

from dataclasses import replace
from math import prod

import pytest
import torch

from kvplane.kernels.cuda import plan
from kvplane.kernels.cuda.attention import ATTENTION_VARIANTS, AttentionVariant
from kvplane.kernels.cuda.backend import CudaKernels
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.images import Span
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import Buffer, Heads
from kvplane.kernels.reference.backend import ReferenceKernels
from support.cuda.emulator import ORDERS, Emulator, KernelFault
from support.cuda.steps import Pool, attention_alone, row_error, vast_cache

MAIN = AttentionVariant(torch.bfloat16, 128)
QUICK = MAIN, AttentionVariant(torch.float16, 64), AttentionVariant(torch.bfloat16, 256)
FP8 = AttentionVariant(torch.float16, 64, fp8_kv=True)
SLOWER_FP8 = [AttentionVariant(torch.bfloat16, size, fp8_kv=True) for size in (128, 256)]
"""With FP8, each head size and each dtype once: what depends on one does not on the other."""

EXTRAS = AttentionVariant(torch.float16, 64, extras=True)
WIDEST = AttentionVariant(torch.float16, 512, extras=True)
WIDEST_FP8 = AttentionVariant(torch.bfloat16, 512, fp8_kv=True, extras=True)

PLAIN = [v for v in ATTENTION_VARIANTS if not v.fp8_kv and not v.extras and v.head_size < 512]
EVERY_VARIANT = [
    pytest.param(v, id=str(v), marks=() if v in (*QUICK, FP8, EXTRAS) else pytest.mark.system)
    for v in (*PLAIN, FP8, *SLOWER_FP8, EXTRAS, WIDEST, WIDEST_FP8)
]
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
"""Of a head's norm: a few roundings to 16 bits, of the query, the weights and the result."""

FP8_SCALES = (0.37, 0.005)
"""The largest values saturate."""

MIXED = [(0, 70), (0, 1), (530, 1), (130, 37), (15, 1), (16, 1), (63, 2)]
"""As (start, length). One decode is long enough to be split."""


class Case:
    def __init__(
        self, chunks, variant=MAIN, query=8, kv=2, block_size=16, window=0, spans=None, **how
    ):
        self.variant, self.heads = variant, Heads(query, kv, variant.head_size)
        self.pool = Pool([sum(chunk) for chunk in chunks], block_size, (window,))
        self.layout, self._how = self.pool.layout(chunks, spans=spans), {"window": window, **how}
        starts = [start for start, _ in chunks]
        self.cache = self.pool.cache(self.heads, variant.cache_dtype, starts)
        if variant.fp8_kv:
            self._how["scales"] = FP8_SCALES
        if variant.extras:  # Such a sink outweighs some hundred keys.
            extras = {"rotated": variant.head_size // 4, "value_norm": True, "sink_level": 6}
            self._how = extras | self._how

    def run(self, kernels, cache, kept=None):
        """The result, by token and head."""
        operations = attention_alone(
            kernels, self.variant.dtype, self.heads, kept=kept, **self._how
        )
        return kernels.prepare(operations)(self.layout, cache).unflatten(1, (self.heads.query, -1))

    def on(self, device, graphs=False):
        self.filled = self.cache.to(device.where, copy=True)
        return self.run(CudaKernels(device, Variant(self.variant.dtype), graphs), self.filled)

    def check(self, device, graphs=False, slack=1):
        """In FP8 a number may round the other way, so the reference attends to the kernels' own."""
        actual, cache = self.on(device, graphs), self.cache.to(device.where, copy=True)
        fp8 = self.variant.fp8_kv
        reference = ReferenceKernels(device.where, attended=self.filled if fp8 else None)
        expected = self.run(reference, cache, torch.float32)
        tolerance = TOLERANCE[self.variant.dtype]
        assert row_error(actual, expected) < tolerance * slack
        filled, cache = self.filled.float(), cache.float()
        assert torch.equal(filled.isnan(), cache.isnan())
        allowed = 0.07 if fp8 else tolerance / 2
        assert row_error(filled.nan_to_num(1), cache.nan_to_num(1)) < allowed


@pytest.mark.parametrize("variant", EVERY_VARIANT)
@pytest.mark.parametrize("window", [0, 40])
def test_a_mixed_batch_matches_the_reference(device, variant, window):
    Case(MIXED, variant, query=4, kv=2, window=window, head_norms=bool(window)).check(device)


@pytest.mark.parametrize("window", [0, 40])
def test_bidirectional_images_in_chunks_that_are_split_or_begin_inside_one(device, window):
    spans = {0: [Span(2, 66)], 1: [Span(520, 20), Span(541, 4)]}
    how = {"window": window, "spans": spans, "bidirectional": True}
    Case([(0, 70), (530, 17)], EXTRAS, query=3, kv=1, **how).check(device)


@pytest.mark.parametrize(
    "variant", [FP8, pytest.param(SLOWER_FP8[0], marks=pytest.mark.system)], ids=str
)
def test_fp8_is_rounded_as_torch_rounds_and_read_back_exactly(device, variant):
    """Each code, each tie, both neighbours of each tie, and numbers that are too large."""
    codes = torch.arange(127, dtype=torch.uint8).view(variant.cache_dtype).to(variant.dtype)
    ties = (codes[1:] + codes[:-1]) / 2
    neighbours = [(ties.view(torch.int16) + step).view(variant.dtype) for step in (-1, 1)]
    large = torch.tensor([450, 464, 466, 480, 512, 1e4, 6e4], dtype=variant.dtype)
    sizes = torch.cat([codes, ties, *neighbours, large])
    values = torch.cat([sizes, -sizes]).view(-1, variant.head_size)
    rounded = values.float().clamp(-448, 448).to(variant.cache_dtype).float()

    # A request's first token attends to its own value alone.
    kernels = CudaKernels(device, Variant(variant.dtype), graphs=False)
    heads = Heads(1, 1, variant.head_size)
    operations = attention_alone(kernels, variant.dtype, heads)
    table = torch.zeros(256, 3 * heads.size, dtype=variant.dtype)
    table[: len(values), 2 * heads.size :] = values
    operations[2] = replace(operations[2], matrix=kernels.pack(table.T))
    pool = Pool([1] * len(values))
    layout = pool.layout([(0, 1)] * len(values), list(range(len(values))))
    cache = pool.cache(heads, variant.cache_dtype).to(device.where)
    assert torch.equal(kernels.prepare(operations)(layout, cache).cpu(), rounded)
    assert torch.equal(cache.cpu().float()[0, 1, layout.block_tables, 0, 0], rounded)


@pytest.mark.parametrize(("query", "kv"), [(2, 2), (9, 3), (7, 1), (16, 1)])
def test_any_number_of_query_heads_shares_a_kv_head(device, query, kv):
    Case([(3, 45), (300, 1), (0, 1)], QUICK[1], query, kv).check(device)


@pytest.mark.parametrize("rotated", [0, 48, 64])
def test_rope_turns_any_part_of_a_head_or_none(device, rotated):
    Case([(3, 9), (20, 1)], EXTRAS, 3, 1, rotated=rotated, value_norm=False, head_norms=True).check(
        device
    )


def test_a_sink_beyond_the_range_of_an_exponential_takes_all_weight(device):
    case = Case([(3, 9), (20, 1), (300, 1)], EXTRAS, 2, 1, sink_level=200)
    assert not case.on(device).any()


@pytest.mark.parametrize(
    "wide",
    [pytest.param(EXTRAS, id="64"), pytest.param(WIDEST, id="512", marks=pytest.mark.system)],
)
def test_layers_of_unlike_heads_share_a_page_and_another_borrows_from_one(device, wide):
    """The first layer's part lies behind the second's, and ends before the page does."""
    lender = Heads(2, 1, wide.head_size)
    other = Heads(2, 2, 64)

    def run(kernels, kept=None):
        *start, lends, last = attention_alone(kernels, wide.dtype, lender, kept=kept, rotated=16)
        lends = replace(lends, page_column=other.kv * other.size)
        queries = replace(
            start[2], matrix=kernels.pack(table.to(kept or wide.dtype)), out=Buffer(len(table))
        )
        borrows = replace(lends, qkv=queries.out, borrows=True)
        between = attention_alone(kernels, wide.dtype, other, kept=kept)
        program = kernels.prepare([*start, lends, *between, queries, borrows, last])
        cache = torch.full(shape, torch.nan, dtype=wide.dtype, device=device.where)
        return torch.cat([program(layout, cache).clone() for layout in layouts]), cache

    table = torch.randn(2 * lender.size, 256, generator=torch.Generator().manual_seed(0)).half()
    pool = Pool([12, 3], block_size=5)
    shape = Heads(1, 1, lender.size + 3 * other.size).cache_shape(1, pool.blocks, pool.block_size)
    layouts = [pool.layout([(0, 11), (0, 1)]), pool.layout([(11, 1), (1, 2)])]
    actual, filled = run(CudaKernels(device, Variant(wide.dtype), graphs=False))
    expected, cache = run(ReferenceKernels(device.where), torch.float32)
    assert row_error(actual, expected) < TOLERANCE[wide.dtype]
    assert torch.equal(filled.isnan(), cache.isnan())
    assert row_error(filled.nan_to_num(1), cache.nan_to_num(1)) < TOLERANCE[wide.dtype]


def test_a_rotation_that_does_not_fill_vectors_is_named():
    with pytest.raises(KernelError, match=r"multiple of 16 columns.*rotates 24"):
        Case([(0, 1)], EXTRAS, rotated=24).on(Emulator())


@pytest.mark.parametrize("block_size", [1, 5, 256])
def test_any_block_size(device, block_size):
    Case([(50, 40), (290, 1)], query=4, kv=1, block_size=block_size, window=270).check(device)


@pytest.mark.parametrize("window", [1, 16, 65, 200])
def test_windows_that_end_inside_and_between_tiles(device, window):
    Case([(170, 140), (400, 1), (7, 1)], QUICK[1], 2, 1, window=window).check(device)


def test_scores_far_beyond_the_range_of_an_exponential(device):
    """Scores reach hundreds, so the levels must rise, and their rounding weighs more."""
    Case([(150, 30), (400, 1)], QUICK[1], 4, 1, sharpness=60).check(device, slack=30)


def test_a_context_in_more_pieces_than_the_merge_loads_at_once(device):
    if isinstance(device, Emulator):
        device.multiprocessors = 132
    Case([(2400, 1), (20, 1), (300, 1)], QUICK[1], 2, 1).check(device, graphs=True)


@pytest.mark.parametrize("variant", EVERY_VARIANT)
@pytest.mark.parametrize("window", [0, 520])
def test_short_chunks_on_long_contexts_match_the_reference(device, variant, window):
    """With 7 heads, a token's rows straddle two runs. There are more merges than blocks."""
    Case([(600, 20), (700, 1), (9, 3)], variant, query=7, kv=1, window=window).check(device)


@pytest.mark.parametrize(
    ("variant", "query", "window"),
    [(FP8, 1, 0), (MAIN, 3, 0), (EXTRAS, 3, 400), (EXTRAS, 2, 3)],
    ids=str,
)
def test_drafts_of_one_or_two_fragments_match_the_reference(device, variant, query, window):
    """The first context is split. The second draft crosses a tile, and the third begins one."""
    Case([(430, 2), (29, 7), (16, 10), (0, 5)], variant, query, kv=1, window=window).check(device)


@pytest.mark.parametrize("window", [0, 400])
def test_a_row_may_see_nothing_of_a_piece(device, window, monkeypatch):
    monkeypatch.setattr(plan, "SHORTEST_PREFILL_PIECE", 64)
    if isinstance(device, Emulator):
        device.multiprocessors = 132
    Case([(450, 128)], QUICK[1], query=1, kv=1, window=window).check(device)


def test_a_short_chunk_on_a_long_context_is_spread_over_the_multiprocessors(monkeypatch):
    device = Emulator(multiprocessors=132)
    blocks = {}
    monkeypatch.setattr(device, "launch", lambda it, grid: blocks.update({it.kernel: prod(grid)}))
    Case([(16384, 32)], QUICK[1], query=8, kv=2).on(device)
    assert blocks["prefill_attention"] == 128  # and 2 with the context whole


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [*QUICK, FP8, *SLOWER_FP8, EXTRAS, WIDEST, WIDEST_FP8], ids=str)
@pytest.mark.parametrize("window", [0, 1024])
def test_full_size_batches_that_fill_every_multiprocessor(gpu, variant, window):
    chunks = [(1000, 1500), (0, 600), (9000, 1), *((n * 37, 1) for n in range(40))]
    Case(chunks, variant, query=32, kv=8, window=window).check(gpu)
    Case([(32768, 32), (5000, 3), (9000, 8)], variant, query=32, kv=8, window=window).check(
        gpu, graphs=True
    )


def test_blocks_beyond_32_bits_of_elements(device):
    case = Case([(20, 9), (40, 1)], query=4, kv=1)
    expected, blocks = case.on(device), case.pool.blocks
    skipped = 2**32 // case.cache[0, 0, 0].numel()
    shape = case.heads.cache_shape(1, skipped + blocks, 16)
    cache = vast_cache(device, shape, MAIN.dtype)
    cache[:, :, skipped:] = case.cache.to(device.where)
    case.layout.block_tables[:] += skipped
    assert torch.equal(
        case.run(CudaKernels(device, Variant(MAIN.dtype), graphs=False), cache), expected
    )
    assert torch.equal(cache[:, :, skipped:].nan_to_num(), case.filled.nan_to_num())


@pytest.mark.parametrize(
    ("chunks", "window", "variant"),
    [
        (MIXED, 300, MAIN),
        ([(800, 9)], 0, MAIN),
        ([(130, 37), (200, 1)], 0, FP8),
        pytest.param([(30, 9), (50, 1)], 0, WIDEST, marks=pytest.mark.system),
    ],
    ids=["mixed", "split", "fp8", "heads of 512"],
)
def test_every_thread_order_gives_the_same_bits(chunks, window, variant):
    case = Case(chunks, variant, query=4, kv=1, window=window)
    first, *others = (case.on(Emulator(order)) for order in (*ORDERS, 17))
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("contexts", "window", "multiprocessors", "variant"),
    [
        ([1000, 517, 2050], 0, 1, MAIN),
        ([2047], 0, 132, MAIN),
        ([3000, 900], 512, 132, MAIN),
        ([1000, 517], 0, 1, FP8),
        pytest.param([300], 0, 1, WIDEST, marks=pytest.mark.system),
    ],
    ids=["whole", "in the shortest pieces", "windows", "fp8", "heads of 512"],
)
def test_decode_reads_little_more_than_the_keys_and_values(
    contexts, window, multiprocessors, variant
):
    """All is counted: queries, tables, work lists, padding, and partial results for the merge."""
    device = Emulator(multiprocessors=multiprocessors)
    Case([(n - 1, 1) for n in contexts], variant, query=8, kv=2, window=window).on(device)
    head_bytes = variant.head_size * variant.cache_dtype.itemsize
    needed = sum(min(n, window or n) for n in contexts) * 2 * 2 * head_bytes
    read = device.bytes_read["decode_attention"] + device.bytes_read["merge_pieces"]
    print(f"read {read / needed:.3f} times the bytes needed")
    assert needed <= read <= 1.1 * needed


FAULTS = {
    "prefill's barrier": ("__syncthreads();  // this tile is in", "//", AssertionError),
    "decode's first barrier": ("__syncthreads();  // the queries are in", "", AssertionError),
    "decode's last barrier": ("__syncthreads();  // both results are in", "", AssertionError),
    "a wait that is too lax": ("await_copies<AHEAD - 1>", "await_copies<AHEAD>", AssertionError),
    "a key past the end": ("min(key, end_key - 1)", "min(key, end_key)", AssertionError),
    "a barrier that a warp skips": (
        "__syncthreads();  // both results are in",
        "if (turn == 0) __syncthreads();",
        KernelFault,
    ),
    "a store out of bounds": ("own.store(low_column,", "own.store(1 << 28,", KernelFault),
}


@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=pytest.mark.system if i else ()) for i, name in enumerate(FAULTS)],
)
def test_the_emulator_catches_a_planted_fault(fault):
    right, wrong, error = FAULTS[fault]

    def plant(text):
        assert text.count(right) == ("decode_attention" in text)
        return text.replace(right, wrong)

    device, case = Emulator(edit=plant), Case([(70, 20), (200, 1)], query=16, kv=1)
    device.load(MAIN)
    with pytest.raises(error):
        case.check(device)
