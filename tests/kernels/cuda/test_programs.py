"""Whole models through the CUDA back end: eager, as graphs, and with blocks swapped."""

from dataclasses import replace

import pytest
import torch

from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.cuda.plan import Bucket
from kvplane.kernels.interface import KernelError
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Add, AllReduce, Embed, Heads
from kvplane.kernels.reference.backend import ReferenceKernels
from support.cuda.emulator import Emulator
from support.cuda.images import IMAGE_STEPS, spans_for, taking_images
from support.cuda.steps import LLAMA_3_8B, Decoder, Pool, never_waiting, row_error
from support.formats import FORMATS

HALF = Variant(torch.float16)
PLAIN = Decoder(Heads(2, 1, 64), hidden=72, inner=136, vocabulary=259, layers=2)
EVERYTHING = replace(PLAIN, layers=1, windows=(0, 20, 20), extras=True)
TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 5e-3}

STEPS = [
    [(0, 37), (0, 3), (0, 1)],
    [(37, 1), (3, 18), (1, 1)],
    [(38, 1), (21, 1), (2, 1)],
    [(39, 1), None, (3, 1)],
    [(40, 1), (22, 1), (4, 1)],
]


class Run:
    """A program and its cache. The reference's products are in float32."""

    def __init__(self, kernels, model, dtype, pool, starts=(), edit=lambda operations: operations):
        kept = torch.float32 if isinstance(kernels, ReferenceKernels) else None
        self.program = kernels.prepare(edit(model.operations(kernels, dtype, kept)))
        self.cache = pool.cache(model.heads, dtype, starts, model.layers).to(kernels.device)

    def __call__(self, layout, drawn=None):
        return self.program(layout, self.cache, drawn).clone()


def check(
    device,
    model,
    dtype=HALF.dtype,
    steps=STEPS,
    starts=(),
    every_token=False,
    graphs=True,
    spans=None,
    **how,
):
    ends = [max(sum(chunk) for chunk in row if chunk) for row in zip(*steps, strict=True)]
    pool = Pool(ends, windows=model.windows, vocabulary=model.vocabulary)
    cuda = CudaKernels(device, variant_for(dtype), graphs)
    back_ends = cuda, ReferenceKernels(device.where)
    ours, reference = (Run(kernels, model, dtype, pool, starts, **how) for kernels in back_ends)
    for chunks in steps:
        layout = pool.layout(chunks, every_token=every_token, spans=spans)
        logits = ours(layout)
        assert logits.dtype == torch.float32
        assert row_error(logits, reference(layout)) < TOLERANCE[dtype], chunks
    assert torch.equal(ours.cache.isnan(), reference.cache.isnan())
    assert row_error(ours.cache.nan_to_num(1), reference.cache.nan_to_num(1)) < TOLERANCE[dtype]
    return ours.program


@pytest.mark.parametrize("model", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_a_random_model_matches_the_reference(device, model):
    check(device, model)


@pytest.mark.usefixtures("_formats_built_together")
def test_a_model_of_several_formats_matches_the_reference(device):
    """Queries and values are quantised and keys are not. Another worker embeds some tokens."""

    def as_second_worker(operations):
        return [replace(op, first_id=100) if isinstance(op, Embed) else op for op in operations]

    formats = tuple(map(FORMATS.get, ["Q5_K", "AWQ", None, "NVFP4", "FP8 by row", "W8A8"]))
    model = replace(PLAIN, layers=1, formats=formats)
    check(device, model, steps=STEPS[:3])
    check(device, replace(model, extras=True), steps=STEPS[:3], edit=as_second_worker)


def test_steps_with_images_run_eagerly_and_those_after_them_replay_graphs(device):
    model = replace(PLAIN, layers=1, windows=(20, 0))
    spans = spans_for(model.hidden, device.where)
    how = {"steps": IMAGE_STEPS, "every_token": True, "spans": spans, "edit": taking_images}
    program = check(device, model, **how)
    assert [bucket.mixed for bucket in program.graphs] == [False, True]


def test_logits_of_every_token_in_bfloat16(device):
    model = replace(EVERYTHING, heads=Heads(2, 2, 128), windows=(7,))
    check(device, model, torch.bfloat16, every_token=True)


@pytest.mark.parametrize("hidden", [1160, 12288])
def test_rows_that_take_several_warps_or_all(device, hidden):
    model = replace(EVERYTHING, hidden=hidden, inner=1032 if hidden < 2000 else 8, windows=(0,))
    check(device, replace(model, vocabulary=32), steps=[[(0, 2)]], graphs=False)


@pytest.mark.gpu
def test_four_layers_of_llama_3_8b_match_the_reference(gpu):
    steps = [[(0, 1100), (0, 9), (0, 1)], [(1100, 1), (9, 300), (1, 1)]]
    steps += [[(1101 + i, 1), (309 + i, 1), (2 + i, 1)] for i in range(3)]
    check(gpu, replace(LLAMA_3_8B, layers=4), torch.bfloat16, steps)


def test_graphs_hold_a_workers_sums_which_have_16_bits_but_for_the_embeddings(device):
    def as_one_of_two_workers(operations):
        for op in operations:
            if isinstance(op, Add):
                yield AllReduce(op.x, all_reduce)
            yield replace(op, first_id=100) if isinstance(op, Embed) else op
            if isinstance(op, Embed):
                yield AllReduce(op.out, all_reduce)

    def all_reduce(tensor):
        assert tensor.is_contiguous()
        summed.append(tensor.dtype)
        tensor.mul_(0.5).add_(0.25)

    summed = []
    model = replace(EVERYTHING, windows=(0,))
    program = check(device, model, edit=lambda ops: list(as_one_of_two_workers(ops)))
    assert summed[:3] == [torch.float32, HALF.dtype, HALF.dtype]
    assert {bucket.mixed for bucket in program.graphs} == {True, False}


def test_one_graph_serves_other_lengths_tables_and_splits(device):
    """Five to eight rows share a bucket. Padding must write nothing, which `check` sees."""
    starts = [700, 5, 260, 0, 31, 47, 90, 300]
    decodes = [[(start + step, 1) for start in starts] for step in range(3)]
    second = [None, *decodes[1][1:6], None, None]
    third = [decodes[1][0], None, *decodes[2][2:6], *decodes[1][6:]]
    model = replace(PLAIN, layers=1, windows=(0, 280))
    program = check(device, model, steps=[decodes[0], second, third], starts=starts)
    assert list(program.graphs) == [Bucket(8, mixed=False)]


def test_one_graph_serves_mixed_steps_of_other_chunks_splits_and_samples(device):
    """Each has 17 to 32 tokens. The first has the most rows, so that no buffer grows."""
    steps = [
        [(600, 1), (0, 27), (300, 1), (7, 3)],
        [(601, 17), None, (301, 1), None],
        [None, (27, 2), (302, 2), (10, 13)],
    ]
    model = replace(PLAIN, layers=1, windows=(0, 280))
    program = check(device, model, steps=steps, starts=[600, 0, 300, 7])
    assert list(program.graphs) == [Bucket(32, mixed=True)]


def test_one_graph_verifies_drafts_of_any_lengths(device):
    """The second step goes back over positions that were rejected. 17 tokens make a prefill."""
    steps = [
        [(600, 5), (30, 12), (7, 2)],
        [(602, 2), (31, 17), (9, 1)],
        [(604, 16), (48, 1), None],
    ]
    model = replace(PLAIN, layers=1, windows=(0, 280))
    program = check(device, model, steps=steps, starts=[600, 30, 7], every_token=True)
    assert list(program.graphs) == [Bucket(32, mixed=True)]


@pytest.mark.parametrize(("tokens", "graphs"), [(512, 1), (513, 0)])
def test_a_step_of_over_512_tokens_runs_eagerly(monkeypatch, tokens, graphs):
    device, pool = Emulator(), Pool([tokens])
    monkeypatch.setattr(device, "launch", lambda *_: None)
    run = Run(CudaKernels(device, HALF), PLAIN, HALF.dtype, pool)
    run(pool.layout([(0, tokens)]))
    assert len(run.program.graphs) == graphs


def test_graphs_captured_at_start_up_touch_no_block_and_are_kept(device):
    pool = Pool([41, 23, 5])
    graphs, eager = (Run(CudaKernels(device, HALF, on), PLAIN, HALF.dtype, pool) for on in (1, 0))
    graphs.program.reserve(tokens=41, rows=3, table_width=3, samples=41)
    graphs.program.capture_graphs(graphs.cache)
    captured = dict(graphs.program.graphs)
    assert sorted(bucket.tokens for bucket in captured if not bucket.mixed) == [1, 2, 4]
    assert sorted(bucket.tokens for bucket in captured if bucket.mixed) == [16, 32, 64]
    assert graphs.cache.isnan().all()
    for layout in (pool.layout(chunks, every_token=True) for chunks in STEPS):
        assert row_error(graphs(layout), eager(layout)) < 2e-3
    assert graphs.program.graphs == captured
    assert not eager.program.graphs


@pytest.mark.parametrize("graphs", [True, False])
def test_negative_ids_stand_for_tokens_that_are_still_on_the_device(device, graphs):
    pool, kernels = Pool([2, 2, 2]), CudaKernels(device, HALF, graphs)
    given, late = (Run(kernels, PLAIN, HALF.dtype, pool) for _ in range(2))
    for position, (first, last) in enumerate([(7, 200), (90, 8)]):
        chunks = [(position, 1)] * 3
        drawn = torch.tensor([first, -1, 3, 3, 3, last], device=device.where)
        logits = late(pool.layout(chunks, [-6, 5, -1]), drawn)
        assert torch.equal(logits, given(pool.layout(chunks, [last, 5, first])))
    assert late(pool.layout([(1, 1)], [-2]), drawn).isfinite().all()  # a row that drew no token
    with pytest.raises(AssertionError, match="was not drawn"):
        late(pool.layout([(1, 1)], [-7]), drawn)


def test_a_step_that_samples_nothing_still_fills_the_cache(device):
    pool = Pool([6])
    parts, whole = (Run(CudaKernels(device, HALF), PLAIN, HALF.dtype, pool) for _ in range(2))
    for chunk, tokens in ((0, 4), [1, 2, 3, 4]), ((4, 1), [5]):
        layout = pool.layout([chunk], tokens)
        assert parts(replace(layout, sampled=layout.sampled[:0])).shape == (0, PLAIN.vocabulary)
    expected = whole(pool.layout([(0, 6)], [1, 2, 3, 4, 5, 6]))
    assert row_error(parts(pool.layout([(5, 1)], [6])), expected) < TOLERANCE[HALF.dtype]


def test_no_step_waits_for_the_gpu(device):
    pool, kernels = Pool([41, 23, 5]), CudaKernels(device, HALF)
    run = Run(kernels, PLAIN, HALF.dtype, pool)
    run.program.reserve(tokens=64, rows=4, table_width=3)
    run.program.capture_graphs(run.cache)
    with never_waiting(device):
        kernels.copy_blocks(run.cache, run.cache, [(1, 0)])
        logits = [run(pool.layout(chunks)) for chunks in STEPS]
        logits.append(run(pool.layout([(40, 1)], [-2]), logits[-1].argmax(dim=1)))
    assert torch.cat(logits).isfinite().all()


@pytest.mark.parametrize(("kv", "block_size"), [(1, 1), (5, 16)])
def test_blocks_go_to_swap_space_and_back(device, kv, block_size):
    kernels, heads = CudaKernels(device, HALF), Heads(kv, kv, 64)
    before = torch.randn(heads.cache_shape(3, 7, block_size)).half()
    cache, swap = (
        before.to(device.where, copy=True),
        kernels.swap_space(heads.cache_shape(3, 4, block_size), HALF.dtype),
    )
    kernels.copy_blocks(cache, swap, [(6, 0), (2, 3)])
    kernels.copy_blocks(swap, cache, [])
    kernels.copy_blocks(swap, cache, [(0, 2), (3, 0)])
    kernels.copy_blocks(cache, cache, [(4, 5)])
    assert torch.equal(cache.cpu(), before[:, :, [2, 1, 6, 3, 4, 4, 6]])
    with pytest.raises(AssertionError, match="outside the target"):
        kernels.copy_blocks(cache, swap, [(0, 4)])
    assert kernels.swap_space(heads.cache_shape(3, 0, block_size), HALF.dtype).numel() == 0


def test_a_layer_takes_six_kernels_besides_its_products():
    device, pool = Emulator(multiprocessors=132), Pool([301])
    run = Run(CudaKernels(device, HALF, graphs=False), PLAIN, HALF.dtype, pool, [300])
    run(pool.layout([(300, 1)]))
    assert device.launches.total() == 6 * PLAIN.layers + 3  # the embedding, and two at the end


def test_a_long_request_adds_only_its_own_table_to_the_upload(monkeypatch):
    def uploaded(contexts):
        device = Emulator()
        asked = []
        monkeypatch.setattr(device, "staging", lambda n: asked.append(n) or torch.empty(n).int())
        monkeypatch.setattr(device, "launch", lambda *_: None)
        kernels = CudaKernels(device, HALF, graphs=False)
        program = kernels.prepare(PLAIN.operations(kernels, HALF.dtype))
        tables = [[0] * (context // 16) for context in contexts]
        starts = [context - 1 for context in contexts]
        layout = Layout.of([0] * 256, starts, [1] * 256, tables, [], block_size=16)
        program(layout, torch.empty(PLAIN.heads.cache_shape(2, 1, 16), dtype=HALF.dtype))
        return sum(asked)

    assert uploaded([131072] + [1024] * 255) - uploaded([1024] * 256) == (131072 - 1024) // 16


def test_a_block_outside_the_pool_never_reaches_a_kernel():
    pool = Pool([20])
    run, layout = (
        Run(CudaKernels(Emulator(), HALF), PLAIN, HALF.dtype, pool),
        pool.layout([(0, 20)]),
    )
    layout.block_tables[1] = pool.blocks
    with pytest.raises(AssertionError, match="outside the pool"):
        run(layout)


@pytest.mark.parametrize(
    ("changed", "dtype", "message"),
    [
        ({}, torch.float32, "float32; choose --dtype bfloat16"),
        ({"heads": Heads(2, 1, 96)}, HALF.dtype, "64, 128, 256, 512, and the model's are of 96"),
        ({"heads": Heads(17, 1, 64)}, HALF.dtype, "up to 16 query heads"),
        ({"inner": 100}, HALF.dtype, "multiple of 8.*100 wide"),
        ({"hidden": 12296, "inner": 8, "vocabulary": 8}, HALF.dtype, "up to 12288"),
    ],
)
def test_a_shape_without_kernels_is_named(changed, dtype, message):
    def prepare(model):
        kernels = CudaKernels(Emulator(), variant_for(dtype))
        kernels.prepare(model.operations(kernels, dtype))

    with pytest.raises(KernelError, match=message):
        prepare(replace(PLAIN, **changed))
